package replication

import (
	"cmp"
	"context"
	"errors"
	"io"
	"slices"
	"sync/atomic"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/replication/home"
	"github.com/hostpath-csi/hostpath-csi/internal/replication/homespb"
	"github.com/hostpath-csi/hostpath-csi/internal/replication/ownership"
	"github.com/hostpath-csi/hostpath-csi/internal/replication/protocol"
	"github.com/hostpath-csi/hostpath-csi/internal/schedule/queue"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/moments"
	"github.com/hostpath-csi/hostpath-csi/internal/support/keylock"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// primary does the primary's work for one volume: syncs, handovers and changes to its homes.
type primary struct {
	id, node string
	store    *Store
	replica  *replica
	tracker  *tracker

	// locks has a lock for each standby, which is held for a sync with it, and the three named below.
	locks keylock.Set
	// urgent counts the handovers and unpublishes that wait for a sync, which is then not throttled.
	urgent atomic.Int32
	moving atomic.Int32
	// Until confirmedUntil, a mount does not ask the other nodes for a later term.
	confirmedUntil deadline
	// firstSync delays the first sync after a takeover, whose snapshot would compete with the workload's start. The old
	// primary is still up to date then.
	firstSync deadline
}

// These name locks, and cannot be the keys of nodes.
const (
	captureLock  = "/capture"
	handoverLock = "/handover"
	homesLock    = "/homes" // held for a user's change to the homes
)

// record returns the volume's record, or an error if this node is not its primary.
func (p *primary) record() (*state.Volume, error) {
	rec, err := p.replica.record()
	if err != nil {
		return nil, err
	}
	return rec, volume.RefuseStandby(rec)
}

// scheduleSyncs queues a sync for each standby, which is to deliver every write up to now. syncInBackground runs it.
func (p *primary) scheduleSyncs(rec *state.Volume) {
	now, syncs := time.Now(), p.replica.service.syncs
	for _, node := range rec.Replica.View.Others(p.node) {
		p.tracker.withContact(rec, node, func(c *contact) {
			if c.due.IsZero() {
				syncs.RunNow(syncKey{p.id, node}) // Any backoff is from an earlier term.
			} else {
				syncs.Add(syncKey{p.id, node})
			}
			c.due = now
		})
	}
}

// heardFromStandby cuts short the backoff of a standby that is back, and starts a sync for one that has lost its copy.
func (p *primary) heardFromStandby(said protocol.Statement) {
	if said.Fault != "" {
		return
	}
	node := said.Record.Replica.Node
	p.tracker.ifContact(node, func(c *contact) {
		if c.err != nil {
			p.replica.service.syncs.RunAfter(syncKey{p.id, node}, firstRetry/4)
		} else if said.NoCopy && !c.asOf.IsZero() {
			c.asOf = time.Time{}
			p.replica.wake()
		}
	})
}

// syncInBackground runs one queued sync. A sync that fails is retried with a backoff, but at least once in each interval.
func (p *primary) syncInBackground(ctx context.Context, node string) (time.Duration, error) {
	var known *contact
	var due time.Time
	var isServed bool
	p.tracker.ifContact(node, func(c *contact) {
		known, due, isServed = c, c.due, c.isRetry && c.err == nil && c.asOf.After(c.due)
		c.isRetry = false
	})
	if due.IsZero() || isServed {
		return queue.Never, nil // It was scheduled in an earlier term, or a caller's sync has done its work during the backoff.
	}
	rec, err := p.record()
	if err == nil && rec.Replica.OneStream {
		err = p.cleanUpMove(ctx, node)
	} else if err == nil {
		err = p.sync(ctx, node, syncOptions{due: due})
	}

	if rec = p.store.Records.Record(p.id); !rec.IsHome() || rec.IsStandby() || !rec.Replica.View.HasHome(node) {
		p.tracker.dropContact(node, known)
		p.replica.wake() // The node may have been added again meanwhile, and its bases can go.
		return queue.Never, nil
	}
	if err != nil {
		p.tracker.ifContact(node, func(c *contact) { c.isRetry = true })
		return volume.ReplicationOf(rec).SyncInterval, err
	}
	return queue.Never, nil
}

// syncOptions say what a sync is for.
type syncOptions struct {
	// due is the time up to which the standby is to have every write.
	due time.Time
	// idle has the sync fail with volume.ErrInUse unless the volume is idle, for a handover.
	idle bool
	// thorough is for a caller who waits; see home.CaptureOptions.
	thorough bool
	disk     string // for a node that has yet to join
}

// sync brings one standby up to date.
func (p *primary) sync(ctx context.Context, node string, o syncOptions) error {
	unlock, err := p.locks.Lock(ctx, node)
	if err != nil {
		return err
	}
	defer unlock()
	rec, err := p.record()
	if err != nil {
		return err
	}
	if !rec.Replica.View.HasHome(node) {
		return errNoHome(node)
	}

	var asOf time.Time
	var answer protocol.Reply
	for again := true; again; {
		if answer, err = p.ensureJoined(ctx, node, o.disk); err == nil && answer.Record != nil {
			asOf, err = p.catchUp(ctx, node, answer, o)
		}
		again = false
		p.tracker.ifContact(node, func(c *contact) { again = errors.Is(err, volume.ErrNoRoom) && c.link.noteFull() })
	}
	if ctx.Err() == nil && (!o.idle || !errors.Is(err, volume.ErrInUse)) {
		p.noteSync(rec, node, asOf, err)
	}
	p.replica.schedulePrune()
	if err == nil && answer.Record != nil && !o.idle {
		p.shareHistory(ctx, node, answer.SnapshotDigest)
	}
	return err
}

func errNoHome(node string) error {
	return volume.ErrPrecondition.Errorf("node %q is not one of its homes: see \"hostpath-csi volume inspect\", or make it one with \"hostpath-csi volume standby add\"", node)
}

// noteSync keeps the outcome of a sync for the volume's status, unless the term or the homes have changed since rec.
func (p *primary) noteSync(rec *state.Volume, node string, asOf time.Time, err error) {
	if now, notPrimary := p.record(); notPrimary != nil || now.Replica.View.Term != rec.Replica.View.Term || !now.Replica.View.HasHome(node) {
		return
	}
	p.tracker.withContact(rec, node, func(c *contact) {
		switch {
		case err != nil && c.err == nil && !errors.Is(err, volume.ErrPending):
			p.replica.log.Warn("a sync has failed, and will be retried", "name", rec.Name, "id", p.id, "standby", node, "error", err)
		case err == nil && c.failures > 1:
			p.replica.log.Info("a standby has caught up", "name", rec.Name, "id", p.id, "standby", node)
		}
		c.err = err
		c.failures++
		if err == nil {
			c.failures, c.stalls = 0, 0
		}
		if asOf.After(c.asOf) {
			c.asOf = asOf
		}
	})
}

// ensureJoined exchanges statements with a standby, and has it join if it does not know the volume, as after its disk
// was replaced. It fails unless the standby can receive, or the volume is deleted and so needs no new copy.
func (p *primary) ensureJoined(ctx context.Context, node, disk string) (protocol.Reply, error) {
	ctx, cancel := context.WithTimeout(ctx, protocol.ReplyWait)
	defer cancel()
	answer, err := p.replica.ask(ctx, node, protocol.Exchange)
	if err != nil {
		return answer, err
	}
	if answer.Record == nil && answer.Fault == "" {
		if answer.Presence != volume.Unknown {
			p.replica.askEveryNode(ctx) // The standby may have been promoted, and have moved the volume on.
		}
		rec, err := p.record()
		if err != nil || rec.Deleted != 0 {
			return answer, err
		}
		if answer, err = p.replica.ask(ctx, node, protocol.Join(cmp.Or(disk, rec.Replica.Disks[node]))); err != nil {
			return answer, err
		}
	}
	if _, err := p.record(); err != nil {
		return answer, err
	}
	if answer.Fault != "" || answer.Record == nil {
		return answer, volume.ErrUnavailable.Errorf("node %q cannot keep it: %s", node, cmp.Or(answer.Fault, "it has dropped its copy"))
	}
	if answer.Record.Replica.Role != ownership.Standby {
		return answer, volume.ErrPending.Errorf("node %q has yet to keep the writes that a promotion has left behind there: stop any workload that still has it mounted there", node)
	}
	return answer, nil
}

// catchUp sends a standby what its reply shows it to lack, and returns the time up to which it then has every write.
func (p *primary) catchUp(ctx context.Context, node string, answer protocol.Reply, o syncOptions) (asOf time.Time, _ error) {
	rec, err := p.record()
	if err != nil {
		return asOf, err
	}
	var base ownership.Moment
	isTracked := p.store.Moments.IsTracked(rec)
	if isTracked {
		if base, answer, err = p.approach(ctx, rec, node, answer); err != nil {
			return asOf, err
		}
	}
	held := answer.Record.Replica.History.Last()
	taken, err := p.capture(ctx, node, answer, base, o)
	p.tracker.ifContact(node, func(c *contact) { c.link.hasCaptureFailed = err != nil })
	if err != nil {
		return asOf, err
	}
	defer taken.Close()
	isUpToDate := func() bool { return held == taken.Moment() && slices.Contains(answer.Contents.Moments, held) }
	if isUpToDate() && !o.idle {
		// No shipment will tell the standby which moments it can drop.
		bases := p.basesOfOthers(rec, node)
		if slices.ContainsFunc(answer.Contents.Moments, func(m ownership.Moment) bool { return m != held && !slices.Contains(bases, m) }) {
			_, _ = p.replica.ask(ctx, node, protocol.Prune(bases)) // The next sync tries again.
		}
	}
	for !isUpToDate() {
		d := home.Delta{Base: base, Moment: taken.Moment()}
		if !isTracked {
			d = chooseDelta(p.store.Moments.Moments(rec).Moments, answer.Contents, taken.Moment())
		}
		if answer, err = p.ship(ctx, node, taken, d, ""); err != nil {
			return asOf, err
		}
		if answer.Record == nil || !slices.Contains(answer.Contents.Moments, d.Moment) || d.Moment == taken.Moment() && answer.Record.Replica.History.Last() != d.Moment {
			return asOf, errNotKept(node, answer)
		}
		held = answer.Record.Replica.History.Last()
	}
	p.store.Moments.Hold(rec, []string{node}, []ownership.Moment{held})
	return taken.AsOf, nil
}

func errNotKept(node string, answer protocol.Reply) error {
	return volume.ErrPending.Errorf("node %q has not kept the changes: %s", node, cmp.Or(answer.Fault, "try again"))
}

// basesOfOthers returns the moments that the primary keeps for all of its standbys except one.
func (p *primary) basesOfOthers(rec *state.Volume, except string) []ownership.Moment {
	return p.store.Moments.Held(rec, slices.DeleteFunc(rec.Replica.View.Others(p.node), func(node string) bool { return node == except }))
}

// chooseDelta returns the next step towards a moment: from the latest that both nodes have, or else the rest of a first
// copy that was cut off, or else a full copy.
func chooseDelta(ours []ownership.Moment, theirs moments.Contents, to ownership.Moment) home.Delta {
	for _, m := range slices.Backward(ours) {
		if slices.Contains(theirs.Moments, m) {
			return home.Delta{Base: m, Moment: to}
		}
	}
	if theirs.Position > 0 && slices.Contains(ours, theirs.Partial) {
		return home.Delta{Moment: theirs.Partial, Position: theirs.Position}
	}
	return home.Delta{Moment: to}
}

// capture returns a moment with every write up to the time that is due. It holds that for a standby, with the moments
// that the standby's reply lists. Standbys that are synced together get the same clone.
func (p *primary) capture(ctx context.Context, node string, answer protocol.Reply, base ownership.Moment, o syncOptions) (home.Captured, error) {
	unlock, err := p.locks.Lock(ctx, captureLock)
	if err != nil {
		return home.Captured{}, err
	}
	defer unlock()
	rec, err := p.record()
	if err != nil {
		return home.Captured{}, err
	}
	// A standby needs a new moment, even if nothing has been written, if its copy is not in this history or is in doubt.
	held, theirs := answer.Record.Replica.History.Last(), answer.Contents.Moments
	anew := !answer.Record.Replica.Kept && !rec.Replica.History.Includes(held) || held == rec.Replica.History.Last() && len(theirs) > 0 && !slices.Contains(theirs, held)
	taken := p.tracker.lastCapture(rec)
	if taken.Record == nil || base != (ownership.Moment{}) || anew || o.idle || o.thorough || taken.AsOf.Before(o.due) || !slices.Contains(p.store.Moments.Moments(rec).Moments, taken.Moment()) {
		if taken, err = p.store.Sender.Capture(ctx, p.id, home.CaptureOptions{Anew: anew, Idle: o.idle, Thorough: o.thorough, Base: base, Synced: p.tracker.synced(rec)}); err != nil {
			return taken, err
		}
	}
	p.tracker.noteCapture(taken)
	p.store.Moments.Hold(rec, []string{node}, append([]ownership.Moment{taken.Moment(), answer.Contents.Partial}, answer.Contents.Moments...))
	return taken, nil
}

// ship sends one delta, or all of a volume that moves as one stream.
func (p *primary) ship(ctx context.Context, node string, taken home.Captured, d home.Delta, disk string) (protocol.Reply, error) {
	if !p.store.Records.IsDurable(taken.Record) {
		if err := p.store.Health.Fault(ctx, p.id); err != nil {
			return protocol.Reply{}, err
		}
		return protocol.Reply{}, volume.ErrPending.Errorf("its record is not yet on its disk: try again")
	}
	header := &homespb.Shipment{
		Base: protocol.EncodeMoment(d.Base), Moment: protocol.EncodeMoment(d.Moment), Position: d.Position, Content: protocol.EncodeContent(taken.Content),
		Bases: protocol.EncodeMoments(p.basesOfOthers(taken.Record, node)), Disk: disk,
	}
	var total int64
	if d.Base == (ownership.Moment{}) { // Only a full copy lasts long enough to be worth measuring for its progress.
		total = p.store.Sender.Measure(ctx, taken, d)
	}
	w := &meteredWriter{primary: p, node: node}
	var limit time.Duration
	p.tracker.withContact(taken.Record, node, func(c *contact) {
		w.contact, limit = c, stallLimit<<min(c.stalls, mostDoublings)
		c.total, c.sentBefore = total, c.sent.Load()+c.saved.Load()
	})
	var answer protocol.Reply
	began := time.Now()
	err := w.contact.stall.watch(ctx, limit, func(ctx context.Context) (err error) {
		from := protocol.Statement{ID: p.id, Record: taken.Record, AsOf: taken.AsOf}
		answer, err = p.replica.askAs(ctx, node, from, protocol.Receive(header, func(to io.Writer) error {
			defer w.contact.stall.start() // The reply comes once the standby has made the changes durable.
			w.ctx, w.to = ctx, to
			return p.store.Sender.Send(ctx, taken, d, w)
		}))
		return err
	})
	p.tracker.ifContact(node, func(c *contact) {
		if errors.Is(err, errStalled) {
			c.stalls++
		} else if err == nil {
			c.link.note(d, c.sent.Load()+c.saved.Load()-c.sentBefore, time.Since(began))
		}
	})
	return answer, err
}
