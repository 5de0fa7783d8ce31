package replication

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/replication/home"
	"github.com/hostpath-csi/hostpath-csi/internal/replication/ownership"
	"github.com/hostpath-csi/hostpath-csi/internal/replication/protocol"
	"github.com/hostpath-csi/hostpath-csi/internal/support/pause"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// Progress tells how a change of homes is going.
type Progress struct {
	Node string // that the copy goes to
	// InUse is set while it waits for the volume to be idle, and says why.
	InUse             error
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
func (s *Service) asPrimary(ctx context.Context, id string, fn func(*primary, *state.Volume) error) error {
	if r := s.replicas.homeOf(id); r != nil {
		if err := r.standby.takeOverIfGranted(ctx); err != nil {
			return err
		}
		r.primary.confirm(ctx)
	}
	if err := s.store.Records.Prepare(ctx, id); err != nil {
		return err
	}
	p := s.replicas.of(id).primary
	unlock, err := p.locks.Lock(ctx, homesLock)
	if err != nil {
		return volume.ErrPending.Errorf("another change to its homes is under way: try again when that has ended")
	}
	defer unlock()
	rec, err := p.record()
	if err != nil {
		return err
	}
	return fn(p, rec)
}

// withProgress runs fn, and meanwhile tells how far the copy to a node has got.
func (p *primary) withProgress(c Change, node string, fn func() error) error {
	ended := make(chan error, 1)
	go func() { ended <- fn() }()
	for {
		select {
		case err := <-ended:
			return err
		case <-time.After(progressInterval):
			progress := Progress{Node: node}
			p.tracker.ifContact(node, func(known *contact) {
				progress.Bytes, progress.TotalBytes = known.sent.Load()+known.saved.Load()-known.sentBefore, known.total
			})
			c.Tell(progress)
		}
	}
}

// syncFor is a sync for a user who waits. It reports its progress, and retries for a while when it gives way to other work.
func (p *primary) syncFor(ctx context.Context, c Change, node string, due time.Time) error {
	return p.withProgress(c, node, func() error {
		for began := time.Now(); ; {
			err := p.sync(ctx, node, syncOptions{due: due, thorough: true, disk: c.Disk})
			if !errors.Is(err, volume.ErrPending) || time.Since(began) > silenceWait || !pause.For(ctx, pollInterval) {
				return err
			}
		}
	})
}

// Sync returns once every standby has all that was written before the call, and the volume's snapshots.
func (s *Service) Sync(ctx context.Context, c Change) error {
	due, r := time.Now(), s.replicas.homeOf(c.ID)
	noStandby := volume.ErrPrecondition.Errorf("it has no standby: add one with \"hostpath-csi volume standby add\"")
	if r == nil {
		if _, err := s.store.Volumes.Get(c.ID); err != nil {
			return err
		}
		return noStandby
	}
	rec, err := r.primary.record()
	if err != nil {
		return err
	}
	others := rec.Replica.View.Others(s.node)
	if len(others) == 0 || rec.Replica.OneStream {
		return noStandby
	}
	var errs []error
	for _, node := range others {
		if err := r.primary.syncFor(ctx, c, node, due); err != nil {
			errs = append(errs, fmt.Errorf("its standby on node %q was not synced: %w", node, err))
		} else if err := r.primary.awaitHistory(ctx, node); err != nil {
			errs = append(errs, fmt.Errorf("its standby on node %q has been synced, but lacks a snapshot: %w", node, err))
		}
	}
	return errors.Join(errs...)
}

// AddStandby makes a node a standby, and returns it once it has its first copy.
func (s *Service) AddStandby(ctx context.Context, c Change) (node string, err error) {
	err = s.asPrimary(ctx, c.ID, func(p *primary, rec *state.Volume) (err error) {
		node, err = p.addStandby(ctx, rec, c)
		return err
	})
	if err != nil || node == s.node {
		return node, err
	}
	return node, s.replicas.of(c.ID).primary.syncFor(ctx, c, node, time.Now())
}

// addStandby makes a node a standby that has no copy yet, unless it is one. The caller holds homesLock.
func (p *primary) addStandby(ctx context.Context, rec *state.Volume, c Change) (node string, err error) {
	node, view := c.Node, rec.Replica.View
	switch {
	case rec.Replica.OneStream && len(view.Homes) > 1:
		return node, errStillMoving(view, p.node)
	case node == p.node:
		return node, nil
	case view.HasHome(node) && node != view.Arriving:
		return node, p.checkDisk(ctx, node, c.Disk)
	case view.Leaving != "" && c.Replaces != "" && c.Replaces != view.Leaving:
		return node, volume.ErrPending.Errorf("its standby on node %q is being replaced: try again when that has ended", view.Leaving)
	}
	staying := view
	if c.Replaces != p.node && c.Replaces != view.Arriving {
		staying.Homes = view.Others(c.Replaces)
	}
	if staying.Standbys() >= volume.MostStandbys {
		return node, volume.ErrPrecondition.Errorf("it has %d standbys, which is the most: remove one first", volume.MostStandbys)
	}
	if err := p.store.Health.CheckInstant(rec); err != nil {
		return node, err
	}
	if err := p.store.Health.CheckRoomToShare(ctx, p.id); err != nil {
		return node, err
	}
	if !view.HasHome(node) {
		if node, _, err = p.choose(ctx, rec, p.candidates(ctx, rec, node, 1), c.Disk, false); err != nil {
			return node, err
		}
	}
	return node, p.addHome(ctx, node, c.Disk, func(h ownership.Home) (ownership.Home, error) {
		if len(staying.Homes) < len(view.Homes) && h.View.HasHome(c.Replaces) {
			h.View.Leaving = c.Replaces
		}
		return h.Add(node, false)
	})
}

// checkDisk refuses a disk for a standby that is known to have its copy on another.
func (p *primary) checkDisk(ctx context.Context, node, disk string) error {
	if disk == "" {
		return nil
	}
	if answer, err := p.replica.askBriefly(ctx, node, protocol.Exchange); err == nil && answer.Record != nil && answer.Record.Disk != disk {
		return volume.ErrPrecondition.Errorf("node %q has its copy on disk %q already: remove that standby first, or leave out --disk", node, answer.Record.Disk)
	}
	return nil
}

func errStillMoving(view ownership.View, self string) error {
	return volume.ErrPrecondition.Errorf("node %q has yet to hear how its last move has ended: try again when that answers, or run \"hostpath-csi volume standby remove\" for it", view.Others(self)[0])
}

// addHome commits a step that adds a node to the homes, and has it join. If it refuses, it is removed again.
func (p *primary) addHome(ctx context.Context, node, disk string, add func(ownership.Home) (ownership.Home, error)) error {
	unlock, err := p.locks.Lock(ctx, node) // Otherwise a background sync could have it join just as it is removed again.
	if err != nil {
		return err
	}
	defer unlock()
	if err := p.store.Records.ChangeHomes(ctx, p.id, home.Addition{Node: node, Disk: disk}, add); err != nil {
		return err
	}
	answer, err := p.ensureJoined(ctx, node, disk)
	if err == nil || answer.Record != nil {
		return nil
	}
	return errors.Join(err, p.removeHome(context.WithoutCancel(ctx), node))
}

func (p *primary) removeHome(ctx context.Context, node string) error {
	err := p.store.Records.ChangeHomes(ctx, p.id, home.Addition{}, func(h ownership.Home) (ownership.Home, error) {
		if !h.View.HasHome(node) {
			return h, nil
		}
		return h.Remove(node)
	})
	if err != nil {
		return err
	}
	// The remaining standbys are told too: one that is promoted without knowing would keep the node as a home. A node
	// that is down checks by itself when it is back.
	told := []string{node}
	if rec, gone := p.record(); gone == nil {
		told = append(told, rec.Replica.View.Others(p.node)...)
	}
	p.replica.askEach(ctx, told...)
	return nil
}

// RemoveStandby takes a node from a volume's homes, whether or not it answers. That also calls off a move to it.
func (s *Service) RemoveStandby(ctx context.Context, c Change) error {
	if c.Node == s.node {
		if rec := s.store.Records.Record(c.ID); rec != nil && !rec.IsStandby() {
			return volume.ErrPrecondition.Errorf("node %q is its primary: use \"hostpath-csi volume move\", or first start its workload on a standby", s.node)
		}
	}
	r := s.replicas.homeOf(c.ID)
	if r == nil {
		_, err := s.store.Volumes.Get(c.ID)
		return err
	}
	if rec, err := r.primary.record(); err == nil && rec.Replica.View.HasHome(c.Node) {
		if err := r.primary.checkNotLastCopy(ctx, c.Node, false); err != nil {
			return err
		}
	}
	return r.primary.removeHome(ctx, c.Node)
}
