package replication

import (
	"context"
	"errors"
	"slices"

	"github.com/hostpath-csi/hostpath-csi/internal/replication/home"
	"github.com/hostpath-csi/hostpath-csi/internal/replication/ownership"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// Create runs create, which makes a volume here or finds the one of its name, and then gives it the standbys that it
// asks for. If among names several nodes, the standbys are chosen from those. If too few nodes can keep a new volume, it
// is removed again. Create reports whether it has added standbys.
func (s *Service) Create(ctx context.Context, name string, among []string, create func() (id string, _ error)) (added bool, _ error) {
	unlock, err := s.creating.Lock(ctx, name)
	if err != nil {
		return false, volume.ErrPending.Errorf("an earlier call is still creating %q: try again", name)
	}
	defer unlock()
	if r := s.replicas.homeOf(s.store.Records.Named(name)); r != nil {
		// The name may be held by a copy of a volume that was deleted while this node was down.
		r.primary.confirm(ctx)
		if rec, err := r.record(); err == nil && rec.IsStandby() {
			if rec.Replica.Role != ownership.Standby {
				r.failures.note(demoting, s.store.Receiver.Demote(ctx, r.id))
			}
			if _, err := r.standby.askPrimary(ctx); err != nil && !errors.Is(err, volume.ErrNotFound) {
				return false, volume.ErrUnavailable.Errorf("node %q has a standby of a volume named %q, and cannot tell whether that still exists: %s", s.node, name, err.Error())
			}
		}
	}
	isNew := s.store.Records.Named(name) == ""
	id, err := create()
	if err != nil {
		return false, err
	}
	rec := s.store.Records.Record(id)
	if rec == nil || !lacksStandbys(rec) {
		return false, nil
	}

	ctx = context.WithoutCancel(ctx)
	if err := s.asPrimary(ctx, id, func(p *primary, rec *state.Volume) error { return p.findStandbys(ctx, rec, among) }); err != nil {
		if isNew {
			err = errors.Join(err, s.store.Placement.Discard(ctx, id))
		}
		return false, volume.About("volume", name, err)
	}
	return true, nil
}

// lacksStandbys reports whether a volume asks for standbys, and its homes have never been changed.
func lacksStandbys(rec *state.Volume) bool {
	if rec.Replica != nil && (rec.Replica.Role != ownership.Primary || len(rec.Replica.View.Homes) > 1 || rec.Replica.View.Version > 0 || rec.Replica.View.Term.Epoch > 0) {
		return false
	}
	return volume.ReplicationOf(rec).Standbys > 0
}

// findStandbys adds all of a new volume's standbys in one commit, so that a repeated create finds all or none.
func (p *primary) findStandbys(ctx context.Context, rec *state.Volume, among []string) error {
	settings := volume.ReplicationOf(rec)
	var nodes []string
	if len(among) > 1 {
		nodes = slices.DeleteFunc(slices.Clone(among), func(node string) bool {
			return node == p.node || len(settings.Nodes) > 0 && !slices.Contains(settings.Nodes, node)
		})
	} else {
		nodes = p.candidates(ctx, rec, "", settings.Standbys)
	}
	if len(nodes) < settings.Standbys {
		return volume.ErrNoRoom.Errorf("it asks for %d standbys, and there are %d other nodes to choose from: ask for fewer, or add nodes to the node pool, the required topology or the parameter %s, and see that \"hostpath-csi node list\" shows them",
			settings.Standbys, len(nodes), volume.StandbyNodesKey)
	}
	if err := p.store.Health.CheckRoomToShare(ctx, p.id); err != nil {
		return err
	}
	var chosen []string
	for range settings.Standbys {
		node, _, err := p.choose(ctx, rec, nodes, "", false)
		if err != nil {
			return err
		}
		chosen, nodes = append(chosen, node), slices.DeleteFunc(nodes, func(other string) bool { return other == node })
	}
	err := p.store.Records.ChangeHomes(ctx, p.id, home.Addition{}, func(h ownership.Home) (_ ownership.Home, err error) {
		for _, node := range chosen {
			if h, err = h.Add(node, false); err != nil {
				break
			}
		}
		return h, err
	})
	for _, node := range chosen {
		if err == nil {
			_, err = p.ensureJoined(ctx, node, "")
		}
	}
	return err
}
