package tree

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/hostpath-csi/hostpath-csi/internal/linux/filesystem"
)

// ErrBelowFloor means that a copy was stopped because it would have left too little of its disk free.
var ErrBelowFloor = errors.New("it would take the disk's reserve")

// Floor is the space that copies must leave free on one disk. All copies to that disk share it.
type Floor struct {
	Dir   string                  // any directory on the disk
	Bytes func(total int64) int64 // how much must stay free on a disk of that size

	writing atomic.Int64 // what copies are writing now, which the disk's figures may not show yet
}

// spare returns how much can be written before the floor is reached.
func (f *Floor) spare() (int64, error) {
	room, err := filesystem.MeasureRoom(f.Dir)
	kept := f.Bytes(room.Total) + f.writing.Load()
	// Where the outcome depends on what btrfs has yet to commit, it is made to commit.
	if room.Free < kept && room.Free+room.Unsettled >= kept && filesystem.FlushFrees(f.Dir) == nil {
		room, err = filesystem.MeasureRoom(f.Dir)
		room.Free += room.Unsettled // That has been written since, from room that is kept for it.
	}
	if err != nil {
		return 0, fmt.Errorf("measure the disk: %w", err)
	}
	return room.Free - kept, nil
}

// Room returns how much can be written before the floor is reached, which is nothing if that is not known.
func (f *Floor) Room() int64 {
	spare, _ := f.spare()
	return max(spare, 0)
}

// guard keeps one copy above a floor. A nil guard allows everything.
type guard struct {
	floor *Floor
	to    int // a descriptor in the destination
	// unflushed is what the copy has written since its last flush. That may not show in the disk's figures
	// either, as when it goes into a filesystem in a thin image.
	unflushed atomic.Int64
}

func newGuard(floor *Floor, to int) *guard {
	if floor == nil {
		return nil
	}
	return &guard{floor: floor, to: to}
}

// allow runs write, which takes up to so many bytes, unless they would go below the floor.
func (g *guard) allow(bytes int64, write func() error) error {
	if g == nil {
		return write()
	}
	g.floor.writing.Add(bytes)
	defer g.floor.writing.Add(-bytes)
	spare, err := g.floor.spare()
	if err == nil && spare < g.unflushed.Load() {
		g.unflushed.Store(0)
		if err = unix.Syncfs(g.to); err == nil {
			spare, err = g.floor.spare()
		}
	}
	if err != nil {
		return err
	}
	if spare < 0 {
		return ErrBelowFloor
	}
	defer g.unflushed.Add(bytes)
	return write()
}

// allowEntry checks that there is room for an inode and a directory entry. They are too small to be worth reserving.
func (g *guard) allowEntry() error { return g.allow(blockSize, func() error { return nil }) }

// writeTo returns a sink that writes to a file, and fails before the disk goes below the floor.
func (g *guard) writeTo(fd int) sink {
	write := writeTo(fd)
	return func(offset int64, data []byte) error {
		return g.allow(int64(len(data)), func() error { return write(offset, data) })
	}
}

// floorPoll is how often Enforce looks at the disk.
const floorPoll = 50 * time.Millisecond

// Enforce runs work whose writes it cannot see, and ends that with ErrBelowFloor once the disk is below the floor.
// A nil floor allows everything.
func (f *Floor) Enforce(ctx context.Context, work func(context.Context) error) error {
	if f == nil {
		return work(ctx)
	}
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	go func() {
		for poll := time.Tick(floorPoll); ctx.Err() == nil; <-poll {
			if spare, err := f.spare(); err == nil && spare < 0 {
				cancel(ErrBelowFloor)
			}
		}
	}()
	err := work(ctx)
	if cause := context.Cause(ctx); err != nil && errors.Is(cause, ErrBelowFloor) {
		return cause
	}
	return err
}
