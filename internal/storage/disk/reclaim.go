package disk

import (
	"context"
	"os"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/linux/filesystem"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/watchdog"
)

const (
	reclaimTimeout = 30 * time.Second
	// trashQuiet is how long the purge of the trash may free nothing, as with a tree that is held, and still be waited for.
	trashQuiet  = 3 * time.Second
	reclaimPoll = 20 * time.Millisecond
	// btrfsQuiet is how long btrfs must have freed nothing before its cleaner is taken to be done.
	btrfsQuiet = 2 * time.Second
)

// Reclaim frees the space of deleted data, and the space that XFS has preallocated. It waits only after a recent
// delete, and only until enough returns true.
func (d *Disk) Reclaim(ctx context.Context, enough func(Space) bool) {
	switch {
	case d.HasTrash() || d.IsBtrfs() && time.Since(time.Unix(0, d.removed.Load())) < reclaimTimeout:
		d.AwaitFreed(ctx, enough)
	case !d.IsBtrfs():
		d.flushFrees()
	}
}

// Settle has btrfs commit if the blocks that writes may have replaced would make the room enough, and returns the room
// as of that commit. What workloads write after it comes out of their headroom, and must not count twice. A commit slows
// them, so there is none where it could not help.
func (s Space) Settle(enough func(Space) bool) (Space, error) {
	if s.unsettled == 0 || enough(s) || !enough(s.Committed()) {
		return s, nil
	}
	s.Disk.flushFrees()
	s, err := s.Disk.Measure(watchdog.LongWait)
	return s.Committed(), err
}

// NoteRemoval tells the disk that storage has been removed, whose room may come back only later.
func (d *Disk) NoteRemoval() { d.removed.Store(time.Now().UnixNano()) }

// HasTrash reports whether anything waits to be purged.
func (d *Disk) HasTrash() bool {
	trash, _ := os.ReadDir(d.TrashDir())
	return len(trash) > 0
}

func (d *Disk) flushFrees() {
	_ = d.writes.track(func() error { return filesystem.FlushFrees(d.Dir) }) // Without it, the room only comes later.
	d.probes.forget()
}

// AwaitFreed returns once the room of what has been deleted is free, or as soon as enough says so. The trash and
// most filesystems free it in the background, and a caller who did not wait would refuse a request that fits.
func (d *Disk) AwaitFreed(ctx context.Context, enough func(Space) bool) {
	ctx, cancel := context.WithTimeout(ctx, reclaimTimeout)
	defer cancel()
	removed := d.removed.Load()
	var flushed bool
	var last int64
	for grown := time.Now(); ; {
		d.probes.forget()
		s, err := d.Measure(watchdog.LongWait)
		if err != nil || enough(s) {
			return
		}
		if s.free > last {
			grown = time.Now()
		}
		last = s.free
		switch {
		case d.HasTrash() && !flushed && time.Since(grown) < trashQuiet:
			d.WakePurge()
		case !flushed:
			d.flushFrees()
			flushed, grown = true, time.Now()
			continue
		case s.filesystem.btrfs == 0 || time.Since(grown) > btrfsQuiet:
			d.removed.CompareAndSwap(removed, 0)
			return
		case time.Since(grown) > btrfsQuiet/2:
			// What the cleaner has removed counts as free only after the next commit.
			d.flushFrees()
		}
		select {
		case <-ctx.Done():
			return
		case <-time.After(reclaimPoll):
		}
	}
}
