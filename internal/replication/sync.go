package replication

import (
	"cmp"
	"context"
	"errors"
	"io"
	"slices"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/engine"
	"github.com/hostpath-csi/hostpath-csi/internal/replication/ownership"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/moments"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// syncAll has each standby brought up to a time, in the background. One that is slow or down holds up no other.
func (f *follower) syncAll(rec *state.Volume, due time.Time) {
	others := rec.Replica.View.Others(f.node)
	if len(others) == 0 {
		f.prune()
	}
	for _, node := range others {
		f.with(rec, node, func(c *contact) {
			if c.due = due; !c.syncing {
				c.syncing = true
				go f.keepSyncing(node, c)
			}
		})
	}
}

// keepSyncing syncs a standby until it has got as far as is due, or is no standby of this node's any more.
func (f *follower) keepSyncing(node string, c *contact) {
	for wait := firstRetry; ; {
		f.state.Lock()
		due := c.due
		f.state.Unlock()
		err := f.syncInBackground(node, due)

		rec, notPrimary := f.primaryRecord()
		f.state.Lock()
		isOver := notPrimary != nil || f.lifetime.Err() != nil || !rec.Replica.View.HasHome(node) || f.contacts[node] != c
		if c.syncing = !isOver && (err != nil || !c.due.Equal(due)); !c.syncing {
			if isOver && f.contacts[node] == c {
				delete(f.contacts, node)
			}
			f.state.Unlock()
			if isOver {
				f.wake() // It may have been added again meanwhile, and its bases can go.
			}
			return
		}
		f.state.Unlock()
		if err == nil {
			wait = firstRetry
			continue
		}
		began := time.Now()
		select {
		case <-f.lifetime.Done():
		case <-time.After(min(wait, volume.ReplicationOf(rec).SyncInterval)):
		case <-c.retry:
			pause(f.lifetime, firstRetry/4-time.Since(began))
		}
		wait = min(2*wait, longestRetry)
	}
}

func (f *follower) syncInBackground(node string, due time.Time) error {
	rec, err := f.primaryRecord()
	if err != nil {
		return err
	}
	if rec.Replica.Whole {
		return f.dismiss(node)
	}
	_, err = f.sync(f.lifetime, node, syncOptions{due: due})
	return err
}

// syncOptions say what a sync is for.
type syncOptions struct {
	// due is the time up to which the standby is to have every write.
	due time.Time
	// idle has the sync fail with engine.ErrInUse unless the volume is idle, for a handover.
	idle bool
	// thorough is for a caller who waits; see engine.CaptureOptions.
	thorough bool
	disk     string // for a node that has yet to join
}

// sync brings one standby up to date, and returns its last answer.
func (f *follower) sync(ctx context.Context, node string, o syncOptions) (answer Answer, err error) {
	unlock, err := f.locks.Lock(ctx, node)
	if err != nil {
		return answer, err
	}
	defer unlock()
	rec, err := f.primaryRecord()
	if err != nil {
		return answer, err
	}
	if !rec.Replica.View.HasHome(node) {
		return answer, errNoHome(node)
	}

	var asOf time.Time
	if answer, err = f.greet(ctx, node, o.disk); err == nil && answer.Record != nil {
		answer, asOf, err = f.catchUp(ctx, node, answer, o)
	}
	if ctx.Err() == nil && (!o.idle || !errors.Is(err, engine.ErrInUse)) {
		f.noteSync(rec, node, asOf, err)
	}
	go f.prune()
	return answer, err
}

func errNoHome(node string) error {
	return volume.ErrPrecondition.Errorf("node %q is not one of its homes: see \"hostpath-csi volume inspect\", or make it one with \"hostpath-csi volume standby add\"", node)
}

func (f *follower) noteSync(rec *state.Volume, node string, asOf time.Time, err error) {
	if now, notPrimary := f.primaryRecord(); notPrimary != nil || now.Replica.View.Term != rec.Replica.View.Term || !now.Replica.View.HasHome(node) {
		return
	}
	f.with(rec, node, func(c *contact) {
		switch {
		case err != nil && c.err == nil && !errors.Is(err, volume.ErrPending):
			f.log.Warn("a sync has failed, and will be retried", "name", rec.Name, "id", f.id, "standby", node, "error", err)
		case err == nil && c.failures > 1:
			f.log.Info("a standby has caught up", "name", rec.Name, "id", f.id, "standby", node)
		}
		if c.err, c.failures = err, c.failures+1; err == nil {
			c.failures, c.stalls = 0, 0
		}
		if asOf.After(c.asOf) {
			c.asOf = asOf
		}
	})
}

// greet exchanges statements with a standby, and has it join if it does not know the volume, as after its disk was replaced.
func (f *follower) greet(ctx context.Context, node, disk string) (Answer, error) {
	ctx, cancel := context.WithTimeout(ctx, answerWait)
	defer cancel()
	answer, err := f.ask(ctx, node, Message{}, nil)
	if err != nil {
		return answer, err
	}
	if answer.Record == nil && answer.Fault == "" {
		if answer.Presence != volume.Unknown {
			f.askEveryNode(ctx) // It may have been promoted, and have moved the volume on.
		}
		if rec, err := f.primaryRecord(); err != nil || rec.Deleted != 0 {
			return answer, err
		}
		if answer, err = f.ask(ctx, node, Message{Request: askJoin, Disk: disk}, nil); err != nil {
			return answer, err
		}
	}
	if _, err := f.primaryRecord(); err != nil {
		return answer, err
	}
	if answer.Fault != "" || answer.Record == nil {
		return answer, volume.ErrUnavailable.Errorf("node %q cannot keep it: %s", node, cmp.Or(answer.Fault, "it has dropped its copy"))
	}
	if role := answer.Record.Replica.Role; role != ownership.Standby {
		return answer, volume.ErrPending.Errorf("node %q has yet to keep the writes that a promotion has left behind there: stop any workload that still has it mounted there", node)
	}
	return answer, nil
}

// catchUp sends a standby what it lacks, and returns the time up to which it then has every write.
func (f *follower) catchUp(ctx context.Context, node string, answer Answer, o syncOptions) (_ Answer, asOf time.Time, _ error) {
	rec, err := f.primaryRecord()
	if err != nil {
		return answer, asOf, err
	}
	held := answer.Record.Replica.History.Last()
	taken, err := f.capture(ctx, rec, node, o, !answer.Record.Replica.Kept && !rec.Replica.History.Includes(held))
	if err != nil {
		return answer, asOf, err
	}
	if held == taken.Moment() && slices.Contains(answer.Moments, held) && !o.idle {
		// Nothing is shipped, which would tell the standby what it can drop.
		bases := f.basesOfOthers(rec, node)
		if slices.ContainsFunc(answer.Moments, func(m ownership.Moment) bool { return m != held && !slices.Contains(bases, m) }) {
			_, _ = f.ask(ctx, node, Message{Request: askPrune, Bases: bases}, nil) // The next sync tries again.
		}
	}
	for held != taken.Moment() || !slices.Contains(answer.Moments, held) {
		d := chooseDelta(f.store.Moments.Moments(rec).Moments, answer.Contents, taken.Moment())
		f.with(rec, node, func(c *contact) { c.bases = []ownership.Moment{d.Base, d.Moment, taken.Moment()} })
		if answer, err = f.ship(ctx, node, taken, d, ""); err != nil {
			return answer, asOf, err
		}
		if answer.Record == nil || !slices.Contains(answer.Moments, d.Moment) || d.Moment == taken.Moment() && answer.Record.Replica.History.Last() != d.Moment {
			return answer, asOf, volume.ErrPending.Errorf("node %q has not kept the changes: %s", node, cmp.Or(answer.Fault, "try again"))
		}
		held = answer.Record.Replica.History.Last()
	}
	f.with(rec, node, func(c *contact) { c.bases = []ownership.Moment{held} })
	return answer, taken.AsOf, nil
}

// chooseDelta returns the next step towards a moment: from the latest that both nodes have, or else the rest of a first
// copy that was cut off, or else the whole.
func chooseDelta(ours []ownership.Moment, theirs moments.Contents, to ownership.Moment) engine.Delta {
	for _, m := range slices.Backward(ours) {
		if slices.Contains(theirs.Moments, m) {
			return engine.Delta{Base: m, Moment: to}
		}
	}
	if theirs.Position > 0 && slices.Contains(ours, theirs.Partial) {
		return engine.Delta{Moment: theirs.Partial, Position: theirs.Position}
	}
	return engine.Delta{Moment: to}
}

// capture returns a moment with every write up to the time that is due, and keeps it for a standby. Standbys that are
// synced together get the same one.
func (f *follower) capture(ctx context.Context, rec *state.Volume, node string, o syncOptions, anew bool) (taken engine.Taken, _ error) {
	unlock, err := f.locks.Lock(ctx, captureLock)
	if err != nil {
		return taken, err
	}
	defer unlock()
	f.state.Lock()
	f.enter(rec)
	taken = f.taken
	f.state.Unlock()
	if taken.Record == nil || anew || o.idle || o.thorough || taken.AsOf.Before(o.due) || !slices.Contains(f.store.Moments.Moments(rec).Moments, taken.Moment()) {
		if taken, err = f.store.Sender.Capture(ctx, f.id, engine.CaptureOptions{Anew: anew, Idle: o.idle, Thorough: o.thorough, Synced: f.synced(rec)}); err != nil {
			return taken, err
		}
	}
	f.with(taken.Record, node, func(c *contact) {
		if !slices.Contains(c.bases, taken.Moment()) {
			c.bases = append(c.bases, taken.Moment())
		}
		f.taken, f.current, f.asOf = taken, taken.Moment(), taken.AsOf
	})
	return taken, nil
}

// ship sends one delta, or the whole of a volume that moves that way.
func (f *follower) ship(ctx context.Context, node string, taken engine.Taken, d engine.Delta, disk string) (Answer, error) {
	m := Message{Request: askReceive, Statement: Statement{Record: taken.Record, AsOf: taken.AsOf}, Disk: disk}
	if !f.store.Records.MayTell(taken.Record) {
		return Answer{}, cmp.Or(f.store.Health.Fault(ctx, f.id), volume.ErrPending.Errorf("its record is not yet on its disk: try again"))
	}
	m.Shipment = &engine.Shipment{Delta: d, AsOf: taken.AsOf, Content: taken.Content}
	m.Bases = f.basesOfOthers(taken.Record, node)
	var total int64
	if d.Base == (ownership.Moment{}) {
		total = f.store.Sender.Measure(ctx, taken, d) // A delta is over too soon to be worth a second look at its extents.
	}
	w := &meteredWriter{follower: f, node: node}
	var limit time.Duration
	f.with(taken.Record, node, func(c *contact) {
		w.contact, limit = c, stallLimit<<min(c.stalls, mostDoublings)
		c.total, c.sentBefore = total, c.sent.Load()
	})
	var answer Answer
	err := w.contact.stall.watch(ctx, limit, func(ctx context.Context) (err error) {
		answer, err = f.ask(ctx, node, m, func(to io.Writer) error {
			defer w.contact.stall.start() // The answer comes once the standby has made the changes durable.
			w.ctx, w.to = ctx, to
			return f.store.Sender.Send(ctx, taken, d, w)
		})
		return err
	})
	if errors.Is(err, errStalled) {
		f.with(taken.Record, node, func(c *contact) { c.stalls++ })
	}
	return answer, err
}
