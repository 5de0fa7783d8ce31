package replication

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

const (
	// stallLimit is how long a standby may accept no data before its sync is ended. It doubles with each stall in a
	// row, up to mostDoublings times, so that a standby which is merely very slow still catches up.
	stallLimit    = time.Minute
	mostDoublings = 5
	// An unpublish waits for the final sync for finalSyncLimit at most, which is within the kubelet's two minutes. It
	// stops waiting for a standby that has accepted no data for finalSyncStall, which lets a slow link drain its buffers.
	finalSyncLimit, finalSyncStall = 110 * time.Second, 40 * time.Second
	// finalSyncTries bounds the attempts at a final sync that gives way to other requests.
	finalSyncTries = 3
)

var errStalled = errors.New("the standby has stopped accepting data, as when its disk hangs")

// stallTimer measures how long the primary has been waiting for a standby without a break. The time that the primary
// spends on its own work, or on keeping to --sync-bandwidth, does not count.
type stallTimer struct{ since atomic.Pointer[time.Time] }

func (t *stallTimer) start() { t.since.Store(new(time.Now())) }
func (t *stallTimer) stop()  { t.since.Store(nil) }

func (t *stallTimer) elapsed() time.Duration {
	if since := t.since.Load(); since != nil {
		return time.Since(*since)
	}
	return 0
}

// watch runs send, and cancels it with errStalled once the timer has passed limit.
func (t *stallTimer) watch(ctx context.Context, limit time.Duration, send func(context.Context) error) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	defer t.stop()
	go func() {
		for pause(ctx, limit-t.elapsed()) {
			if t.elapsed() >= limit {
				cancel(errStalled)
			}
		}
	}()
	err := send(ctx)
	if err != nil && errors.Is(context.Cause(ctx), errStalled) {
		return volume.ErrUnavailable.Errorf("%w: see \"hostpath-csi doctor\" on that node", errStalled)
	}
	return err
}

// AwaitFinalSync waits until the standbys have all that was written to a volume whose last workload has left. An
// orchestrator reports a node as drained once its volumes are unpublished, and the node may then be switched off.
// Teardown must get through, so this never fails: a sync that is not waited for goes on in the background.
func (s *Service) AwaitFinalSync(ctx context.Context, id string) {
	f := s.homeOf(id)
	if f == nil || s.store.Mounts.IsPublished(id) {
		return
	}
	rec, err := f.primaryRecord()
	if err != nil || rec.Replica.Whole {
		return
	}
	limit := finalSyncLimit
	if deadline, has := ctx.Deadline(); has {
		limit = min(limit, time.Until(deadline)*9/10) // The rest is for the answer to arrive.
	}
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	f.urgent.Add(1)
	defer f.urgent.Add(-1)

	due := time.Now()
	var all sync.WaitGroup
	for _, node := range rec.Replica.View.Others(f.node) {
		all.Go(func() {
			if err := f.awaitFinalSync(ctx, node, due); err != nil {
				f.log.Warn("a volume was unpublished before its standby had the last writes", "name", rec.Name, "id", id, "standby", node, "error", err)
			}
		})
	}
	all.Wait()
}

func (f *follower) awaitFinalSync(ctx context.Context, node string, due time.Time) error {
	ended := make(chan error, 1)
	go func() {
		for try := 1; ; try++ {
			_, err := f.sync(f.lifetime, node, syncOptions{due: due, thorough: true})
			if !errors.Is(err, volume.ErrPending) || try == finalSyncTries || !pause(f.lifetime, handoverPoll) {
				ended <- err
				return
			}
		}
	}()
	for {
		select {
		case err := <-ended:
			return err
		case <-ctx.Done():
			return ctx.Err()
		case <-time.After(progressInterval):
		}
		if f.stalledFor(node) > finalSyncStall {
			return errStalled
		}
		if err := f.store.Health.Fault(ctx, f.id); err != nil && !errors.Is(err, volume.ErrPending) {
			return err
		}
	}
}

// stalledFor returns how long the sync with a standby has been waiting for it.
func (f *follower) stalledFor(node string) time.Duration {
	f.state.Lock()
	defer f.state.Unlock()
	if c := f.contacts[node]; c != nil {
		return c.stall.elapsed()
	}
	return 0
}
