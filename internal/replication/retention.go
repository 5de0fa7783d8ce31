package replication

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/replication/home"
	"github.com/hostpath-csi/hostpath-csi/internal/schedule"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

// A volume's scheduled snapshots are spread over the nodes that have been its primary, and its schedule counts them all
// together. Each of those nodes asks the others for theirs, and deletes its own that the schedule no longer keeps. A
// node that is silent only makes the others keep more.

// A node looks at a volume's snapshots once in the shortest period of its schedule, within these bounds.
const soonestExpiry, latestExpiry = 5 * time.Second, 10 * time.Minute

// retention deletes this node's expired scheduled snapshots of replicated volumes.
type retention struct {
	service *Service
	due     map[string]time.Time // by volume ID
}

// run looks at the volumes that are due, one at a time, and returns the delay until its next run.
func (r *retention) run(ctx context.Context) time.Duration {
	next := map[string]time.Time{}
	for _, id := range r.service.store.Snapshots.WithScatteredSnapshots() {
		next[id] = r.due[id]
		if time.Now().After(r.due[id]) {
			next[id] = time.Now().Add(min(r.service.expire(ctx, id), latestExpiry))
		}
	}
	r.due = next
	return soonestExpiry
}

// expire deletes this node's scheduled snapshots of a volume whose time is up, and returns when to look again.
func (s *Service) expire(ctx context.Context, id string) time.Duration {
	replies := s.poll(ctx, id, listScheduled)
	own := s.store.Snapshots.ScheduledSnapshots(id)
	all := slices.Clone(own)
	var primary statement
	var erased int64
	var isKept bool
	for _, answer := range replies {
		all = append(all, answer.scheduled...)
		isKept = isKept || answer.presence >= volume.OldCopy
		if answer.tombstone != nil {
			erased = max(erased, answer.tombstone.Erased)
		}
		if answer.serves() && (primary.record == nil || answer.record.Replica.View.Supersedes(primary.record.Replica.View)) {
			primary = answer.statement
		}
	}
	// The scheduled snapshots of a deleted volume go with it. But a silent node may have restored or promoted the volume
	// since, so every node must have replied, and snapshots from after the delete stay.
	unwanted, wait := slices.DeleteFunc(slices.Clone(own), func(s home.ScheduledSnapshot) bool { return s.Created > erased }), slowCheck
	if erased == 0 || isKept || !s.haveAllAnswered(ctx, replies) {
		if primary.record == nil || primary.record.Deleted != 0 || len(volume.ScheduleOf(primary.record)) == 0 {
			return wait
		}
		plan := volume.ScheduleOf(primary.record)
		unwanted, wait = surplus(plan, all, time.Now()), plan.Shortest()
	}
	var failure error
	for _, snapshot := range unwanted {
		if !slices.Contains(own, snapshot) {
			continue
		}
		// One that is being restored is refused, and goes in a later round.
		if err := s.store.Snapshots.ReleaseScheduled(ctx, snapshot.ID); err != nil && ctx.Err() == nil && !errors.Is(err, volume.ErrPrecondition) {
			s.log.Warn("a scheduled snapshot could not be pruned, which will be retried", "id", snapshot.ID, "error", err)
			failure = err
		}
	}
	if r := s.homeOf(id); r != nil {
		r.failures.note(expiring, failure)
	}
	return wait
}

// haveAllAnswered reports whether a poll has reached every node that can hold volumes and has not been forgotten.
func (s *Service) haveAllAnswered(ctx context.Context, replies map[string]reply) bool {
	nodes, silent := s.peers.Holders(ctx)
	return len(silent) == 0 && !slices.ContainsFunc(nodes, func(node string) bool {
		_, hasAnswered := replies[node]
		return !hasAnswered
	})
}

// surplus returns the snapshots of all nodes that a schedule does not keep. Those that a wrong clock has dated in the
// future stay, and take no other's place.
func surplus(plan volume.Schedule, all []home.ScheduledSnapshot, now time.Time) []home.ScheduledSnapshot {
	all = slices.DeleteFunc(slices.Clone(all), func(s home.ScheduledSnapshot) bool { return s.Created > now.UnixNano() })
	slices.SortFunc(all, func(a, b home.ScheduledSnapshot) int {
		return cmp.Or(cmp.Compare(b.Created, a.Created), cmp.Compare(a.ID, b.ID))
	})
	return schedule.Surplus(plan, time.Time{}, all, func(s home.ScheduledSnapshot) time.Time { return time.Unix(0, s.Created) })
}
