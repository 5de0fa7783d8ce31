package replica

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/cluster/transport"
	"github.com/hostpath-csi/hostpath-csi/internal/engine"
	"github.com/hostpath-csi/hostpath-csi/internal/ownership"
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
	if rec, gone := f.record(); gone == nil && f.engine.NeedsSettling(rec) {
		err = f.engine.Settle(ctx, f.id)
		if now, gone := f.record(); err == nil && gone == nil && rec.Replica.Role != ownership.Standby {
			f.askEach(ctx, []string{now.Replica.View.Term.Primary}) // The primary need not wait to sync it.
		}
	}
	if err = cmp.Or(err, f.takeOverIfGranted(ctx)); err != nil && ctx.Err() == nil && !errors.Is(err, engine.ErrInUse) && !errors.Is(err, volume.ErrPending) && !errors.Is(err, volume.ErrNotFound) {
		f.log.Warn("a standby has work left, which will be retried", "name", rec.Name, "id", f.id, "error", err)
	}
	if silent, _ := f.silentFor(rec); err != nil || volume.ReplicationOf(rec).AutoFailover || silent > 0 && silent < failoverAfter || !rec.Replica.View.HasHome(f.node) {
		return keenAsking
	}
	return usualAsking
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
		err = volume.ErrUnavailable.Errorf("the copy that it was handed over to has been lost")
	} else if answer, err = f.askWithin(ctx, term.Primary, request); err == nil && !answer.serves() {
		err = volume.ErrUnavailable.Errorf("%s", cmp.Or(answer.Fault, "it does not have the volume, as when its disk has been replaced"))
	} else if err == nil || !transport.IsUnanswered(err) && request == askHandover && ctx.Err() == nil {
		return answer, err
	}
	if ctx.Err() != nil {
		return answer, ctx.Err()
	}

	isDeleted := answer.Presence == volume.DeletedHere
	if now, gone := f.record(); gone == nil && now.Replica.View.Term == term && !isDeleted {
		if answer.Presence.HasLeft() {
			isDeleted = saysDeleted(f.askEveryNode(ctx))
		} else {
			f.askEach(ctx, slices.DeleteFunc(rec.Replica.View.Others(f.node), func(node string) bool { return node == term.Primary }))
		}
	}
	if isDeleted {
		return answer, cmp.Or(f.engine.Leave(ctx, f.id, func(h ownership.Home) ownership.Home { return h.Deleted(term) }), volume.NotFound("volume", f.id))
	}
	if now, gone := f.record(); gone == nil && now.Replica.View.Term != term {
		return answer, nil // It is another node's turn to be asked.
	}
	f.missedPrimary(rec, began, err)
	return answer, errSilent{err}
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

// saysDeleted reports whether some node has deleted a volume, and none has it.
func saysDeleted(answers map[string]Answer) (deleted bool) {
	for _, answer := range answers {
		if answer.Presence == volume.AsPrimary {
			return false
		}
		deleted = deleted || answer.Presence == volume.DeletedHere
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
	tookOver, err := f.engine.TakeOver(ctx, f.id)
	if tookOver {
		f.state.Lock()
		f.confirmed, f.bases = time.Now(), nil
		f.state.Unlock()
		f.log.Info("took a volume over", "name", rec.Name, "id", f.id, "epoch", rec.Replica.View.Term.Epoch, "took", time.Since(began).Round(time.Microsecond).String())
	}
	return err
}

// promote makes this standby the primary, unless one serves. It returns the time up to which its copy has every write.
func (f *follower) promote(ctx context.Context, unasked bool) (asOf time.Time, _ error) {
	rec, err := f.record()
	if err != nil {
		return asOf, err
	}
	answers := f.askEach(ctx, rec.Replica.View.Others(f.node))
	if now, _ := f.record(); now != nil && now.Replica.View.Term != rec.Replica.View.Term {
		answers = f.askEach(ctx, now.Replica.View.Others(f.node))
	} else if answers[rec.Replica.View.Term.Primary].Presence.HasLeft() {
		answers = f.askEveryNode(ctx)
	}
	if err := f.takeOverIfGranted(ctx); err != nil {
		return asOf, err
	}
	if rec, err = f.record(); err != nil || !rec.IsStandby() {
		return asOf, err
	}
	term := rec.Replica.View.Term
	for node, answer := range answers {
		if answer.serves() && answer.Record.Replica.View.Term == term {
			return asOf, volume.ErrPrecondition.Errorf("its primary, node %q, answers, so nothing need be lost: stop its workload and start it on node %q, which hands it over", node, f.node)
		}
		if unasked && answer.HearsPrimary {
			return asOf, volume.ErrPending.Errorf("node %q still hears its primary", node)
		}
	}
	if err := cmp.Or(ctx.Err(), f.engine.Fault(ctx, f.id)); err != nil {
		return asOf, err
	}

	asOf = f.lastAsOf(rec)
	if err := f.engine.Promote(ctx, f.id, term); err != nil {
		return asOf, err
	}
	f.log.Warn("promoted a standby; what its old primary has not sent is left behind", "name", rec.Name, "id", f.id, "old_primary", term.Primary, "as_of", asOf.UTC().Format(time.RFC3339Nano))
	if err := f.takeOverIfGranted(ctx); err != nil {
		return asOf, err
	}
	f.askEach(ctx, slices.Collect(maps.Keys(answers))) // Calls are routed by what they know.
	return asOf, nil
}
