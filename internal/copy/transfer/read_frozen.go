package transfer

import (
	"context"
	"errors"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/copy/blocks"
)

const (
	// longestRead is for how long blocks are read under one freeze, while that is enough to gain on the workload.
	longestRead = 60 * time.Millisecond
	// The workload runs for firstGap between two freezes. That is halved each time, down to shortestGap.
	firstGap, shortestGap = 40 * time.Millisecond, time.Millisecond
	// From then on, each series of freezes must leave leastGain fewer bytes to be read.
	seriesLength, leastGain = 8, 16 << 20
)

// errEnough ends the reading under one freeze.
var errEnough = errors.New("the freeze has lasted long enough")

// finish reads what approach has left, in one or more freezes.
func (r *Read) finish(ctx context.Context) (err error) {
	r.relay = blocks.NewRelay(r.to)
	defer func() {
		if closed := r.relay.Close(); err == nil {
			err = closed
		}
	}()
	length := longestRead
	freeze := func(gap time.Duration) error {
		if gap > 0 {
			r.copier.notePause(r.src.Storage.ID)
			time.Sleep(gap)
		}
		return r.whileFrozen(ctx, func(ctx context.Context) error {
			if gap == shortestGap {
				r.LimitDirty(leastDirty) // The cache is empty now, so no writer has to wait for it to shrink.
			}
			return r.readFrozen(ctx, length)
		})
	}
	err = freeze(0)
	for gap := firstGap; err == nil && !r.isDone && gap > shortestGap; gap /= 2 {
		err = freeze(gap)
	}
	for err == nil && !r.isDone {
		left, taken := r.pending.Bytes(), r.relay.Taken()
		for i := 0; i < seriesLength && err == nil && !r.isDone; i++ {
			err = freeze(shortestGap)
		}
		switch {
		case err != nil || r.isDone:
		case r.relay.Taken() == taken:
			// The destination has stalled, and the workload need not wait for it.
			if err = r.relay.Close(); err == nil {
				r.relay = blocks.NewRelay(r.to)
			}
		case r.pending.Bytes() > left-leastGain:
			length *= 2
		}
	}
	return err
}

// finishFrozen ends a read that has been approached, under a freeze of the caller's. The caller closes the relay.
func (r *Read) finishFrozen(ctx context.Context) error {
	r.relay = blocks.NewRelay(r.to)
	for r.isDone = false; !r.isDone; {
		if err := r.readFrozen(ctx, frozenPatience); err != nil {
			return err
		}
	}
	return nil
}

// readFrozen reads into the relay for some time, or else to the end. In that case, the read is done.
func (r *Read) readFrozen(ctx context.Context, longest time.Duration) error {
	awaitWrites := func() error { return r.awaitQuiet(ctx, frozenPatience, r.Distrust) }
	if err := awaitWrites(); err != nil {
		return err
	}
	inTime, cancel := context.WithTimeoutCause(ctx, longest, errEnough)
	defer cancel()
	var err error
	if r.isDone, err = r.round(ctx, r.relay.Until(inTime), awaitWrites); errors.Is(err, errEnough) {
		return nil
	}
	return err
}

func (r *Read) whileFrozen(ctx context.Context, run func(context.Context) error) error {
	err := r.copier.whileFrozen(ctx, r.src, run)
	if errors.Is(err, context.DeadlineExceeded) && ctx.Err() == nil {
		return errTooSlow
	}
	return err
}
