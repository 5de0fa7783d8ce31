package replication

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/engine"
	"github.com/hostpath-csi/hostpath-csi/internal/replication/ownership"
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
	err = s.asPrimary(ctx, c.ID, func(f *follower, rec *state.Volume) (err error) {
		f.moving.Add(1)
		defer f.wake()
		defer f.moving.Add(-1)
		var whole bool
		if node, whole, err = f.prepareMove(ctx, rec, c); err != nil {
			return err
		}
		if whole {
			err = f.moveWhole(ctx, c, node)
		} else {
			err = f.moveByChanges(ctx, c, node)
		}
		if err != nil {
			return err
		}
		return f.awaitTakeOver(ctx, node)
	})
	return node, err
}

func (s *Service) rehouse(ctx context.Context, c Change) error {
	if rec := s.store.Records.Record(c.ID); rec != nil && rec.Deleted == 0 && !rec.IsStandby() && (c.Disk == "" || c.Disk == rec.Disk && rec.Intent.Kind == "") {
		return nil
	}
	return s.asPrimary(ctx, c.ID, func(f *follower, rec *state.Volume) error {
		return f.whenIdle(ctx, c, s.node, func() error { return s.store.Placement.Rehouse(ctx, c.ID, cmp.Or(c.Disk, rec.Disk)) })
	})
}

// prepareMove calls off any move to another node, and returns the target and how the volume gets there.
func (f *follower) prepareMove(ctx context.Context, rec *state.Volume, c Change) (node string, whole bool, err error) {
	view := rec.Replica.View
	if node = c.Node; node == "" && !rec.Replica.Whole {
		node = view.Arriving
	}
	for _, other := range view.Others(f.node) {
		if rec.Replica.Whole || other == view.Arriving && other != node {
			if err := f.remove(ctx, other); err != nil {
				return "", false, err
			}
		}
	}
	if rec, err = f.primaryRecord(); err != nil {
		return "", false, err
	}
	if rec.Replica.View.HasHome(node) {
		answer, err := f.greet(ctx, node, c.Disk)
		if err == nil && answer.Record != nil && c.Disk != "" && answer.Record.Disk != c.Disk {
			err = volume.ErrPrecondition.Errorf("node %q has its copy on disk %q: move it there first, and then to disk %q", node, answer.Record.Disk, c.Disk)
		}
		return node, false, err
	}
	node, whole, err = f.choose(ctx, rec, f.candidates(ctx, rec, node, 1), c.Disk, len(rec.Replica.View.Homes) == 1)
	if err != nil || whole {
		return node, whole, err
	}
	return node, false, f.enlist(ctx, node, c.Disk, true)
}

// whenIdle runs try whenever the volume is not mounted, until that does not fail with engine.ErrInUse.
func (f *follower) whenIdle(ctx context.Context, c Change, node string, try func() error) error {
	const mostHitches = 20 // such as a change to the volume just before its handover
	var hitches int
	for told := (time.Time{}); ; {
		err := f.store.Mounts.CheckUnmounted(f.id)
		if err == nil {
			err = f.telling(c, node, try)
		}
		if errors.Is(err, volume.ErrPending) && hitches < mostHitches && pause(ctx, handoverPoll) {
			hitches++
			continue
		}
		if !errors.Is(err, engine.ErrInUse) {
			return err
		}
		if time.Since(told) > progressInterval {
			told = time.Now()
			c.Tell(Progress{Node: node, Waiting: true})
		}
		if !pause(ctx, handoverPoll) {
			return volume.ErrPrecondition.Errorf("it has not been moved, since %s: stop its workload, then move it again", err.Error())
		}
	}
}

// moveByChanges copies while the volume is in use, and hands it over once it is idle.
func (f *follower) moveByChanges(ctx context.Context, c Change, node string) error {
	// A volume in use may lack the room for a moment, which an idle one does not need.
	if err := f.syncFor(ctx, c, node, time.Now()); err != nil && (!errors.Is(err, volume.ErrNoRoom) || !f.store.Mounts.IsMounted(f.id)) {
		return f.unlessHandedTo(node, err)
	}
	mark := func(arriving bool) error {
		return f.store.Records.ChangeHomes(context.WithoutCancel(ctx), f.id, false, func(h ownership.Home) (ownership.Home, error) {
			if !h.View.HasHome(node) {
				return h, errNoHome(node)
			}
			return h.Add(node, arriving)
		})
	}
	return f.whenIdle(ctx, c, node, func() error {
		rec, err := f.primaryRecord()
		if err != nil {
			return f.unlessHandedTo(node, err)
		}
		if rec.Replica.View.Arriving == node {
			return f.unlessHandedTo(node, f.handOver(ctx, node, nil))
		}
		// A standby stays one, and stays in the topology, until the last instant.
		isMarked := false
		err = f.handOver(ctx, node, func() error {
			isMarked = true
			return mark(true)
		})
		if err != nil && isMarked {
			_ = mark(false) // If this fails, it stays the target of a move, which the user is about to repeat.
		}
		return f.unlessHandedTo(node, err)
	})
}

// unlessHandedTo drops the error of a move that a mount on its target has finished meanwhile.
func (f *follower) unlessHandedTo(node string, err error) error {
	rec := f.store.Records.Record(f.id)
	if rec == nil && f.store.Records.Locate(f.id, true).Presence == volume.MovedAway || rec != nil && rec.Replica.View.Term.Primary == node && !rec.Replica.View.HasHome(f.node) {
		return nil
	}
	if err == nil {
		err = volume.ErrUnavailable.Errorf("another of its homes has taken it over meanwhile: move it again")
	}
	return err
}

// moveWhole copies an idle volume, and hands it over if it has stayed idle. Otherwise the target drops its copy.
func (f *follower) moveWhole(ctx context.Context, c Change, node string) error {
	return f.whenIdle(ctx, c, node, func() error {
		began := time.Now()
		err := f.store.Records.ChangeHomes(ctx, f.id, true, func(h ownership.Home) (ownership.Home, error) { return h.Add(node, true) })
		if err != nil {
			return err
		}
		var answer Answer
		taken, err := f.store.Sender.Capture(ctx, f.id, engine.CaptureOptions{Idle: true})
		if err == nil {
			answer, err = f.ship(ctx, node, taken, engine.Delta{Moment: taken.Moment()}, c.Disk)
		}
		if err == nil {
			err = f.grant(ctx, node, answer, began)
		}
		if _, notPrimary := f.primaryRecord(); err != nil && notPrimary == nil {
			return errors.Join(err, f.remove(context.WithoutCancel(ctx), node))
		}
		return err
	})
}

// awaitTakeOver tells the target of a move that it is the primary. Only its answer lets this node drop its copy.
func (f *follower) awaitTakeOver(ctx context.Context, node string) error {
	for began := time.Now(); ; {
		if _, gone := f.record(); gone != nil {
			return nil //nolint:nilerr // That is the end of a move.
		}
		_, err := f.askPrimary(ctx, askNothing)
		if _, gone := f.record(); gone != nil {
			return nil //nolint:nilerr // As above.
		}
		if time.Since(began) > silenceWait || !pause(ctx, handoverPoll) {
			return volume.ErrUnavailable.Errorf("it has been handed to node %q, which has not confirmed that (%v): both nodes keep it until then, so move it again when that answers; if that is lost, run \"hostpath-csi volume promote %s %s\"",
				node, cmp.Or(err, errors.New("see its log")), f.id, f.node)
		}
	}
}

// dismiss removes what a move of the whole has left among the homes: its target if it was cut off, or after a
// promotion its other end, once that has heard of it.
func (f *follower) dismiss(node string) error {
	ctx, cancel := context.WithTimeout(f.lifetime, answerWait)
	defer cancel()
	if f.moving.Load() > 0 {
		return nil // The end of the move wakes the follower.
	}
	unlock, err := f.locks.Lock(ctx, homesLock)
	if err != nil {
		return err
	}
	defer unlock()
	rec, err := f.primaryRecord()
	if err != nil || !rec.Replica.Whole {
		return err
	}
	if _, err := f.ask(ctx, node, Message{}, nil); err != nil && node != rec.Replica.View.Arriving {
		return err
	}
	return f.remove(ctx, node)
}
