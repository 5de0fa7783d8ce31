package replication

import (
	"cmp"
	"context"
	"io"
	"slices"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/cluster/transport"
	"github.com/hostpath-csi/hostpath-csi/internal/replication/home"
	"github.com/hostpath-csi/hostpath-csi/internal/replication/ownership"
	"github.com/hostpath-csi/hostpath-csi/internal/replication/protocol"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

const (
	// A standby checks on its primary at slowCheck, or at fastCheck with failover=auto or with work to finish.
	slowCheck, fastCheck = 30 * time.Second, 5 * time.Second
	// workloadStart is about how long a workload takes to start.
	workloadStart = 2 * time.Second
)

// standby does a standby's work for one volume: it receives, checks on the primary, and takes over.
type standby struct {
	id, node string
	store    *Store
	replica  *replica
	tracker  *tracker
}

// check asks the primary for news, finishes any change of role, and returns how soon the next check is due.
func (s *standby) check(ctx context.Context, rec *state.Volume) time.Duration {
	if !rec.Replica.IsGranted() {
		_, _ = s.askPrimary(ctx) // Status tells of a failure.
	}
	var err error
	if rec, gone := s.replica.record(); gone == nil && s.store.Receiver.NeedsDemotion(rec) {
		err = s.store.Receiver.Demote(ctx, s.id)
		if err == nil && rec.Replica.Role != ownership.Standby {
			_, _ = s.askPrimary(ctx) // The primary can now sync this node, or let it drop its copy.
		}
	}
	s.replica.failures.note(demoting, err)
	if takeOverErr := s.takeOverIfGranted(ctx); takeOverErr != nil {
		err = takeOverErr
	}
	if rec, gone := s.replica.record(); err == nil && gone == nil && rec.IsStandby() && rec.Replica.View.HasHome(s.node) {
		err = s.checkFit(ctx)
	}
	silent, _ := s.tracker.silentFor(rec)
	if err != nil || volume.ReplicationOf(rec).AutoFailover || silent > 0 && silent < failoverAfter || !rec.Replica.View.HasHome(s.node) {
		return fastCheck
	}
	return slowCheck
}

// checkFit returns why this standby could not take the volume over now, or nil.
func (s *standby) checkFit(ctx context.Context) error {
	rec, err := s.replica.record()
	if err != nil {
		return err
	}
	if s.store.Receiver.NeedsDemotion(rec) {
		s.replica.failures.note(demoting, s.store.Receiver.Demote(ctx, s.id)) // That frees the storage which it had as the primary.
	}
	err = s.store.Health.CheckTakeOver(ctx, rec)
	s.replica.failures.note(checkingFit, err)
	return err
}

// receive applies a shipment. bases are the moments that the primary keeps for its other standbys.
func (s *standby) receive(ctx context.Context, theirs *state.Volume, shipment home.Shipment, bases []ownership.Moment, data io.Reader) error {
	s.tracker.receiving.Add(1)
	defer s.tracker.receiving.Add(-1)
	s.keepBases(append(bases, shipment.Moment, shipment.Base))
	if err := s.store.Receiver.Receive(ctx, s.id, theirs, shipment, data); err != nil {
		if rec, gone := s.replica.record(); gone == nil && s.store.Receiver.NeedsDemotion(rec) {
			s.replica.wake()
		}
		return err
	}
	s.keepBases(append(bases, shipment.Moment))
	s.tracker.heardPrimary(shipment.Moment, shipment.AsOf)
	s.replica.schedulePrune()
	return nil
}

// keepBases holds just the moments that the primary has named. They are held for every other home, since the primary
// does not say who has which, and this node may become the one that sends.
func (s *standby) keepBases(bases []ownership.Moment) {
	if rec, gone := s.replica.record(); gone == nil && rec.IsStandby() {
		s.store.Moments.Hold(rec, rec.Replica.View.Others(s.node), bases)
	}
}

// askPrimary exchanges statements with the node that this standby takes for the primary. If that node does not serve
// the volume, the others are asked for a later term, and without one the error is a silentError.
func (s *standby) askPrimary(ctx context.Context) (protocol.Reply, error) {
	return s.callPrimary(ctx, false)
}

// callPrimary is askPrimary, or a request for a handover. That has no time limit, since it may have to send everything.
func (s *standby) callPrimary(ctx context.Context, forHandover bool) (answer protocol.Reply, err error) {
	rec, err := s.replica.record()
	if err != nil {
		return answer, err
	}
	term, began := rec.Replica.View.Term, time.Now()
	switch {
	case term.Primary == s.node:
		err = lostError{volume.ErrUnavailable.Errorf("its copy has been lost, or its disk has been put back to an earlier time")}
	case forHandover:
		answer, err = s.replica.ask(ctx, term.Primary, protocol.HandOver)
		if err != nil && !transport.IsUnanswered(err) && ctx.Err() == nil {
			return answer, err // The primary is there, and has refused.
		}
	default:
		answer, err = s.replica.askBriefly(ctx, term.Primary, protocol.Exchange)
	}
	if err == nil && answer.Serves() {
		return answer, nil
	}
	if err == nil {
		err = whyNotServing(answer, term)
	}
	if ctx.Err() != nil {
		return answer, ctx.Err()
	}

	if now, gone := s.replica.record(); gone == nil && now.Replica.View.Term == term {
		if err := s.askOthers(ctx, now, answer); err != nil {
			return answer, err
		}
	}
	switch now, gone := s.replica.record(); {
	case gone != nil && answer.Presence == volume.DeletedHere:
		return answer, volume.NotFound("volume", s.id)
	case gone != nil || now.Replica.View.Term != term:
		return answer, nil // Another node is the primary now.
	}
	s.tracker.missedPrimary(rec, began, err)
	return answer, silentError{err}
}

// whyNotServing explains the reply of a node that was taken for the primary of a term.
func whyNotServing(answer protocol.Reply, term ownership.Term) error {
	err := volume.ErrUnavailable.Errorf("%s", cmp.Or(answer.Fault, "it does not have the volume, as when its disk has been replaced or put back"))
	switch {
	case answer.Presence == volume.DeletedHere:
		return volume.ErrUnavailable.Errorf("it has deleted the volume")
	case answer.NoCopy, answer.Record != nil && answer.Record.Replica.View.Term == term && answer.Record.Replica.Copy != term.Copy:
		return lostError{err}
	}
	return err
}

// askOthers asks the other nodes what has become of a volume whose primary does not serve it. ofPrimary is the
// primary's reply, or zero.
func (s *standby) askOthers(ctx context.Context, rec *state.Volume, ofPrimary protocol.Reply) error {
	primary, replies := rec.Replica.View.Term.Primary, map[string]protocol.Reply{}
	if ofPrimary.Presence.HasLeft() {
		replies, _ = s.replica.askEveryNode(ctx)
	} else {
		s.replica.askEach(ctx, slices.DeleteFunc(s.replica.mayKnowMore(ctx, rec), func(node string) bool { return node == primary })...)
	}
	replies[primary] = ofPrimary
	if !isDeletedWithoutTerm(replies) {
		return nil
	}
	return s.replica.learnOfDelete(ctx, ownership.Tombstone(rec.Replica.Home))
}

// silentError marks the failure to hear from a serving primary.
type silentError struct{ error }

func (e silentError) Unwrap() error { return e.error }

// lostError marks a primary that is known to have lost its copy, so that there is no point in waiting for it.
type lostError struct{ error }

func (e lostError) Unwrap() error { return e.error }

// isDeletedWithoutTerm reports whether no node has a volume, and one has a tombstone that names no term. Earlier
// releases stored those, and so does a volume that has had no other home since it was restored.
func isDeletedWithoutTerm(replies map[string]protocol.Reply) (deleted bool) {
	for _, answer := range replies {
		if answer.Presence == volume.AsPrimary {
			return false
		}
		deleted = deleted || answer.Presence == volume.DeletedHere && answer.Tombstone == nil
	}
	return deleted
}

// takeOverIfGranted makes this node the primary if a handover or a promotion has granted it that.
func (s *standby) takeOverIfGranted(ctx context.Context) error {
	rec := s.store.Records.Record(s.id)
	if !rec.IsHome() || !rec.Replica.IsGranted() {
		return nil
	}
	began := time.Now()
	s.replica.primary.firstSync.setIn(min(volume.ReplicationOf(rec).SyncInterval, workloadStart)) // First, since the new role wakes reconcile.
	tookOver, err := s.store.Receiver.TakeOver(ctx, s.id)
	s.replica.failures.note(takingOver, err)
	if tookOver {
		s.replica.primary.confirmedUntil.setIn(confirmedFor)
		s.replica.log.Info("took a volume over", "name", rec.Name, "id", s.id, "epoch", rec.Replica.View.Term.Epoch, "took", time.Since(began).Round(time.Microsecond).String())
	}
	return err
}
