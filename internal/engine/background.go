package engine

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/linux/watchdog"
)

// backgroundRun is work on a volume's storage that no user has asked for, and that gives way to one who needs it.
type backgroundRun struct {
	interrupt context.CancelFunc
	ended     chan struct{}
}

// beginBackground puts a run into a slot, of which the caller is the only user until it calls end.
func beginBackground(ctx context.Context, slot *atomic.Pointer[backgroundRun]) (_ context.Context, end func()) {
	ctx, interrupt := context.WithCancel(ctx)
	run := &backgroundRun{interrupt, make(chan struct{})}
	slot.Store(run)
	return ctx, func() {
		interrupt()
		slot.CompareAndSwap(run, nil)
		close(run.ended)
	}
}

// giveWay ends a run, which may be nil, and waits for that unless its storage hangs.
func (run *backgroundRun) giveWay(ctx context.Context) {
	if run == nil {
		return
	}
	run.interrupt()
	select {
	case <-run.ended:
	case <-ctx.Done():
	case <-time.After(watchdog.LongWait):
	}
}

// awaitUnpinned refuses a change to a volume that a user is copying. A scheduled snapshot, a sync or a backup gives way instead,
// since no user could know when one runs. The volume's lock is held, so no other can begin.
func (p *parts) awaitUnpinned(ctx context.Context, v *liveVolume) error {
	if schedule := v.schedule.Load(); schedule != nil {
		schedule.running.Load().giveWay(ctx)
	}
	if rs := v.replica.Load(); rs != nil {
		rs.running.Load().giveWay(ctx)
		rs.sending.Load().giveWay(ctx)
	}
	v.backingUp.Load().giveWay(ctx)
	v.unsharing.Load().giveWay(ctx)
	return v.CheckUnpinned()
}
