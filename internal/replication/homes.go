package replication

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/replication/ownership"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// Progress tells how a change of homes is going.
type Progress struct {
	Node string // that the copy goes to
	// Waiting says that it waits for the volume to be idle.
	Waiting           bool
	Bytes, TotalBytes int64
}

// progressInterval is how often a caller is told of the progress.
const progressInterval = 500 * time.Millisecond

// Change is a user's request about one volume's homes.
type Change struct {
	ID   string
	Node string // empty to have one chosen
	Disk string // of that node; empty for any
	// Replaces is a standby that is to be removed once the new one has its copy, and so does not count.
	Replaces string
	// Tell is called with the progress, never concurrently.
	Tell func(Progress)
}

// asPrimary runs fn on the primary of a volume, as the only change to its homes.
func (s *Service) asPrimary(ctx context.Context, id string, fn func(*follower, *state.Volume) error) error {
	if f := s.homeOf(id); f != nil {
		if err := f.takeOverIfGranted(ctx); err != nil {
			return err
		}
		f.confirm(ctx)
	}
	if err := s.store.Records.Prepare(ctx, id); err != nil {
		return err
	}
	f := s.follower(id)
	unlock, err := f.locks.Lock(ctx, homesLock)
	if err != nil {
		return volume.ErrPending.Errorf("another change to its homes is under way: try again when that has ended")
	}
	defer unlock()
	rec, err := f.primaryRecord()
	if err != nil {
		return err
	}
	return fn(f, rec)
}

// telling runs fn, and meanwhile tells how far the copy to a node has got.
func (f *follower) telling(c Change, node string, fn func() error) error {
	ended := make(chan error, 1)
	go func() { ended <- fn() }()
	for {
		select {
		case err := <-ended:
			return err
		case <-time.After(progressInterval):
			progress := Progress{Node: node}
			f.state.Lock()
			if known := f.contacts[node]; known != nil {
				progress.Bytes, progress.TotalBytes = known.sent.Load()-known.sentBefore, known.total
			}
			f.state.Unlock()
			c.Tell(progress)
		}
	}
}

// syncFor is a sync for a user, who is not told of the short hitches that another try gets past.
func (f *follower) syncFor(ctx context.Context, c Change, node string, due time.Time) error {
	return f.telling(c, node, func() error {
		for began := time.Now(); ; {
			_, err := f.sync(ctx, node, syncOptions{due: due, thorough: true, disk: c.Disk})
			if !errors.Is(err, volume.ErrPending) || time.Since(began) > silenceWait || !pause(ctx, handoverPoll) {
				return err
			}
		}
	})
}

// Sync returns once every standby has all that was written before the call.
func (s *Service) Sync(ctx context.Context, c Change) error {
	due, f := time.Now(), s.homeOf(c.ID)
	noStandby := volume.ErrPrecondition.Errorf("it has no standby: add one with \"hostpath-csi volume standby add\"")
	if f == nil {
		_, err := s.store.Volumes.Get(c.ID)
		return cmp.Or(err, noStandby)
	}
	rec, err := f.primaryRecord()
	if err != nil {
		return err
	}
	others := rec.Replica.View.Others(s.node)
	if len(others) == 0 || rec.Replica.Whole {
		return noStandby
	}
	var errs []error
	for _, node := range others {
		if err := f.syncFor(ctx, c, node, due); err != nil {
			errs = append(errs, fmt.Errorf("its standby on node %q was not synced: %w", node, err))
		}
	}
	return errors.Join(errs...)
}

// AddStandby makes a node a standby, and returns it once it has its first copy.
func (s *Service) AddStandby(ctx context.Context, c Change) (node string, err error) {
	node = c.Node
	err = s.asPrimary(ctx, c.ID, func(f *follower, rec *state.Volume) (err error) {
		view := rec.Replica.View
		if rec.Replica.Whole && len(view.Homes) > 1 {
			return errStillMoving(view, s.node)
		}
		if node == s.node || view.HasHome(node) && node != view.Arriving {
			return nil
		}
		staying := view
		if c.Replaces != s.node && c.Replaces != view.Arriving {
			staying.Homes = view.Others(c.Replaces)
		}
		if standbysOf(staying) >= volume.MostStandbys {
			return volume.ErrPrecondition.Errorf("it has %d standbys, which is the most: remove one first", volume.MostStandbys)
		}
		if err := s.store.Health.CheckInstant(rec); err != nil {
			return err
		}
		if err := s.store.Health.CheckRoomToShare(ctx, c.ID); err != nil {
			return err
		}
		if !view.HasHome(node) {
			if node, _, err = f.choose(ctx, rec, f.candidates(ctx, rec, node, 1), c.Disk, false); err != nil {
				return err
			}
		}
		return f.enlist(ctx, node, c.Disk, false)
	})
	if err != nil || node == s.node {
		return node, err
	}
	return node, s.follower(c.ID).syncFor(ctx, c, node, time.Now())
}

func standbysOf(view ownership.View) int {
	if view.Arriving != "" {
		return len(view.Homes) - 2
	}
	return len(view.Homes) - 1
}

func errStillMoving(view ownership.View, self string) error {
	return volume.ErrPrecondition.Errorf("node %q has yet to hear how its last move has ended: try again when that answers, or run \"hostpath-csi volume standby remove\" for it", view.Others(self)[0])
}

// enlist adds a node to the homes, and has it join. If it refuses, it is removed again.
func (f *follower) enlist(ctx context.Context, node, disk string, arriving bool) error {
	unlock, err := f.locks.Lock(ctx, node) // The background would have it join on any disk.
	if err != nil {
		return err
	}
	defer unlock()
	if err := f.store.Records.ChangeHomes(ctx, f.id, false, func(h ownership.Home) (ownership.Home, error) { return h.Add(node, arriving) }); err != nil {
		return err
	}
	answer, err := f.greet(ctx, node, disk)
	if err == nil || answer.Record != nil {
		return nil
	}
	return errors.Join(err, f.remove(context.WithoutCancel(ctx), node))
}

func (f *follower) remove(ctx context.Context, node string) error {
	err := f.store.Records.ChangeHomes(ctx, f.id, false, func(h ownership.Home) (ownership.Home, error) {
		if !h.View.HasHome(node) {
			return h, nil
		}
		return h.Remove(node)
	})
	if err == nil {
		f.askEach(ctx, []string{node}) // One that is down asks by itself later.
	}
	return err
}

// RemoveStandby takes a node from a volume's homes, whether or not it answers. That also calls off a move to it.
func (s *Service) RemoveStandby(ctx context.Context, c Change) error {
	if c.Node == s.node {
		if rec := s.store.Records.Record(c.ID); rec != nil && !rec.IsStandby() {
			return volume.ErrPrecondition.Errorf("node %q is its primary: use \"hostpath-csi volume move\", or first start its workload on a standby", s.node)
		}
	}
	f := s.homeOf(c.ID)
	if f == nil {
		_, err := s.store.Volumes.Get(c.ID)
		return err
	}
	if rec, err := f.primaryRecord(); err == nil && rec.Replica.View.HasHome(c.Node) {
		if err := f.checkNotLastCopy(ctx, c.Node, false); err != nil {
			return err
		}
	}
	return f.remove(ctx, c.Node)
}
