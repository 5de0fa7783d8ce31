package disk

import (
	"errors"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/hostpath-csi/hostpath-csi/internal/linux/durable"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/filesystem"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/watchdog"
	"github.com/hostpath-csi/hostpath-csi/internal/support/group"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

// Disk is a directory that holds volumes and snapshots, usually the root of a filesystem of its own.
type Disk struct {
	Name string
	Paths
	Log    *Log
	Marker *MarkerFile

	set *Set

	pool       *pooled // nil unless the disk is a pool
	hostsPools bool    // it has or has had one; set before any use

	probes probes
	writes writes
	syncs  *group.Group[struct{}] // of the volumes directory

	allocating sync.Mutex // held while a thick image takes its room
	reserved   int64      // guarded by Set.mu
	accounts   accounts
	layerBytes map[string]int64 // the part of reserved that each volume's layers take

	reflinks atomic.Pointer[bool] // nil until it is known
	sector   atomic.Int64         // 0 until it is known

	trashFilled  chan struct{}
	trashProblem atomic.Pointer[volume.Problem] // set while the purge fails
	removed      atomic.Int64                   // when storage was last removed, in Unix nanoseconds; 0 once its room is back
}

func newDisk(set *Set, named NamedDir) *Disk {
	d := &Disk{Name: named.Name, Paths: Paths{named.Dir}, set: set, trashFilled: make(chan struct{}, 1)}
	d.Marker = &MarkerFile{disk: d}
	d.Log = &Log{disk: d, path: d.path(logFile)}
	d.probes.disk, d.probes.guard = d, watchdog.For(d.Dir)
	d.accounts.byID = map[string]account{}
	d.writes.slots = make(chan struct{}, mostWrites)
	d.syncs = group.New(func([]struct{}) error {
		return d.writes.track(func() error { return durable.Sync(d.VolumesDir()) })
	})
	return d
}

// SyncVolumes makes the entries of the volumes directory durable. Callers who wait share one sync.
func (d *Disk) SyncVolumes() error { return d.syncs.Do(struct{}{}) }

// Holds reports whether a path is on this disk's filesystem. It makes no call on the disk itself.
func (d *Disk) Holds(path string) bool {
	id, known := filesystemAt(path), d.probes.lastFilesystem()
	return id != filesystemID{} && id == known
}

// CanShare reports whether a copy of path on this disk would share its blocks, and so take neither time nor room.
func (d *Disk) CanShare(path string) bool {
	return d.Holds(path) && d.MayShare()
}

// MayShare reports whether files on this disk can share their blocks.
func (d *Disk) MayShare() bool {
	if known := d.reflinks.Load(); known != nil {
		return *known
	}
	err := filesystem.TryReflink(d.Dir)
	if err == nil || errors.Is(err, unix.EOPNOTSUPP) {
		d.reflinks.Store(new(err == nil))
	}
	// A disk that is too full for the trial is taken for what its kind of filesystem usually is.
	return err == nil || volume.IsFull(err) && filesystem.UsuallyShares(d.Dir)
}

// IsBtrfs reports whether the disk was on btrfs at the last look.
func (d *Disk) IsBtrfs() bool { return d.probes.lastFilesystem().btrfs != 0 }

// SectorBytes returns the sector size for a new filesystem in an image on this disk, or 0 for the usual one.
func (d *Disk) SectorBytes() int {
	if d.sector.Load() == 0 {
		d.sector.Store(int64(filesystem.DirectSector(d.Dir)))
	}
	if sector := int(d.sector.Load()); sector != filesystem.SmallSector {
		return sector
	}
	return 0
}
