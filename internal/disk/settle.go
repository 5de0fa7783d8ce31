package disk

import (
	"context"
	"os"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/filesystem"
	"github.com/hostpath-csi/hostpath-csi/internal/watchdog"
)

const (
	longestSettling = 30 * time.Second
	// trashQuiet is how long the purge of the trash may free nothing, as with a tree that is held, and still be waited for.
	trashQuiet   = 3 * time.Second
	settlingPoll = 20 * time.Millisecond
	// btrfsQuiet is how long btrfs must have freed nothing before its cleaner is taken to be done.
	btrfsQuiet = 2 * time.Second
)

// Exact measures again, after XFS has given back what it sets aside for writes to come. For an image that shares its
// blocks, that can be many times what has been written.
func (s Space) Exact() (Space, error) {
	d := s.Disk
	if s.filesystem.btrfs == 0 {
		d.flushFrees()
	}
	return d.Measure(watchdog.LongWait)
}

func (d *Disk) flushFrees() {
	_ = d.writes.track(func() error { return filesystem.FlushFrees(d.Dir) }) // Without it, the room only comes later.
	d.probes.forget()
}

// AwaitFreed returns once the room of what has been deleted is free, or as soon as enough says so. The trash and
// most filesystems free it in the background, and a caller who did not wait would delete more than is needed.
func (d *Disk) AwaitFreed(ctx context.Context, enough func(Space) bool) {
	ctx, cancel := context.WithTimeout(ctx, longestSettling)
	defer cancel()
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
		switch trash, _ := os.ReadDir(d.TrashDir()); {
		case len(trash) > 0 && !flushed && time.Since(grown) < trashQuiet:
			d.WakePurge()
		case !flushed:
			d.flushFrees()
			flushed, grown = true, time.Now()
			continue
		case s.filesystem.btrfs == 0 || time.Since(grown) > btrfsQuiet:
			return
		case time.Since(grown) > btrfsQuiet/2:
			// What the cleaner has removed counts as free only after the next commit.
			d.flushFrees()
		}
		select {
		case <-ctx.Done():
			return
		case <-time.After(settlingPoll):
		}
	}
}
