package replication

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/replication/ownership"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// longestOutage is for how long after the primary has fallen silent failover=auto still acts. It leaves an orchestrator
// the time to move the workload. A standby cannot tell whether a primary that has been silent for longer has gone on writing.
const longestOutage = 30 * time.Minute

// Promote makes this node the primary of a volume whose primary does not serve. It returns the time up to which its
// copy has every write, which is zero if that is not known, or if nothing is left behind.
func (s *Service) Promote(ctx context.Context, id string) (time.Time, error) {
	f := s.homeOf(id)
	if f == nil {
		if s.store.Records.Locate(id, false).Presence == volume.AsPrimary {
			return time.Time{}, nil
		}
		return time.Time{}, volume.ErrPrecondition.Errorf("node %q has no copy of volume %s: promote one of the standbys that \"hostpath-csi volume inspect\" shows", s.node, id)
	}
	rec, answers, err := f.checkNoPrimary(ctx)
	if err != nil || !rec.IsStandby() {
		return time.Time{}, err
	}
	return f.lastAsOf(rec), f.promote(ctx, rec, answers)
}

// failOver is the promotion of failover=auto. If another standby has a newer copy, that one is promoted, and the caller
// then gets the volume from it by a handover. A copy that lags is left for a person to promote.
func (f *follower) failOver(ctx context.Context) error {
	rec, answers, err := f.checkNoPrimary(ctx)
	if err != nil || !rec.IsStandby() {
		return err
	}
	for node, answer := range answers {
		if answer.HearsPrimary {
			return volume.ErrPending.Errorf("node %q still hears its primary", node)
		}
	}
	newest := f.newestCopy(rec)
	if newest.Node != f.node {
		if _, err := f.askWithin(ctx, newest.Node, askFailover); err != nil {
			return fmt.Errorf("node %q has a newer copy, and has not taken over: %w", newest.Node, err)
		}
		return nil
	}
	silent, _ := f.silentFor(rec)
	if lags(time.Since(newest.asOf), silent, volume.ReplicationOf(rec).SyncInterval) || newest.asOf.IsZero() {
		return volume.ErrPrecondition.Errorf("the copy on node %q may lack more than the writes of a few sync intervals", f.node)
	}
	return f.promote(ctx, rec, answers)
}

// lags reports whether a copy of some age was already late when its primary fell silent, or has waited too long since.
func lags(age, silent, interval time.Duration) bool {
	return age-min(silent, longestOutage) > volume.LongestLag(interval)
}

// checkNoPrimary asks every node, since the volume may have got other homes while this one was down. It fails if one of
// them serves the volume, or has deleted it. The record that it returns may be that of the primary.
func (f *follower) checkNoPrimary(ctx context.Context) (*state.Volume, map[string]Answer, error) {
	answers := f.askEveryNode(ctx)
	if err := f.takeOverIfGranted(ctx); err != nil {
		return nil, nil, err
	}
	rec, gone := f.record()
	if gone == nil && !rec.IsStandby() {
		return rec, answers, nil
	}
	for node, answer := range answers {
		switch {
		case answer.Tombstone != nil && (gone != nil || answer.Tombstone.Concerns(rec.Replica.Home)):
			return nil, nil, volume.ErrPrecondition.Errorf("it has been deleted on node %q: restore a snapshot or a backup of it", node)
		case !answer.serves():
		case gone != nil || !answer.Record.Replica.View.HasHome(f.node) && answer.Record.Replica.View.Term == rec.Replica.View.Term:
			return nil, nil, volume.ErrPrecondition.Errorf("its primary, node %q, answers, and node %q is no longer one of its homes: start its workload on that node", node, f.node)
		case answer.Record.Replica.View.Term == rec.Replica.View.Term:
			return nil, nil, volume.ErrPrecondition.Errorf("its primary, node %q, answers, so nothing need be lost: stop its workload and start it on node %q, which hands it over", node, f.node)
		}
	}
	return rec, answers, gone
}

// promote makes this standby the primary, and tells the nodes that have answered.
func (f *follower) promote(ctx context.Context, rec *state.Volume, answers map[string]Answer) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	if err := f.store.Health.Fault(ctx, f.id); err != nil {
		return err
	}
	if f.store.Health.LacksData(rec) {
		return volume.ErrPrecondition.Errorf("%w: %s", ownership.ErrNoCopy, f.howToPromote(rec))
	}
	term, asOf := rec.Replica.View.Term, f.lastAsOf(rec)
	if err := f.store.Receiver.Promote(ctx, f.id, term); err != nil {
		return err
	}
	f.log.Warn("promoted a standby; what its old primary has not sent is left behind", "name", rec.Name, "id", f.id, "old_primary", term.Primary, "as_of", asOf.UTC().Format(time.RFC3339Nano))
	if err := f.takeOverIfGranted(ctx); err != nil {
		return err
	}
	f.askEach(ctx, slices.Collect(maps.Keys(answers))) // Calls are routed by what they know.
	return nil
}

// heldCopy is a home with the time up to which its copy has every write. Its history is empty if it has no copy.
type heldCopy struct {
	ownership.Home
	asOf time.Time
}

// newestCopy returns the copy whose promotion would lose the least: this standby's, or that of one which has answered.
func (f *follower) newestCopy(rec *state.Volume) heldCopy {
	newest := heldCopy{rec.Replica.Home, f.lastAsOf(rec)}
	if f.store.Health.LacksData(rec) {
		newest.History = nil
	}
	f.state.Lock()
	defer f.state.Unlock()
	for _, node := range slices.Sorted(maps.Keys(f.others)) {
		switch other := f.others[node].held; {
		case other.View.Term != rec.Replica.View.Term:
		case other.IsAheadOf(newest.Home):
			newest = other
		case other.History.Last() == newest.History.Last() && other.asOf.After(newest.asOf):
			newest.asOf = other.asOf
		}
	}
	return newest
}

// howToPromote says how to go on without the primary, and what that loses.
func (f *follower) howToPromote(rec *state.Volume) string {
	newest := f.newestCopy(rec)
	command := fmt.Sprintf("run \"hostpath-csi volume promote %s %s\"", f.id, newest.Node)
	switch {
	case len(newest.History) == 0:
		return fmt.Sprintf("bring back a home that has a copy, since none that answers has one yet; without any, restore a backup with \"hostpath-csi backup restore BACKUP --same-id\", or run \"hostpath-csi volume delete %s\"", f.id)
	case newest.asOf.IsZero():
		return command + ", whose copy is of an old history that was left behind: it has nothing that was written to the volume since"
	}
	return fmt.Sprintf("%s, whose copy is %s old: what was written after %s is then left behind", command, time.Since(newest.asOf).Round(time.Second), newest.asOf.UTC().Format(time.RFC3339))
}
