package work

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/linux/watchdog"
)

// Background is a set of runs that no user has asked for, and that end early when a request needs what they hold.
// The zero value is empty.
type Background struct {
	mu   sync.Mutex
	runs []*backgroundRun
}

type backgroundRun struct {
	interrupt context.CancelFunc
	ended     chan struct{}
}

// Begin adds a run. Its context ends when it is interrupted, and it calls end once it has let go of all that it holds.
func (b *Background) Begin(ctx context.Context) (_ context.Context, end func()) {
	ctx, interrupt := context.WithCancel(ctx)
	run := &backgroundRun{interrupt, make(chan struct{})}
	b.mu.Lock()
	defer b.mu.Unlock()
	b.runs = append(b.runs, run)
	return ctx, func() {
		interrupt()
		b.mu.Lock()
		defer b.mu.Unlock()
		b.runs = slices.DeleteFunc(slices.Clone(b.runs), func(other *backgroundRun) bool { return other == run })
		close(run.ended)
	}
}

// Interrupt tells each run to end, and does not wait.
func (b *Background) Interrupt() { b.interrupt() }

func (b *Background) interrupt() []*backgroundRun {
	b.mu.Lock()
	defer b.mu.Unlock()
	for _, run := range b.runs {
		run.interrupt()
	}
	return b.runs
}

// InterruptAndWait is Interrupt, and then waits for the runs to end, unless their storage hangs.
func (b *Background) InterruptAndWait(ctx context.Context) {
	for _, run := range b.interrupt() {
		select {
		case <-run.ended:
		case <-ctx.Done():
		case <-time.After(watchdog.LongWait):
		}
	}
}
