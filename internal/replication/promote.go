package replication

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/cluster/transport"
	"github.com/hostpath-csi/hostpath-csi/internal/replication/fencing"
	"github.com/hostpath-csi/hostpath-csi/internal/replication/ownership"
	"github.com/hostpath-csi/hostpath-csi/internal/replication/protocol"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// longestOutage is for how long after the primary has fallen silent failover=auto still acts. It leaves an orchestrator
// the time to move the workload. A standby cannot tell whether a primary that has been silent for longer has gone on writing.
const longestOutage = 30 * time.Minute

// Promote makes this node the primary of a volume whose primary does not serve. It returns the time up to which its
// copy has every write, which is zero if that is not known, or if nothing is left behind.
func (s *Service) Promote(ctx context.Context, id string) (time.Time, error) {
	r := s.replicas.homeOf(id)
	if r == nil {
		if s.store.Records.Locate(id, false).Presence == volume.AsPrimary {
			return time.Time{}, nil
		}
		return time.Time{}, volume.ErrPrecondition.Errorf("node %q has no copy of volume %s: promote one of the standbys that \"hostpath-csi volume inspect\" shows", s.node, id)
	}
	replies, failures := r.askEveryNode(ctx)
	rec, err := r.standby.checkNoPrimary(ctx, replies, failures)
	if err != nil || !rec.IsStandby() {
		return time.Time{}, err
	}
	asOf := r.tracker.lastAsOf(rec)
	return asOf, r.standby.promote(ctx, rec, replies, fencing.Promotion{})
}

// FailOver is the operator's order to promote this standby over the primary of a term, whose token it has changed
// since the time revoked.
func (s *Service) FailOver(ctx context.Context, id string, promotions, epoch uint64, revoked fencing.Stamp) error {
	rec := s.store.Records.Record(id)
	switch {
	case !fencing.FailsOver(rec) || revoked == fencing.Stamp{}:
		return volume.ErrPrecondition.Errorf("node %q has no copy of it with failover=auto", s.node)
	case rec.Replica.View.Term.Promotions != promotions || rec.Replica.View.Term.Epoch != epoch:
		return volume.ErrPending.Errorf("node %q knows of another primary", s.node)
	}
	return s.replicas.of(id).standby.failOver(ctx, revoked)
}

// failOver is the promotion of failover=auto, for a mount, or with revoked for the operator. If another standby has a
// newer copy, that one is promoted, and a mount then gets the volume from it by a handover. A copy that lags is left for
// a person to promote.
func (s *standby) failOver(ctx context.Context, revoked fencing.Stamp) error {
	replies, failures := s.replica.askEveryNode(ctx)
	rec, err := s.checkNoPrimary(ctx, replies, failures)
	if err != nil || !rec.IsStandby() {
		return err
	}
	for node, answer := range replies {
		if answer.HearsPrimary {
			return volume.ErrPending.Errorf("node %q still hears its primary", node)
		}
	}
	silent, cause := s.tracker.silentFor(rec)
	if transport.IsOtherVersion(cause) {
		return cause
	}
	newest := s.tracker.newestCopy(rec)
	if newest.Node != s.node && (revoked != fencing.Stamp{}) {
		return volume.ErrPending.Errorf("node %q has a newer copy", newest.Node)
	} else if newest.Node != s.node {
		if _, err := s.replica.askBriefly(ctx, newest.Node, protocol.FailOver); err != nil {
			return fmt.Errorf("node %q has a newer copy, and has not taken over: %w", newest.Node, err)
		}
		return nil
	}
	if lags(time.Since(newest.asOf), silent, volume.ReplicationOf(rec).SyncInterval) || newest.asOf.IsZero() {
		return volume.ErrPrecondition.Errorf("the copy on node %q may lack more than the writes of a few sync intervals", s.node)
	}
	return s.promote(ctx, rec, replies, fencing.Promotion{IsAutomatic: true, Revoked: revoked})
}

// lags reports whether a copy of some age was already late when its primary fell silent, or has waited too long since.
func lags(age, silent, interval time.Duration) bool {
	return age-min(silent, longestOutage) > volume.LongestLag(interval)
}

// checkNoPrimary fails if a node serves the volume or has deleted it. It needs the outcome of askEveryNode, since the
// volume may have got other homes while this node was down. The record that it returns may be that of the primary.
func (s *standby) checkNoPrimary(ctx context.Context, replies map[string]protocol.Reply, failures map[string]error) (*state.Volume, error) {
	if err := s.takeOverIfGranted(ctx); err != nil {
		return nil, err
	}
	rec, gone := s.replica.record()
	if gone == nil && !rec.IsStandby() {
		return rec, nil
	}
	for node, answer := range replies {
		switch {
		case answer.Tombstone != nil && (gone != nil || answer.Tombstone.Concerns(rec.Replica.Home)):
			return nil, volume.ErrPrecondition.Errorf("it has been deleted on node %q: restore a snapshot or a backup of it", node)
		case !answer.Serves():
		case gone != nil || !answer.Record.Replica.View.HasHome(s.node) && answer.Record.Replica.View.Term == rec.Replica.View.Term:
			return nil, volume.ErrPrecondition.Errorf("its primary, node %q, answers, and node %q is no longer one of its homes: start its workload on that node", node, s.node)
		case answer.Record.Replica.View.Term == rec.Replica.View.Term:
			return nil, volume.ErrPrecondition.Errorf("its primary, node %q, answers, so nothing need be lost: stop its workload and start it on node %q, which hands it over", node, s.node)
		}
	}
	if gone != nil {
		return nil, gone
	}
	if primary := rec.Replica.View.Term.Primary; transport.IsOtherVersion(failures[primary]) {
		return nil, volume.ErrPrecondition.Errorf("its primary, node %q, is running, so nothing need be lost: %s", primary, failures[primary].Error())
	}
	for _, node := range rec.Replica.View.Others(s.node) {
		if transport.IsOtherVersion(failures[node]) {
			return nil, fmt.Errorf("its home %q is running, and may have taken it over or have a newer copy: %w", node, failures[node])
		}
	}
	return rec, nil
}

// promote makes this standby the primary, and tells the nodes that have replied.
func (s *standby) promote(ctx context.Context, rec *state.Volume, replies map[string]protocol.Reply, by fencing.Promotion) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	if err := s.store.Health.Fault(ctx, s.id); err != nil {
		return err
	}
	if s.store.Health.LacksData(rec) {
		return volume.ErrPrecondition.Errorf("%w: %s", ownership.ErrNoCopy, s.howToPromote(rec))
	}
	term, asOf := rec.Replica.View.Term, s.tracker.lastAsOf(rec)
	if err := s.replica.service.leases.DuringPromotion(s.id, by, func() error { return s.store.Receiver.Promote(ctx, s.id, term) }); err != nil {
		return err
	}
	s.replica.log.Warn("promoted a standby; what its old primary has not sent is left behind", "name", rec.Name, "id", s.id, "old_primary", term.Primary, "as_of", asOf.UTC().Format(time.RFC3339Nano))
	if err := s.takeOverIfGranted(ctx); err != nil {
		return err
	}
	s.replica.askEach(ctx, slices.Collect(maps.Keys(replies))...) // Calls are routed by what those nodes know.
	return nil
}

// howToPromote says how to go on without the primary, and what that loses.
func (s *standby) howToPromote(rec *state.Volume) string {
	newest := s.tracker.newestCopy(rec)
	command := fmt.Sprintf("run \"hostpath-csi volume promote %s %s\"", s.id, newest.Node)
	switch {
	case len(newest.History) == 0:
		return fmt.Sprintf("bring back a home that has a copy, since none that answers has one yet; without any, restore a backup with \"hostpath-csi backup restore BACKUP --same-id\", or run \"hostpath-csi volume delete %s\"", s.id)
	case newest.asOf.IsZero():
		return command + ", whose copy is of an old history that was left behind: it has nothing that was written to the volume since"
	}
	return fmt.Sprintf("%s, whose copy is %s old: what was written after %s is then left behind", command, time.Since(newest.asOf).Round(time.Second), newest.asOf.UTC().Format(time.RFC3339))
}
