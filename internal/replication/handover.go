package replication

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/hostpath-csi/hostpath-csi/internal/engine"
	"github.com/hostpath-csi/hostpath-csi/internal/replication/ownership"
	"github.com/hostpath-csi/hostpath-csi/internal/support/fault"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

const (
	// A mount on a standby waits so long for the volume to be idle, and so long for a primary that is silent.
	inUseWait, silenceWait = 20 * time.Second, 10 * time.Second
	handoverPoll           = 100 * time.Millisecond
	// answerMargin is left of a caller's time, so that it hears why its mount has failed.
	answerMargin = 500 * time.Millisecond
	// confirmedFor is how long after asking its standbys a primary goes on without asking again.
	confirmedFor = 5 * time.Second
	// handedAtOnce bounds the handovers of a stop that run side by side.
	handedAtOnce = 8
)

// Acquire makes this node the primary of a volume of which it is a home, before a mount or a revert. For a volume
// that only other nodes have, it says where that is.
func (s *Service) Acquire(ctx context.Context, id string) error {
	f := s.homeOf(id)
	if f == nil {
		return s.explainAbsence(ctx, id)
	}
	rec, err := f.record()
	if err != nil {
		return err
	}
	if !s.store.Mounts.IsMounted(id) {
		f.confirm(ctx)
	}
	return volume.About("volume", rec.Name, f.acquire(ctx))
}

// Confirm has a primary ask its standbys, and the nodes that it has not surveyed yet, whether it has been replaced.
func (s *Service) Confirm(ctx context.Context, id string) {
	if f := s.homeOf(id); f != nil {
		f.confirm(ctx)
	}
}

func (f *follower) confirm(ctx context.Context) {
	rec, err := f.primaryRecord()
	f.state.Lock()
	isDue := time.Since(f.confirmed) > confirmedFor
	f.state.Unlock()
	if err != nil || !isDue {
		return
	}
	for node, answer := range f.askEach(ctx, append(f.unsurveyed(rec, f.peers.Answering(ctx)), rec.Replica.View.Others(f.node)...)) {
		if answer.Presence.HasLeft() && rec.Replica.View.HasHome(node) {
			f.askEveryNode(ctx)
			break
		}
	}
	f.state.Lock()
	defer f.state.Unlock()
	if ctx.Err() == nil {
		f.confirmed = time.Now()
	}
}

func (f *follower) acquire(ctx context.Context) error {
	for began := time.Now(); ; {
		if err := f.takeOverIfGranted(ctx); err != nil && !errors.Is(err, volume.ErrPending) {
			return err
		}
		rec, err := f.record()
		if err != nil {
			return cmp.Or(f.explainAbsence(ctx, f.id), err)
		}
		if !rec.IsStandby() || rec.Deleted != 0 {
			return nil
		}
		patience, err := f.tryToAcquire(ctx, rec)
		if err == nil {
			continue
		}
		if now, gone := f.record(); gone == nil && (!now.IsStandby() || now.Replica.IsGranted()) && patience > 0 {
			continue // A primary that is stopping has handed it over unasked.
		}
		deadline, hasDeadline := ctx.Deadline()
		if time.Since(began) >= patience || hasDeadline && time.Until(deadline) < answerMargin || !pause(ctx, handoverPoll) {
			return err
		}
	}
}

// tryToAcquire makes one attempt. With an error, it returns for how long since the first the attempts are worth repeating.
func (f *follower) tryToAcquire(ctx context.Context, rec *state.Volume) (patience time.Duration, _ error) {
	primary := rec.Replica.View.Term.Primary
	switch {
	case f.stopping.Load():
		return 0, volume.ErrUnavailable.Errorf("the driver of node %q is stopping, and takes no volume over: try again when it is back", f.node)
	case rec.Replica.IsGranted():
		pause(ctx, handoverPoll)
		return 0, ctx.Err()
	case !rec.Replica.View.HasHome(f.node):
		return 0, volume.ErrPrecondition.Errorf("it has left node %q for node %q: start its workload there, or move it back", f.node, primary)
	case rec.Replica.Role != ownership.Standby:
		if err := f.store.Receiver.Settle(ctx, f.id); errors.Is(err, engine.ErrInUse) {
			return 0, volume.ErrPrecondition.Errorf("node %q has been promoted, and what is mounted here is a history left behind: stop the workload here, after which its writes are kept as a snapshot; %s", primary, err.Error())
		} else if err != nil {
			return 0, err
		}
	}

	asking, cancel := withMargin(ctx)
	defer cancel()
	answer, err := f.askPrimary(asking, askHandover)
	_, isSilent := errors.AsType[errSilent](err)
	switch {
	case err == nil && answer.InUse != "":
		return inUseWait, volume.ErrPrecondition.Errorf("its primary, node %q, cannot hand it over, since %s: stop the workload there, then try again", primary, answer.InUse)
	case err == nil:
		if now, gone := f.record(); gone == nil && now.Replica.View.Term == rec.Replica.View.Term {
			return inUseWait, volume.ErrUnavailable.Errorf("node %q has not yet taken up being its primary: try again, or see that node's log", primary)
		}
		return 0, nil
	case asking.Err() != nil && f.receiving.Load() > 0:
		return 0, volume.ErrPending.Errorf("its last changes are still on their way from node %q: try again", primary)
	case !isSilent && asking.Err() == nil:
		if errors.Is(err, volume.ErrPending) || errors.Is(err, volume.ErrUnavailable) {
			patience = inUseWait
		}
		return patience, fmt.Errorf("its primary, node %q, could not hand it over: %w", primary, err)
	}

	silent, _ := f.silentFor(rec)
	refusal := volume.ErrUnavailable.Errorf("its primary, node %q, does not serve it (%s): try again when that is back, or if it is lost, %s", primary, err.Error(), f.howToPromote(rec))
	switch {
	case f.receiving.Load() > 0:
		return inUseWait + silenceWait, refusal
	case !volume.ReplicationOf(rec).AutoFailover || len(f.newestCopy(rec).History) == 0:
		return silenceWait, refusal
	case silent < failoverAfter || asking.Err() != nil:
		return failoverAfter + silenceWait, fmt.Errorf("%w; failover=auto does that once the primary has been silent for %s", refusal, failoverAfter)
	}
	if err := f.failOver(ctx); err != nil {
		return silenceWait, fmt.Errorf("%w; failover=auto has not done that, since %s", refusal, err.Error())
	}
	return 0, nil
}

// withMargin returns a context that ends a little before its parent.
func withMargin(ctx context.Context) (context.Context, context.CancelFunc) {
	if deadline, has := ctx.Deadline(); has {
		return context.WithDeadline(ctx, deadline.Add(-min(answerMargin/2, time.Until(deadline)/4)))
	}
	return context.WithCancel(ctx)
}

// handOver sends a standby the last changes of an idle volume, and then grants it the right to mount. It fails with
// engine.ErrInUse if the volume is not idle throughout. lastStep, if set, may change the homes just before the grant.
func (f *follower) handOver(ctx context.Context, node string, lastStep func() error) error {
	began := time.Now()
	if err := f.store.Mounts.CheckUnmounted(f.id); err != nil {
		return err
	}
	f.urgent.Add(1)
	defer f.urgent.Add(-1)
	unlock, err := f.locks.Lock(ctx, handoverLock)
	if err != nil {
		return err
	}
	defer unlock()
	rec, err := f.primaryRecord()
	if err != nil {
		return nil //nolint:nilerr // It has been handed over meanwhile, as the caller finds.
	}
	if rec.Replica.Whole {
		return volume.ErrPending.Errorf("it is being moved: try again")
	}
	if _, err := f.sync(ctx, node, syncOptions{due: began, idle: true}); err != nil {
		return err
	}
	if lastStep != nil {
		if err := lastStep(); err != nil {
			return err
		}
	}
	answer, err := f.ask(ctx, node, Message{WantsFitness: true}, nil)
	if err != nil {
		return err
	}
	return f.grant(ctx, node, answer, began)
}

// grant gives up the right to mount, for a standby whose answer shows that it has everything.
func (f *follower) grant(ctx context.Context, node string, answer Answer, began time.Time) error {
	switch {
	case answer.Stopping:
		return volume.ErrUnavailable.Errorf("the driver of node %q is stopping, and takes no volume over: try again when it is back", node)
	case answer.Record == nil || answer.Fault != "":
		return volume.ErrUnavailable.Errorf("node %q cannot take it over: %s", node, cmp.Or(answer.Fault, "it has dropped its copy"))
	case answer.Unfit != "":
		return volume.ErrPrecondition.Errorf("node %q cannot take it over: %s", node, answer.Unfit)
	}
	if err := f.store.Sender.HandOver(ctx, f.id, answer.Record.Replica.Home); err != nil {
		return err
	}
	f.keepBases(nil)
	fault.Point("replica.granted")
	f.log.Info("handed a volume over", "name", answer.Record.Name, "id", f.id, "to", node, "took", time.Since(began).Round(time.Microsecond).String())
	return nil
}

// Stop hands each volume that has no publish to a standby, until ctx ends, and from now on accepts no handover.
// On a drain, the driver may be gone by the time that it would be asked.
func (s *Service) Stop(ctx context.Context) {
	s.stopping.Store(true)
	var all errgroup.Group
	all.SetLimit(handedAtOnce)
	for _, id := range s.store.Records.IDs() {
		if f := s.homeOf(id); f != nil {
			all.Go(func() error {
				f.handOverAtStop(ctx)
				return nil
			})
		}
	}
	_ = all.Wait()
}

func (f *follower) handOverAtStop(ctx context.Context) {
	rec, err := f.primaryRecord()
	if err != nil || rec.Replica.Whole || rec.Deleted != 0 {
		return
	}
	standbys := slices.DeleteFunc(rec.Replica.View.Others(f.node), func(node string) bool { return node == rec.Replica.View.Arriving })
	// A stage is taken off only for a standby that is there to take the volume.
	answers := f.askEach(ctx, standbys)
	for _, node := range standbys {
		if answer, answered := answers[node]; !answered || answer.Stopping || answer.Fault != "" {
			continue
		}
		if err = f.store.Mounts.Unstage(ctx, f.id); errors.Is(err, engine.ErrInUse) {
			return
		}
		// The end of the orchestrator's own unstage, or of a container, may still hold the device.
		for err == nil || (errors.Is(err, engine.ErrInUse) || errors.Is(err, volume.ErrPending)) && !f.store.Mounts.IsMounted(f.id) && pause(ctx, handoverPoll) {
			if err = f.handOver(ctx, node, nil); err == nil {
				_, _ = f.askPrimary(ctx, askNothing) // If this is lost, the standby hears of it when this node is back.
				return
			}
		}
		f.log.Warn("a volume could not be handed over before the stop", "name", rec.Name, "id", f.id, "standby", node, "error", err)
	}
}
