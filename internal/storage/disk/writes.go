package disk

import (
	"context"
	"sync"
	"time"
)

// A disk can answer every probe and still take no writes, as when it is frozen or its device is suspended. A write
// cannot be given up on, since it may yet happen. So writes are bounded in number, and watched.
const (
	// mostWrites bounds the threads that such a disk can hold.
	mostWrites = 32
	// stallTime is how long no write may have ended, while some wait, before the disk counts as hung.
	stallTime = 20 * time.Second
)

type writes struct {
	slots chan struct{}

	mu       sync.Mutex
	running  int
	progress time.Time // when one last ended, or began on an idle disk
}

// Write runs a short change to the disk, such as the making of a directory, once there is a slot for it.
func (d *Disk) Write(ctx context.Context, change func() error) error {
	select {
	case d.writes.slots <- struct{}{}:
		defer func() { <-d.writes.slots }()
		return d.writes.track(change)
	case <-ctx.Done():
		return ctx.Err()
	}
}

// track runs a change without a slot, for a caller that makes only one at a time.
func (w *writes) track(change func() error) error {
	w.mu.Lock()
	if w.running++; w.running == 1 {
		w.progress = time.Now()
	}
	w.mu.Unlock()
	defer func() {
		w.mu.Lock()
		defer w.mu.Unlock()
		w.running, w.progress = w.running-1, time.Now()
	}()
	return change()
}

func (w *writes) stalled() bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.running > 0 && time.Since(w.progress) > stallTime
}
