package replication

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/cluster/transport"
	"github.com/hostpath-csi/hostpath-csi/internal/replication/ownership"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// lookAfterPrimary does a standby's rounds, and returns how soon the next is due.
func (f *follower) lookAfterPrimary(rec *state.Volume) time.Duration {
	ctx := f.lifetime
	var err error
	if !rec.Replica.IsGranted() {
		_, _ = f.askPrimary(ctx, askNothing) // Status tells of a failure.
	}
	if rec, gone := f.record(); gone == nil && f.store.Receiver.NeedsSettling(rec) {
		err = f.store.Receiver.Settle(ctx, f.id)
		if err == nil && rec.Replica.Role != ownership.Standby {
			_, _ = f.askPrimary(ctx, askNothing) // The primary need not wait to sync it, nor this node to drop its copy.
		}
	}
	f.noteFailure(settling, err)
	if takeOverErr := f.takeOverIfGranted(ctx); takeOverErr != nil {
		err = takeOverErr
	}
	if rec, gone := f.record(); err == nil && gone == nil && rec.IsStandby() && rec.Replica.View.HasHome(f.node) {
		err = f.checkFit(ctx)
	}
	if silent, _ := f.silentFor(rec); err != nil || volume.ReplicationOf(rec).AutoFailover || silent > 0 && silent < failoverAfter || !rec.Replica.View.HasHome(f.node) {
		return keenAsking
	}
	return usualAsking
}

// checkFit returns why this standby could not take the volume over now, or nil.
func (f *follower) checkFit(ctx context.Context) error {
	rec, err := f.record()
	if err != nil {
		return err
	}
	if f.store.Receiver.NeedsSettling(rec) {
		f.noteFailure(settling, f.store.Receiver.Settle(ctx, f.id)) // That frees the storage which it had as the primary.
	}
	err = f.store.Health.CheckTakeOver(ctx, rec)
	f.noteFailure(beingFit, err)
	return err
}

// askPrimary sends a request to the node that this standby takes for the primary. If that does not serve, the other
// homes are asked whether they know better. The error says why it does not serve.
func (f *follower) askPrimary(ctx context.Context, request Request) (answer Answer, err error) {
	rec, err := f.record()
	if err != nil {
		return answer, err
	}
	term, began := rec.Replica.View.Term, time.Now()
	if term.Primary == f.node {
		err = errLost{volume.ErrUnavailable.Errorf("its copy has been lost, or its disk has been put back to an earlier time")}
	} else if answer, err = f.askWithin(ctx, term.Primary, request); err == nil && !answer.serves() {
		err = whyNotServing(answer, term)
	} else if err == nil || !transport.IsUnanswered(err) && request == askHandover && ctx.Err() == nil {
		return answer, err
	}
	if ctx.Err() != nil {
		return answer, ctx.Err()
	}

	if now, gone := f.record(); gone == nil && now.Replica.View.Term == term {
		if err := f.askAround(ctx, now, answer); err != nil {
			return answer, err
		}
	}
	switch now, gone := f.record(); {
	case gone != nil && answer.Presence == volume.DeletedHere:
		return answer, volume.NotFound("volume", f.id)
	case gone != nil || now.Replica.View.Term != term:
		return answer, nil // It is another node's turn to be asked.
	}
	f.missedPrimary(rec, began, err)
	return answer, errSilent{err}
}

// whyNotServing explains the answer of a node that was taken for the primary of a term.
func whyNotServing(answer Answer, term ownership.Term) error {
	err := volume.ErrUnavailable.Errorf("%s", cmp.Or(answer.Fault, "it does not have the volume, as when its disk has been replaced or put back"))
	switch {
	case answer.Presence == volume.DeletedHere:
		return volume.ErrUnavailable.Errorf("it has deleted the volume")
	case answer.NoCopy, answer.Record != nil && answer.Record.Replica.View.Term == term && answer.Record.Replica.Copy != term.Copy:
		return errLost{err}
	}
	return err
}

// askAround asks the other nodes what has become of a volume whose primary has given an answer, or none, and does not serve it.
func (f *follower) askAround(ctx context.Context, rec *state.Volume, ofPrimary Answer) error {
	primary, answers := rec.Replica.View.Term.Primary, map[string]Answer{}
	if ofPrimary.Presence.HasLeft() {
		answers = f.askEveryNode(ctx)
	} else {
		nodes := append(f.unsurveyed(rec, f.peers.Answering(ctx)), rec.Replica.View.Others(f.node)...)
		f.askEach(ctx, slices.DeleteFunc(nodes, func(node string) bool { return node == primary }))
	}
	if answers[primary] = ofPrimary; !saysDeletedWithoutTerm(answers) {
		return nil
	}
	return f.hearOfDelete(ctx, ownership.Tombstone(rec.Replica.Home))
}

// askWithin bounds a call, but for a handover, which may have to send everything.
func (f *follower) askWithin(ctx context.Context, node string, request Request) (Answer, error) {
	if request != askHandover {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, answerWait)
		defer cancel()
	}
	return f.ask(ctx, node, Message{Request: request}, nil)
}

// errSilent marks the failure to hear from a primary that serves.
type errSilent struct{ error }

func (e errSilent) Unwrap() error { return e.error }

// errLost marks a primary that is known to have lost its copy, so that there is no point in waiting for it.
type errLost struct{ error }

func (e errLost) Unwrap() error { return e.error }

// saysDeletedWithoutTerm reports whether no node has a volume, and one has a tombstone that names no term. Earlier
// releases wrote those, and so does a volume that has had no other home since it was restored.
func saysDeletedWithoutTerm(answers map[string]Answer) (deleted bool) {
	for _, answer := range answers {
		if answer.Presence == volume.AsPrimary {
			return false
		}
		deleted = deleted || answer.Presence == volume.DeletedHere && answer.Tombstone == nil
	}
	return deleted
}

func (f *follower) takeOverIfGranted(ctx context.Context) error {
	rec, err := f.record()
	if err != nil || !rec.Replica.IsGranted() {
		return nil //nolint:nilerr // A volume that is gone has no grant.
	}
	began := time.Now()
	f.state.Lock()
	f.tookOver = began // The change of its role wakes the follower.
	f.state.Unlock()
	tookOver, err := f.store.Receiver.TakeOver(ctx, f.id)
	if f.noteFailure(takingOver, err); tookOver {
		f.state.Lock()
		f.confirmed, f.bases = time.Now(), nil
		f.state.Unlock()
		f.log.Info("took a volume over", "name", rec.Name, "id", f.id, "epoch", rec.Replica.View.Term.Epoch, "took", time.Since(began).Round(time.Microsecond).String())
	}
	return err
}
