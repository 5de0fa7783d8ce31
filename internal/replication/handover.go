package replication

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/hostpath-csi/hostpath-csi/internal/replication/protocol"
	"github.com/hostpath-csi/hostpath-csi/internal/support/fault"
	"github.com/hostpath-csi/hostpath-csi/internal/support/pause"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

// handedAtOnce bounds the handovers of a stop that run side by side.
const handedAtOnce = 8

// isReadyToHandOver takes up any grant that this node has, and reports whether it is then a primary without a fault.
func (p *primary) isReadyToHandOver(ctx context.Context) bool {
	if err := p.replica.standby.takeOverIfGranted(ctx); err != nil {
		return false
	}
	_, err := p.record()
	return err == nil && p.store.Health.Fault(ctx, p.id) == nil
}

// handOver sends a standby the last changes of an idle volume, and then grants it the right to mount. It fails with
// volume.ErrInUse if the volume is not idle throughout. beforeGrant, if set, may change the homes after the sync.
func (p *primary) handOver(ctx context.Context, node string, beforeGrant func() error) error {
	began := time.Now()
	if err := p.store.Mounts.CheckUnmounted(p.id); err != nil {
		return err
	}
	p.urgent.Add(1)
	defer p.urgent.Add(-1)
	unlock, err := p.locks.Lock(ctx, handoverLock)
	if err != nil {
		return err
	}
	defer unlock()
	rec, err := p.record()
	if err != nil {
		return nil //nolint:nilerr // It has been handed over meanwhile, which the caller sees from the record.
	}
	if rec.Replica.OneStream {
		return volume.ErrPending.Errorf("it is being moved: try again")
	}
	if err := p.sync(ctx, node, syncOptions{due: began, idle: true}); err != nil {
		return err
	}
	if beforeGrant != nil {
		if err := beforeGrant(); err != nil {
			return err
		}
	}
	answer, err := p.replica.ask(ctx, node, protocol.CheckFit)
	if err != nil {
		return err
	}
	return p.grant(ctx, node, answer, began)
}

// grant gives up the right to mount, for a standby whose reply shows that it has everything.
func (p *primary) grant(ctx context.Context, node string, answer protocol.Reply, began time.Time) error {
	switch {
	case answer.Stopping:
		return errStopping(node)
	case answer.Record == nil || answer.Fault != "":
		return volume.ErrUnavailable.Errorf("node %q cannot take it over: %s", node, cmp.Or(answer.Fault, "it has dropped its copy"))
	case answer.Unfit != "":
		return volume.ErrPrecondition.Errorf("node %q cannot take it over: %s", node, answer.Unfit)
	}
	if err := p.store.Sender.HandOver(ctx, p.id, answer.Record.Replica.Home); err != nil {
		return err
	}
	fault.Point("replica.granted")
	p.replica.log.Info("handed a volume over", "name", answer.Record.Name, "id", p.id, "to", node, "took", time.Since(began).Round(time.Microsecond).String())
	return nil
}

// Stop hands each volume that is not published to a standby, until ctx ends, and from now on accepts no handover.
// On a drain, the driver may be gone by the time that a standby would ask for the volume.
func (s *Service) Stop(ctx context.Context) {
	s.stopping.Store(true)
	var all errgroup.Group
	all.SetLimit(handedAtOnce)
	for _, id := range s.store.Records.IDs() {
		if r := s.replicas.homeOf(id); r != nil {
			all.Go(func() error {
				r.primary.handOverAtStop(ctx)
				return nil
			})
		}
	}
	_ = all.Wait()
}

func (p *primary) handOverAtStop(ctx context.Context) {
	rec, err := p.record()
	if err != nil || rec.Replica.OneStream || rec.Deleted != 0 {
		return
	}
	standbys := slices.DeleteFunc(rec.Replica.View.Others(p.node), func(node string) bool { return node == rec.Replica.View.Arriving })
	// The volume is unstaged only for a standby that is there to take it.
	replies, _ := p.replica.askEach(ctx, standbys...)
	for _, node := range standbys {
		if answer, hasReplied := replies[node]; !hasReplied || answer.Stopping || answer.Fault != "" {
			continue
		}
		if err = p.store.Mounts.Unstage(ctx, p.id); errors.Is(err, volume.ErrInUse) {
			return
		}
		// The end of the orchestrator's own unstage, or of a container, may still hold the device.
		for err == nil || (errors.Is(err, volume.ErrInUse) || errors.Is(err, volume.ErrPending)) && !p.store.Mounts.IsMounted(p.id) && pause.For(ctx, pollInterval) {
			if err = p.handOver(ctx, node, nil); err == nil {
				_, _ = p.replica.standby.askPrimary(ctx) // If this is lost, the standby learns of the grant when this node is back.
				return
			}
		}
		p.replica.log.Warn("a volume could not be handed over before the stop", "name", rec.Name, "id", p.id, "standby", node, "error", err)
	}
}
