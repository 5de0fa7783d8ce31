package disk

import (
	"errors"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/hostpath-csi/hostpath-csi/internal/linux/filesystem"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/watchdog"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

// reading is the result of one probe of a disk.
type reading struct {
	ended      time.Time
	absent     error // its marker is missing or wrong
	failure    error // from filesystem.Check
	room       filesystem.Room
	roomErr    error
	filesystem filesystemID
}

// probes checks that a disk is there and works, and caches the result.
type probes struct {
	disk  *Disk
	guard *watchdog.Guard
	last  atomic.Pointer[reading]

	// The guard runs one probe at a time, which protects these fields.
	trusted    fileVersion // of the marker that was last read and found right
	filesystem filesystemID
	checked    time.Time
	failure    error
}

// fileVersion tells one version of a file from any other.
type fileVersion struct {
	device, inode uint64
	changed       unix.Timespec
}

const (
	// checkLifetime is how long a result of filesystem.Check is used again, since that reads a file of the kernel's.
	checkLifetime = time.Millisecond
	// readingLifetime lets the steps of a call, and the volumes of a list, share one look. It is shorter than a call's
	// round trip, so no caller is told of a disk as it was before that caller changed it.
	readingLifetime = 50 * time.Microsecond
)

// read probes the disk, or gives up after a wait from the package watchdog.
func (p *probes) read(wait time.Duration) (*reading, error) {
	if last := p.last.Load(); last != nil && time.Since(last.ended) < readingLifetime {
		return last, nil
	}
	r, err := watchdog.Ask(p.guard, wait, p.run)
	if err != nil {
		return nil, errHung(p.disk)
	}
	return r, nil
}

func (p *probes) run() *reading {
	d, r := p.disk, new(reading)
	if d.IsPool() {
		if r.absent = d.pool.check(); r.absent != nil {
			r.ended = time.Now()
			p.last.Store(r)
			return r
		}
	}
	// Every call asks, so the marker is read only when it has changed.
	var st unix.Stat_t
	err := unix.Stat(d.path(markerFile), &st)
	if now := (fileVersion{st.Dev, st.Ino, st.Ctim}); err != nil || now != p.trusted {
		if r.absent = d.Marker.check(); r.absent == nil {
			p.trusted, p.filesystem = now, filesystemAt(d.Dir)
		}
	}
	// The kernel may answer a stat from its cache, but a statfs always goes to the filesystem.
	r.room, r.roomErr = filesystem.MeasureRoom(d.Dir)
	if now := time.Now(); now.Sub(p.checked) > checkLifetime {
		p.checked, p.failure = now, filesystem.Check(d.Dir)
		if d.IsPool() {
			if err := d.pool.checkHost(); err != nil {
				p.failure = err
			}
		}
	}
	// The bare mount point of an absent disk may well be read-only.
	if r.absent == nil || !errors.Is(p.failure, filesystem.ErrReadOnly) {
		r.failure = p.failure
	}
	if r.absent == nil {
		r.filesystem = p.filesystem
	}
	r.ended = time.Now()
	p.last.Store(r)
	return r
}

// forget drops the cached reading.
func (p *probes) forget() {
	if last := p.last.Load(); last != nil {
		p.last.CompareAndSwap(last, &reading{filesystem: last.filesystem})
	}
}

func (p *probes) lastFilesystem() filesystemID {
	if last := p.last.Load(); last != nil {
		return last.filesystem
	}
	return filesystemID{}
}

// Usable returns an error unless the disk is really there, and answers within a wait from the package watchdog.
func (d *Disk) Usable(wait time.Duration) error {
	r, err := d.probes.read(wait)
	if err != nil {
		return err
	}
	return r.absent
}

// Failure returns the problem of a disk that hangs or whose filesystem has failed, and whether it can still be read.
func (d *Disk) Failure() (problem *volume.Problem, readable bool) {
	r, err := d.probes.read(watchdog.LongWait)
	switch {
	case err != nil:
		return problemOf(err), false
	case r.failure != nil:
		return problemOf(errFailedWith(d, r.failure)), !errors.Is(r.failure, filesystem.ErrDead)
	}
	return nil, true
}

// Problem returns what is wrong with the disk, or nil. It is cheap enough to ask once for each volume of a list.
func (d *Disk) Problem() *volume.Problem {
	space, err := d.Measure(watchdog.ShortWait)
	if err != nil {
		return problemOf(err)
	}
	return space.Problem()
}

// errFailed is part of the error for a disk whose filesystem has failed.
var errFailed = errors.New("look for the cause in the kernel's log")

func errFailedWith(d *Disk, cause error) error {
	fix := "repair or replace it and mount it again"
	if d.IsPool() {
		fix = "unmount it and restart the driver"
	}
	return volume.ErrPrecondition.Errorf("disk %q at %s %w: %w, stop its workloads, then %s", d.Name, d.Dir, cause, errFailed, fix)
}

func errHung(d *Disk) error {
	return volume.ErrPrecondition.Errorf("disk %q at %s %w: look for the cause in the kernel's log, or at its server; its volumes are back once it does", d.Name, d.Dir, watchdog.ErrHung)
}

// problemOf returns the problem of a disk that has refused a call with an error of this package.
func problemOf(err error) *volume.Problem {
	reason := volume.DiskAbsent
	switch {
	case errors.Is(err, watchdog.ErrHung):
		reason = volume.DiskHung
	case errors.Is(err, errFailed):
		reason = volume.DiskFailed
	}
	return volume.NewProblem(reason, "%v", err)
}

// filesystemID is the same for all paths that draw on the same room. It is zero if that is not known.
type filesystemID struct {
	device uint64
	// Each btrfs subvolume has a device number of its own, but they share the first half of their fsid.
	btrfs int32
}

func filesystemAt(path string) filesystemID {
	var st unix.Stat_t
	var sf unix.Statfs_t
	switch {
	case unix.Stat(path, &st) != nil || unix.Statfs(path, &sf) != nil:
		return filesystemID{}
	case uint32(sf.Type) == unix.BTRFS_SUPER_MAGIC:
		return filesystemID{btrfs: sf.Fsid.Val[0]}
	}
	return filesystemID{device: st.Dev}
}
