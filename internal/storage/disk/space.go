package disk

import (
	"fmt"
	"math"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/linux/watchdog"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

// Reserve is the part of each disk that is never promised: the larger of the two.
type Reserve struct {
	Bytes    int64
	Fraction float64
}

func (r Reserve) of(total int64) int64 { return max(r.Bytes, int64(float64(total)*r.Fraction)) }

// Policy says how much of a disk may be promised.
type Policy struct {
	Overcommit float64
	Reserve    Reserve
}

// Space is how much room a disk had when it was measured.
type Space struct {
	Disk        *Disk
	total, free int64
	unsettled   int64 // see filesystem.Room
	doubtful    int64 // see filesystem.Room
	released    int64 // of what has been promised; see Freeing
	noInodes    bool
	filesystem  filesystemID
	headroom    account // of all volumes on the filesystem
}

// Measure returns the room on a disk that can take writes. It gives up after a wait from the package watchdog.
func (d *Disk) Measure(wait time.Duration) (Space, error) {
	r, err := d.probes.read(wait)
	if err != nil {
		return Space{}, err
	}
	switch {
	case r.failure != nil:
		return Space{}, errFailedWith(d, r.failure)
	case r.absent != nil:
		return Space{}, r.absent
	case d.writes.stalled():
		return Space{}, volume.ErrPrecondition.Errorf("disk %q at %s %w to writes: thaw it if it is frozen, or look for the cause in the kernel's log", d.Name, d.Dir, watchdog.ErrHung)
	}
	return Space{d, r.room.Total, r.room.Free, r.room.Unsettled, r.room.Doubtful, 0, r.room.NoInodes, r.filesystem, d.headroomOn(r.filesystem)}, r.roomErr
}

// Problem returns DiskFull or nil.
func (s Space) Problem() *volume.Problem {
	if s.Committed().free < min(s.total/100, 64*volume.MiB) || s.noInodes {
		return volume.NewImpairment(volume.DiskFull, "disk %q is out of space or inodes: free some, or delete a volume or snapshot", s.Disk.Name)
	}
	return nil
}

// Committed returns the room as of the last commit of btrfs. It is for judging whether a disk is short of room, which
// overwrites within a volume's headroom must not make it seem. It is too much to give away.
func (s Space) Committed() Space {
	s.free, s.unsettled = s.free+s.unsettled, 0
	return s
}

// LacksInodes reports whether the disk can take no more files.
func (s Space) LacksInodes() bool { return s.noInodes }

// String names the disk and its node, for a caller who may have asked several.
func (s Space) String() string {
	return fmt.Sprintf("disk %q of node %q", s.Disk.Name, s.Disk.set.nodeKey)
}

// SameFilesystem reports whether two disks draw on the same room.
func (s Space) SameFilesystem(other Space) bool { return s.filesystem == other.filesystem }

// Includes reports whether what lies on a disk takes of this room.
func (s Space) Includes(d *Disk) bool {
	return d == s.Disk || d.probes.lastFilesystem() == s.filesystem
}

// Total returns the size of the filesystem.
func (s Space) Total() int64 { return s.total }

// Free returns the free bytes, the reserve included.
func (s Space) Free() int64 { return s.free }

// Reserve returns the bytes that are never promised.
func (s Space) Reserve() int64 { return max(s.Disk.set.policy.Reserve.of(s.total), s.doubtful) }

// AboveReserve returns the free space beyond the reserve and the headroom of volumes.
func (s Space) AboveReserve() int64 { return max(s.free-s.Reserve()-s.Kept(), 0) }

// Freeing returns the room that there would be without storage that has been promised some bytes, and takes some.
// It is only for asking whether something would fit.
func (s Space) Freeing(promised, taken int64) Space {
	s.released, s.free = s.released+promised, min(s.free+taken, s.total)
	return s
}

// promisable returns the largest size that can still be promised, in whole MiB. Space that others have
// filled is not promised, and a thick image must fit in what is free now. Set.mu is held.
func (s Space) promisable(thick bool) int64 {
	set := s.Disk.set
	scale := func(bytes int64) int64 { return int64(math.Min(float64(bytes)*set.policy.Overcommit, volume.MaxBytes)) }
	room := scale(s.total-s.Reserve()) + s.released
	for _, d := range set.disks {
		if s.Includes(d) {
			room -= d.reserved
		}
	}
	free := s.AboveReserve()
	if !thick {
		free = max(free, scale(free))
	}
	return max(min(room, free), 0) / volume.MiB * volume.MiB
}

// Offer returns the size of the largest enforced volume that can be made. It keeps back a little for the volume's
// record and, where no reserve holds them, for its extents and its entries in the mount table.
func (s Space) Offer(thick bool) int64 {
	s.free -= max(4*volume.MiB, 16*volume.MiB+s.total/2048-s.Reserve())
	s.Disk.set.mu.Lock()
	defer s.Disk.set.mu.Unlock()
	return s.promisable(thick)
}

// Fits returns ErrNoRoom unless more bytes can be promised.
func (s Space) Fits(bytes int64, thick bool) error {
	s.Disk.set.mu.Lock()
	defer s.Disk.set.mu.Unlock()
	return s.fits(bytes, thick)
}

// Promise is Fits, and adds the bytes to what the disk has promised. Only the package records calls it.
func (s Space) Promise(bytes int64, thick bool) error {
	s.Disk.set.mu.Lock()
	defer s.Disk.set.mu.Unlock()
	if err := s.fits(bytes, thick); err != nil {
		return err
	}
	s.Disk.reserved += bytes
	return nil
}

func (s Space) fits(bytes int64, thick bool) error {
	if room := s.promisable(thick); bytes > room {
		var kept string
		if s.Kept() > 0 {
			kept = fmt.Sprintf(", since it keeps %s free for its volumes to overwrite their data", volume.Human(s.Kept()))
		}
		lack := max(bytes-room, bytes+s.Reserve()+s.Kept()-s.free) + volume.MiB
		return volume.ErrNoRoom.Errorf("%s has room for %s, not %s%s: ask for less, %s, delete a volume or snapshot, or add a disk", s, volume.Human(room), volume.Human(bytes), kept, s.Remedy(lack))
	}
	return nil
}

// Allocate runs what takes bytes of the disk's free space at once, unless that would reach into the reserve.
// Requests that were accepted side by side have each seen the same free space, so they take it one at a time.
func (d *Disk) Allocate(bytes int64, take func() error) error {
	return d.allocate(bytes, func(s Space) Space { return s }, take)
}

// FillHoles is Allocate for the holes of the thick image with a UUID. They are part of its own headroom, and come before
// what thin volumes could take.
func (d *Disk) FillHoles(id string, bytes int64, take func() error) error {
	return d.allocate(bytes, func(s Space) Space {
		s.headroom.claimed = Headroom{Shared: s.For(id).headroom.measured.Shared}
		return s
	}, take)
}

func (d *Disk) allocate(bytes int64, narrow func(Space) Space, take func() error) error {
	d.allocating.Lock()
	defer d.allocating.Unlock()
	d.probes.forget() // The last look may be from before the last allocation had ended.
	s, err := d.Measure(watchdog.LongWait)
	if err == nil {
		s, err = s.Settle(func(s Space) bool { return bytes <= narrow(s).AboveReserve() })
	}
	if err != nil {
		return err
	}
	if s = narrow(s); bytes > s.AboveReserve() {
		return volume.ErrNoRoom.Errorf("%s has room for only %s above its reserve now: ask for less, delete a volume or snapshot, or add a disk", s, volume.Human(s.AboveReserve()))
	}
	return take()
}

// Status describes the disk.
func (d *Disk) Status() volume.DiskStatus {
	s, err := d.Measure(watchdog.ShortWait)
	status := volume.DiskStatus{Name: d.Name, Dir: d.Dir, TotalBytes: s.total, FreeBytes: s.free}
	d.set.mu.Lock()
	defer d.set.mu.Unlock()
	status.ReservedBytes = d.reserved
	if err != nil {
		status.Problems = []volume.Problem{*problemOf(err)}
		return status
	}
	status.AvailableBytes = s.promisable(false)
	for _, problem := range []*volume.Problem{s.Problem(), d.trashProblem.Load(), d.Log.failure.Load()} {
		if problem != nil {
			status.Problems = append(status.Problems, *problem)
		}
	}
	if d.IsPool() {
		status.Problems = append(status.Problems, d.pool.problems()...)
	}
	return status
}
