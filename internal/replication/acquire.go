package replication

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/cluster/transport"
	"github.com/hostpath-csi/hostpath-csi/internal/replication/fencing"
	"github.com/hostpath-csi/hostpath-csi/internal/replication/ownership"
	"github.com/hostpath-csi/hostpath-csi/internal/support/pause"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

const (
	// A mount on a standby waits inUseWait for the volume to be idle, and silenceWait for a primary that is silent.
	inUseWait, silenceWait = 20 * time.Second, 10 * time.Second
	// pollInterval is the pause between the attempts of a request for which a caller waits.
	pollInterval = 100 * time.Millisecond
	// answerMargin is left of a caller's time, so that it hears why its mount has failed.
	answerMargin = 500 * time.Millisecond
)

// Acquire makes this node the primary of a volume of which it is a home, before a mount or a revert. For a volume
// that only other nodes have, it says where that is.
func (s *Service) Acquire(ctx context.Context, id string) error {
	r := s.replicas.homeOf(id)
	if r == nil {
		return s.explainAbsence(ctx, id)
	}
	rec, err := r.record()
	if err != nil {
		return err
	}
	if !s.store.Mounts.IsMounted(id) {
		r.primary.confirm(ctx)
	}
	return volume.About("volume", rec.Name, r.standby.acquire(ctx, true))
}

func (s *Service) acquireToMount(ctx context.Context, id string) error {
	if err := s.Acquire(ctx, id); err != nil {
		return err
	}
	ctx, cancel := withMargin(ctx)
	defer cancel()
	return s.leases.Await(ctx, id)
}

// TakeOver is Acquire for the operator, which never ends in a promotion.
func (s *Service) TakeOver(ctx context.Context, id string) error {
	r := s.replicas.homeOf(id)
	if r == nil {
		return volume.NotFound("volume", id)
	}
	return r.standby.acquire(ctx, false)
}

func (s *standby) acquire(ctx context.Context, mayFailOver bool) error {
	for began := time.Now(); ; {
		if err := s.takeOverIfGranted(ctx); err != nil && !errors.Is(err, volume.ErrPending) {
			return err
		}
		rec, gone := s.replica.record()
		if gone != nil {
			if err := s.replica.service.explainAbsence(ctx, s.id); err != nil {
				return err
			}
			return gone
		}
		if !rec.IsStandby() || rec.Deleted != 0 {
			return nil
		}
		retryFor, err := s.tryToAcquire(ctx, rec, mayFailOver)
		if err == nil {
			continue
		}
		if now, gone := s.replica.record(); gone == nil && (!now.IsStandby() || now.Replica.IsGranted()) && retryFor > 0 {
			continue // A primary that is stopping has handed it over unasked.
		}
		end, hasEnd := ctx.Deadline()
		if time.Since(began) >= retryFor || hasEnd && time.Until(end) < answerMargin || !pause.For(ctx, pollInterval) {
			return err
		}
	}
}

// tryToAcquire makes one attempt. With an error, retryFor is how long after the first attempt another is worthwhile.
func (s *standby) tryToAcquire(ctx context.Context, rec *state.Volume, mayFailOver bool) (retryFor time.Duration, _ error) {
	primary := rec.Replica.View.Term.Primary
	switch {
	case s.replica.service.stopping.Load():
		return 0, errStopping(s.node)
	case rec.Replica.IsGranted():
		pause.For(ctx, pollInterval)
		return 0, ctx.Err()
	case !rec.Replica.View.HasHome(s.node):
		return 0, volume.ErrPrecondition.Errorf("it has left node %q for node %q: start its workload there, or move it back", s.node, primary)
	case rec.Replica.Role != ownership.Standby:
		if err := s.store.Receiver.Demote(ctx, s.id); errors.Is(err, volume.ErrInUse) {
			return 0, volume.ErrPrecondition.Errorf("node %q has been promoted, and what is mounted here is a history left behind: stop the workload here, after which its writes are kept as a snapshot; %s", primary, err.Error())
		} else if err != nil {
			return 0, err
		}
	}

	asking, cancel := withMargin(ctx)
	defer cancel()
	answer, err := s.callPrimary(asking, true)
	_, isSilent := errors.AsType[silentError](err)
	isReceiving := s.tracker.receiving.Load() > 0
	switch {
	case err == nil && answer.InUse != "":
		return inUseWait, volume.ErrPrecondition.Errorf("its primary, node %q, cannot hand it over, since %s: stop the workload there, then try again", primary, answer.InUse)
	case err == nil:
		if now, gone := s.replica.record(); gone == nil && now.Replica.View.Term == rec.Replica.View.Term {
			return inUseWait, volume.ErrUnavailable.Errorf("node %q has not yet taken up being its primary: try again, or see that node's log", primary)
		}
		return 0, nil
	case asking.Err() != nil && isReceiving:
		return 0, volume.ErrPending.Errorf("its last changes are still on their way from node %q: try again", primary)
	case !isSilent && asking.Err() == nil, transport.IsOtherVersion(err):
		if errors.Is(err, volume.ErrPending) || errors.Is(err, volume.ErrUnavailable) {
			retryFor = inUseWait
		}
		return retryFor, fmt.Errorf("its primary, node %q, could not hand it over: %w", primary, err)
	}

	silent, _ := s.tracker.silentFor(rec)
	refusal := volume.ErrUnavailable.Errorf("its primary, node %q, does not serve it (%s): try again when that is back, or if it is lost, %s", primary, err.Error(), s.howToPromote(rec))
	switch {
	case isReceiving:
		return inUseWait + silenceWait, refusal
	case !mayFailOver || !volume.ReplicationOf(rec).AutoFailover || len(s.tracker.newestCopy(rec).History) == 0:
		return silenceWait, refusal
	case silent < failoverAfter || asking.Err() != nil:
		return failoverAfter + silenceWait, fmt.Errorf("%w; failover=auto does that once the primary has been silent for %s", refusal, failoverAfter)
	}
	if err := s.failOver(ctx, fencing.Stamp{}); err != nil {
		return silenceWait, fmt.Errorf("%w; failover=auto has not done that, since %s", refusal, err.Error())
	}
	return 0, nil
}

func errStopping(node string) error {
	return volume.ErrUnavailable.Errorf("the driver of node %q is stopping, and takes no volume over: try again when it is back", node)
}

// withMargin returns a context that ends a little before its parent.
func withMargin(ctx context.Context) (context.Context, context.CancelFunc) {
	if end, has := ctx.Deadline(); has {
		return context.WithDeadline(ctx, end.Add(-min(answerMargin/2, time.Until(end)/4)))
	}
	return context.WithCancel(ctx)
}
