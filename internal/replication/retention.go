package replication

import (
	"cmp"
	"errors"
	"slices"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/engine"
	"github.com/hostpath-csi/hostpath-csi/internal/schedule"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

// A volume's scheduled snapshots are spread over the nodes that have been its primary, and its schedule counts them all
// together. Each of those nodes asks the others for theirs, and deletes its own that the schedule no longer keeps. A
// node that is silent only makes the others keep more.

// A node looks at a volume's snapshots once in the shortest period of its schedule, within these bounds.
const soonestExpiry, latestExpiry = 5 * time.Second, 10 * time.Minute

func (s *Service) keepExpiring() {
	for due := (map[string]time.Time{}); pause(s.lifetime, soonestExpiry); {
		next := map[string]time.Time{}
		for _, id := range s.store.Snapshots.WithScatteredSnapshots() {
			if next[id] = due[id]; time.Now().After(due[id]) {
				next[id] = time.Now().Add(min(s.expire(id), latestExpiry))
			}
		}
		due = next
	}
}

// expire deletes this node's scheduled snapshots of a volume whose time is up, and returns when to look again.
func (s *Service) expire(id string) time.Duration {
	answers := s.poll(s.lifetime, Message{ID: id, WantsSnapshots: true})
	own := answers[s.node].Snapshots
	var all []engine.ScheduledSnapshot
	var primary Statement
	var erased int64
	var isKept bool
	for _, answer := range answers {
		all = append(all, answer.Snapshots...)
		if isKept = isKept || answer.Presence >= volume.OldCopy; answer.Tombstone != nil {
			erased = max(erased, answer.Tombstone.Erased)
		}
		if answer.serves() && (primary.Record == nil || answer.Record.Replica.View.Supersedes(primary.Record.Replica.View)) {
			primary = answer.Statement
		}
	}
	// The scheduled snapshots of a deleted volume go with it. It may have been restored or promoted on any node that is
	// silent, and a snapshot from after the delete is of such a later life.
	unwanted, wait := slices.DeleteFunc(slices.Clone(own), func(s engine.ScheduledSnapshot) bool { return s.Created > erased }), usualAsking
	if erased == 0 || isKept || !s.haveAllAnswered(answers) {
		if primary.Record == nil || primary.Record.Deleted != 0 || len(volume.ScheduleOf(primary.Record)) == 0 {
			return wait
		}
		plan := volume.ScheduleOf(primary.Record)
		unwanted, wait = surplus(plan, all, time.Now()), plan.Shortest()
	}
	var failure error
	for _, snapshot := range unwanted {
		if !slices.Contains(own, snapshot) {
			continue
		}
		// One that is being restored is refused, and goes in a later round.
		if err := s.store.Snapshots.DeleteSnapshot(s.lifetime, snapshot.ID); err != nil && s.lifetime.Err() == nil && !errors.Is(err, volume.ErrPrecondition) {
			s.log.Warn("a scheduled snapshot could not be pruned, which will be retried", "id", snapshot.ID, "error", err)
			failure = err
		}
	}
	if f := s.homeOf(id); f != nil {
		f.noteFailure(expiring, failure)
	}
	return wait
}

// haveAllAnswered reports whether a poll has reached every node that can hold volumes and has not been forgotten.
func (s *Service) haveAllAnswered(answers map[string]Answer) bool {
	nodes, silent := s.peers.Holders(s.lifetime)
	return len(silent) == 0 && !slices.ContainsFunc(nodes, func(node string) bool {
		_, hasAnswered := answers[node]
		return !hasAnswered
	})
}

// surplus returns the snapshots of all nodes that a schedule does not keep. Those that a wrong clock has dated in the
// future stay, and take no other's place.
func surplus(plan volume.Schedule, all []engine.ScheduledSnapshot, now time.Time) []engine.ScheduledSnapshot {
	all = slices.DeleteFunc(slices.Clone(all), func(s engine.ScheduledSnapshot) bool { return s.Created > now.UnixNano() })
	slices.SortFunc(all, func(a, b engine.ScheduledSnapshot) int {
		return cmp.Or(cmp.Compare(b.Created, a.Created), cmp.Compare(a.ID, b.ID))
	})
	return schedule.Surplus(plan, time.Time{}, all, func(s engine.ScheduledSnapshot) time.Time { return time.Unix(0, s.Created) })
}
