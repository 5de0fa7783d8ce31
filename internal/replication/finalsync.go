package replication

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/support/pause"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

const (
	// An unpublish waits for the final sync for finalSyncLimit at most, which is within the kubelet's two minutes. It
	// stops waiting for a standby that has accepted no data for finalSyncStall, which lets a slow link drain its buffers.
	finalSyncLimit, finalSyncStall = 110 * time.Second, 40 * time.Second
	// finalHistoryLimit is how much of that time may go to the snapshots that a standby lacks.
	finalHistoryLimit = 10 * time.Second
	// finalSyncTries bounds the attempts at a final sync that gives way to other requests.
	finalSyncTries = 3
)

// AwaitFinalSync waits until the standbys have all that was written to a volume whose last workload has left. An
// orchestrator reports a node as drained once its volumes are unpublished, and the node may then be switched off.
// Teardown must get through, so this never fails: a sync that is not waited for goes on in the background.
func (s *Service) AwaitFinalSync(ctx context.Context, id string) {
	r := s.replicas.homeOf(id)
	if r == nil || s.store.Mounts.IsPublished(id) {
		return
	}
	rec, err := r.primary.record()
	if err != nil || rec.Replica.OneStream {
		return
	}
	limit := finalSyncLimit
	if end, has := ctx.Deadline(); has {
		limit = min(limit, time.Until(end)*9/10) // The rest is for the answer to reach the caller.
	}
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	r.primary.urgent.Add(1)
	defer r.primary.urgent.Add(-1)

	due := time.Now()
	var all sync.WaitGroup
	for _, node := range rec.Replica.View.Others(s.node) {
		all.Go(func() {
			if err := r.primary.awaitFinalSync(ctx, node, due); err != nil {
				s.log.Warn("a volume was unpublished before its standby had the last writes", "name", rec.Name, "id", id, "standby", node, "error", err)
				return
			}
			briefly, cancel := context.WithTimeout(ctx, finalHistoryLimit)
			defer cancel()
			_ = r.primary.awaitHistory(briefly, node) // The standby goes on with that by itself.
		})
	}
	all.Wait()
}

func (p *primary) awaitFinalSync(ctx context.Context, node string, due time.Time) error {
	ended, lifetime := make(chan error, 1), p.replica.service.lifetime
	go func() {
		for try := 1; ; try++ {
			err := p.sync(lifetime, node, syncOptions{due: due, thorough: true})
			if !errors.Is(err, volume.ErrPending) || try == finalSyncTries || !pause.For(lifetime, pollInterval) {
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
		var stalled time.Duration
		p.tracker.ifContact(node, func(c *contact) { stalled = c.stall.elapsed() })
		if stalled > finalSyncStall {
			return errStalled
		}
		if err := p.store.Health.Fault(ctx, p.id); err != nil && !errors.Is(err, volume.ErrPending) {
			return err
		}
	}
}
