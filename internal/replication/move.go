package replication

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/replication/home"
	"github.com/hostpath-csi/hostpath-csi/internal/replication/ownership"
	"github.com/hostpath-csi/hostpath-csi/internal/replication/protocol"
	"github.com/hostpath-csi/hostpath-csi/internal/support/pause"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// Move makes another node the primary in place of this one, or with this node's own key moves a volume to another of
// its disks. It waits for the volume to be idle until ctx ends, and returns the node.
func (s *Service) Move(ctx context.Context, c Change) (node string, err error) {
	node = c.Node
	if node == s.node {
		return node, s.rehouse(ctx, c)
	}
	err = s.asPrimary(ctx, c.ID, func(p *primary, rec *state.Volume) (err error) {
		p.moving.Add(1)
		defer p.replica.wake()
		defer p.moving.Add(-1)
		var whole bool
		if node, whole, err = p.prepareMove(ctx, rec, c); err != nil {
			return err
		}
		if whole {
			err = p.moveWhole(ctx, c, node)
		} else {
			err = p.moveByChanges(ctx, c, node)
		}
		if err != nil {
			return err
		}
		return p.awaitTakeOver(ctx, node)
	})
	return node, err
}

func (s *Service) rehouse(ctx context.Context, c Change) error {
	if rec := s.store.Records.Record(c.ID); rec != nil && rec.Deleted == 0 && !rec.IsStandby() && (c.Disk == "" || c.Disk == rec.Disk && rec.Intent.Kind == "") {
		return s.store.History.Gather(ctx, c.ID)
	}
	err := s.asPrimary(ctx, c.ID, func(p *primary, rec *state.Volume) error {
		return p.whenIdle(ctx, c, s.node, func() error { return s.store.Placement.MoveToDisk(ctx, c.ID, cmp.Or(c.Disk, rec.Disk)) })
	})
	if err != nil {
		return err
	}
	return s.store.History.Gather(ctx, c.ID)
}

// prepareMove calls off any move to another node, and returns the target and how the volume gets there.
func (p *primary) prepareMove(ctx context.Context, rec *state.Volume, c Change) (node string, whole bool, err error) {
	view := rec.Replica.View
	if node = c.Node; node == "" && !rec.Replica.OneStream {
		node = view.Arriving
	}
	for _, other := range view.Others(p.node) {
		if rec.Replica.OneStream || other == view.Arriving && other != node {
			if err := p.removeHome(ctx, other); err != nil {
				return "", false, err
			}
		}
	}
	if rec, err = p.record(); err != nil {
		return "", false, err
	}
	if rec.Replica.View.HasHome(node) {
		answer, err := p.ensureJoined(ctx, node, c.Disk)
		if err == nil && answer.Record != nil && c.Disk != "" && answer.Record.Disk != c.Disk {
			err = volume.ErrPrecondition.Errorf("node %q has its copy on disk %q: move it there first, and then to disk %q", node, answer.Record.Disk, c.Disk)
		}
		return node, false, err
	}
	node, whole, err = p.choose(ctx, rec, p.candidates(ctx, rec, node, 1), c.Disk, len(rec.Replica.View.Homes) == 1)
	if err != nil || whole {
		return node, whole, err
	}
	return node, false, p.addHome(ctx, node, c.Disk, func(h ownership.Home) (ownership.Home, error) { return h.Add(node, true) })
}

// whenIdle waits until the volume is unmounted and runs try. It begins again if try fails with volume.ErrInUse.
func (p *primary) whenIdle(ctx context.Context, c Change, node string, try func() error) error {
	const mostRetries = 20 // after volume.ErrPending, as for a change to the volume just before its handover
	var retries int
	for told := (time.Time{}); ; {
		err := p.store.Mounts.CheckUnmounted(p.id)
		if err == nil {
			err = p.withProgress(c, node, try)
		}
		if errors.Is(err, volume.ErrPending) && retries < mostRetries && pause.For(ctx, pollInterval) {
			retries++
			continue
		}
		if !errors.Is(err, volume.ErrInUse) {
			return err
		}
		if time.Since(told) > progressInterval {
			told = time.Now()
			c.Tell(Progress{Node: node, InUse: err})
		}
		if !pause.For(ctx, pollInterval) {
			return volume.ErrPrecondition.Errorf("it has not been moved, since %s: stop its workload, then move it again", err.Error())
		}
	}
}

// moveByChanges copies while the volume is in use, and hands it over once it is idle.
func (p *primary) moveByChanges(ctx context.Context, c Change, node string) error {
	// A volume in use may lack the room for a moment, which an idle one does not need.
	if err := p.syncFor(ctx, c, node, time.Now()); err != nil && (!errors.Is(err, volume.ErrNoRoom) || !p.store.Mounts.IsMounted(p.id)) {
		return p.unlessHandedTo(node, err)
	}
	// The snapshots go along. This node keeps any that the target cannot take, which then reports that.
	_ = p.withProgress(c, node, func() error { return p.awaitHistory(ctx, node) })
	mark := func(arriving bool) error {
		return p.store.Records.ChangeHomes(context.WithoutCancel(ctx), p.id, home.Addition{}, func(h ownership.Home) (ownership.Home, error) {
			if !h.View.HasHome(node) {
				return h, errNoHome(node)
			}
			return h.Add(node, arriving)
		})
	}
	return p.whenIdle(ctx, c, node, func() error {
		rec, err := p.record()
		if err != nil {
			return p.unlessHandedTo(node, err)
		}
		if rec.Replica.View.Arriving == node {
			return p.unlessHandedTo(node, p.handOver(ctx, node, nil))
		}
		// The target is marked as arriving only just before the grant. Until then it stays an ordinary standby, and in the topology.
		isMarked := false
		err = p.handOver(ctx, node, func() error {
			isMarked = true
			return mark(true)
		})
		if err != nil && isMarked {
			_ = mark(false) // If this fails, it stays the target of a move, which the user is about to repeat.
		}
		return p.unlessHandedTo(node, err)
	})
}

// unlessHandedTo drops the error of a move that a mount on its target has finished meanwhile.
func (p *primary) unlessHandedTo(node string, err error) error {
	rec := p.store.Records.Record(p.id)
	if rec == nil && p.store.Records.Locate(p.id, true).Presence == volume.MovedAway || rec != nil && rec.Replica.View.Term.Primary == node && !rec.Replica.View.HasHome(p.node) {
		return nil
	}
	if err == nil {
		err = volume.ErrUnavailable.Errorf("another of its homes has taken it over meanwhile: move it again")
	}
	return err
}

// moveWhole copies an idle volume, and hands it over if it has stayed idle. Otherwise the target drops its copy.
func (p *primary) moveWhole(ctx context.Context, c Change, node string) error {
	return p.whenIdle(ctx, c, node, func() error {
		began := time.Now()
		err := p.store.Records.ChangeHomes(ctx, p.id, home.Addition{OneStream: true}, func(h ownership.Home) (ownership.Home, error) { return h.Add(node, true) })
		if err != nil {
			return err
		}
		var answer protocol.Reply
		taken, err := p.store.Sender.Capture(ctx, p.id, home.CaptureOptions{Idle: true})
		if err == nil {
			answer, err = p.ship(ctx, node, taken, home.Delta{Moment: taken.Moment()}, c.Disk)
		}
		if err == nil {
			err = p.grant(ctx, node, answer, began)
		}
		if _, notPrimary := p.record(); err != nil && notPrimary == nil {
			return errors.Join(err, p.removeHome(context.WithoutCancel(ctx), node))
		}
		return err
	})
}

// awaitTakeOver tells the target of a move that it is the primary. Only its answer lets this node drop its copy.
func (p *primary) awaitTakeOver(ctx context.Context, node string) error {
	for began := time.Now(); ; {
		if _, gone := p.replica.record(); gone != nil {
			return nil //nolint:nilerr // That is the end of a move.
		}
		_, err := p.replica.standby.askPrimary(ctx)
		if _, gone := p.replica.record(); gone != nil {
			return nil //nolint:nilerr // As above.
		}
		if time.Since(began) > silenceWait || !pause.For(ctx, pollInterval) {
			return volume.ErrUnavailable.Errorf("it has been handed to node %q, which has not confirmed that (%v): both nodes keep it until then, so move it again when that answers; if that is lost, run \"hostpath-csi volume promote %s %s\"",
				node, cmp.Or(err, errors.New("see its log")), p.id, p.node)
		}
	}
}

// cleanUpMove removes the home that an interrupted move as one stream has left behind. The move's target is removed at
// once. After a promotion, the other node is removed only once it has heard of the promotion.
func (p *primary) cleanUpMove(ctx context.Context, node string) error {
	ctx, cancel := context.WithTimeout(ctx, protocol.ReplyWait)
	defer cancel()
	if p.moving.Load() > 0 {
		return nil // The end of the move wakes reconcile.
	}
	unlock, err := p.locks.Lock(ctx, homesLock)
	if err != nil {
		return err
	}
	defer unlock()
	rec, err := p.record()
	if err != nil || !rec.Replica.OneStream {
		return err
	}
	if _, err := p.replica.ask(ctx, node, protocol.Exchange); err != nil && node != rec.Replica.View.Arriving {
		return err
	}
	return p.removeHome(ctx, node)
}
