package replication

import (
	"context"
	"fmt"
	"maps"
	"slices"

	"github.com/hostpath-csi/hostpath-csi/internal/replication/ownership"
	"github.com/hostpath-csi/hostpath-csi/internal/replication/protocol"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/internal/volume/ident"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// This file has the checks and the advice for a request that finds a volume's data missing on this node.

// CheckLost returns nil if no node has a copy of a volume that may be newer than a backup, and otherwise says what to do
// with that copy. backedUp is the term in which the backup was taken, or zero.
func (s *Service) CheckLost(ctx context.Context, id string, backedUp ownership.Term) error {
	_, silent := s.peers.Holders(ctx)
	if err := s.peers.OtherVersion(silent...); err != nil {
		return fmt.Errorf("a node that is running may have the volume: %w", err)
	}
	replies := s.poll(ctx, id, protocol.Exchange)
	isOlder := func(answer protocol.Reply) bool {
		return answer.Presence == volume.OldCopy && backedUp != ownership.Term{} && answer.LeftIn.Compare(backedUp) <= 0
	}
	for node, answer := range replies {
		if node != s.node && isOlder(answer) {
			replies[node] = protocol.Reply{}
		}
	}
	if node, found := bestHolder(replies); found {
		switch answer := replies[node]; {
		case isOlder(answer):
			return volume.ErrPrecondition.Errorf("node %q has a copy that a move has left, which is older than the backup: restore on another node, or first run \"hostpath-csi volume purge %s\"", node, id)
		case answer.Presence == volume.OldCopy:
			return volume.ErrPrecondition.Errorf("node %q has a copy that a move has left, which may be newer than any backup: run \"hostpath-csi volume undelete %s\", or \"hostpath-csi volume purge %[2]s\"", node, id)
		case answer.Record.IsStandby() && !answer.Serves():
			return volume.ErrPrecondition.Errorf("node %q has a copy of the volume, which may be newer than any backup: run \"hostpath-csi volume promote %s %[1]s\"", node, id)
		case node != s.node: // The engine judges its own volume.
			return volume.ErrExists.Errorf("node %q has the volume: see \"hostpath-csi volume inspect %s\"", node, id)
		}
		return nil
	}
	for _, answer := range replies {
		if answer.Record == nil {
			continue
		}
		for _, home := range answer.Record.Replica.View.Homes {
			if _, hasAnswered := replies[home]; !hasAnswered && !s.peers.IsForgotten(home) {
				return volume.ErrUnavailable.Errorf("node %q may have a copy of the volume, and does not answer: bring it back, or if it is gone for good, run \"hostpath-csi node forget %s\"", home, home)
			}
		}
	}
	return nil
}

// holding ranks what a node has of a volume. A higher one is the better copy to send a user to.
type holding int

const (
	holdsNothing holding = iota
	holdsOldCopy
	holdsUnknown // it has a record, but cannot tell of it or cannot use its disk
	holdsStandby
	holdsPrimary
)

func holdingOf(a protocol.Reply) holding {
	switch {
	case a.NoCopy || a.Presence < volume.OldCopy:
		return holdsNothing
	case a.Presence == volume.OldCopy:
		return holdsOldCopy
	case a.Record == nil || a.Fault != "":
		return holdsUnknown
	case !a.Serves():
		return holdsStandby
	}
	return holdsPrimary
}

// bestHolder returns the node that serves a volume, or else the one with the newest copy.
func bestHolder(replies map[string]protocol.Reply) (best string, found bool) {
	for _, node := range slices.Sorted(maps.Keys(replies)) {
		answer, other := replies[node], replies[best]
		areStandbys := holdingOf(answer) == holdsStandby && holdingOf(other) == holdsStandby
		if holdingOf(answer) > holdingOf(other) || areStandbys && answer.Record.Replica.IsAheadOf(other.Record.Replica.Home) {
			best = node
		}
	}
	return best, best != ""
}

// prepareDelete refuses the delete of a volume whose primary has lost its data, while a standby may have the last copy.
// If no home has a copy, and this node is only a standby, it deletes the volume here.
func (s *Service) prepareDelete(ctx context.Context, id string) (isDone bool, _ error) {
	s.Confirm(ctx, id)
	rec := s.store.Records.Record(id)
	switch {
	case !rec.IsHome() || rec.Deleted != 0:
		return false, nil
	case !rec.IsStandby():
		return false, s.CheckNoLastCopy(ctx, id)
	case !s.store.Health.LacksData(rec):
		return false, nil // The engine says how to promote it.
	}
	if err := s.CheckLost(ctx, id, ownership.Term{}); err != nil {
		return false, volume.ErrUnavailable.Errorf("volume %q: node %q is only its standby, and %s", rec.Name, s.node, err.Error())
	}
	err := s.store.Records.Leave(ctx, id, func(h ownership.Home) ownership.Home {
		if h.History.Last() != rec.Replica.History.Last() {
			return h // A copy has just arrived.
		}
		return h.Abandon()
	})
	return err == nil && !s.store.Records.Record(id).IsHome(), err
}

// CheckNoLastCopy refuses a change that the standbys would follow, while the primary has lost its data and one of them
// may have the last copy.
func (s *Service) CheckNoLastCopy(ctx context.Context, id string) error {
	rec := s.store.Records.Record(id)
	if !rec.IsHome() || rec.IsStandby() {
		return nil
	}
	for _, node := range rec.Replica.View.Others(s.node) {
		if err := s.replicas.of(id).primary.checkNotLastCopy(ctx, node, true); err != nil {
			return volume.About("volume", rec.Name, err)
		}
	}
	return nil
}

// checkNotLastCopy refuses to give up a standby that has a copy while the primary has none. With orSilent, it also
// refuses if the standby does not answer.
func (p *primary) checkNotLastCopy(ctx context.Context, node string, orSilent bool) error {
	if p.store.Health.StorageFault(p.id) == nil {
		return nil
	}
	replies, _ := p.replica.askEach(ctx, node)
	switch answer, hasAnswered := replies[node]; {
	case !hasAnswered && orSilent:
		return volume.ErrPrecondition.Errorf("its data on node %q is gone, and node %q, which does not answer, may have its last copy: bring that node back and promote it, or give that copy up with \"hostpath-csi volume standby remove %s %s\"", p.node, node, p.id, node)
	case answer.Record != nil && !answer.NoCopy:
		return volume.ErrPrecondition.Errorf("its data on node %q is gone, and node %q has a copy, which may be the last: run \"hostpath-csi volume promote %s %s\", and if you still want this, do it then", p.node, node, p.id, node)
	}
	return nil
}

// explainAbsence returns the error for a mount of a volume that this node does not have, if another node has it.
func (s *Service) explainAbsence(ctx context.Context, id string) error {
	_, absence := s.store.Volumes.Get(id)
	if local, _, _ := ident.Split(id); absence == nil || !ident.IsUUID(local) {
		return nil
	}
	replies := s.poll(ctx, id, protocol.Exchange)
	node, found := bestHolder(replies)
	if answer := replies[node]; !found || node == s.node || answer.Presence < volume.AsStandby || answer.Record != nil && answer.Record.Deleted != 0 {
		return nil
	}
	kind := volume.ErrUnavailable
	if ident.Node(id) == s.node {
		kind = volume.ErrNotFound
	}
	return kind.Errorf("volume %s is on node %q, and node %q has no copy: %s", id, node, s.node, s.howToFetch(id, node, replies[node].Record))
}

// howToFetch says how a workload gets to a volume of which another node has a copy. The record is that node's, or nil.
func (s *Service) howToFetch(id, node string, rec *state.Volume) string {
	command := "move"
	switch {
	case rec.IsStandby() && !rec.Replica.IsGranted():
		return fmt.Sprintf("that is a standby, whose primary %q does not serve it; if the primary is lost, run \"hostpath-csi volume promote %s %s\", and start the workload there", rec.Replica.View.Term.Primary, id, node)
	case rec != nil && (rec.Replica.View.HasHome(s.node) || rec.Replica.View.Standbys() < volume.ReplicationOf(rec).Standbys):
		command = "standby add"
	}
	return fmt.Sprintf("start the workload there, or run \"hostpath-csi volume %s %s %s\"", command, id, s.node)
}
