package history

import (
	"context"
	"errors"
	"io"
	"maps"
	"slices"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/replication/home"
	"github.com/hostpath-csi/hostpath-csi/internal/replication/homespb"
	"github.com/hostpath-csi/hostpath-csi/internal/replication/protocol"
	"github.com/hostpath-csi/hostpath-csi/internal/schedule"
	"github.com/hostpath-csi/hostpath-csi/internal/schedule/queue"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// soonLook is the wait while a node is silent, or has yet to get a copy.
const soonLook = 30 * time.Second

// look is one look at a volume's snapshots on all nodes.
type look struct {
	Config
	id      string
	own     []*state.Snapshot
	replies map[string]protocol.Reply
	// primary is the record of the node that serves the volume, or nil.
	primary *state.Volume
	// unwanted has why each snapshot, by its UUID, is to be gone from this node.
	unwanted map[string]state.Removal
}

// follow brings this node's snapshots of a volume in line with those of the others, and returns when to look again.
// It fails if one of the needed nodes does not say what it has.
func (f *Follower) follow(ctx context.Context, id string, needed []string) (time.Duration, error) {
	unlock, err := f.following.Lock(ctx, id)
	if err != nil {
		return queue.Never, err
	}
	defer unlock()
	l := &look{Config: f.cfg, id: id, own: f.cfg.Snapshots.Records(id), unwanted: map[string]state.Removal{}}
	rec := l.Replicas.Record(id)
	if !rec.IsHome() && (len(l.own) == 0 || rec != nil && rec.Replica == nil) {
		return queue.Never, nil
	}
	l.replies = l.Replicas.Poll(ctx, id, protocol.ListSnapshots(l.own, !rec.IsHome()), needed...)
	for _, node := range needed {
		if _, hasAnswered := l.replies[node]; !hasAnswered {
			return queue.Never, volume.ErrPending.Errorf("node %q has not told node %q of its snapshots: try again", node, l.Node)
		}
	}
	all := l.learn(ctx)
	wait := l.judge(ctx, all)

	// Fetching comes first, since a snapshot that is about to go may be what the next one builds on. If that takes room
	// which is lacking, it is tried again afterwards.
	var notFetched error
	if rec.IsHome() {
		notFetched = l.fetchAll(ctx, all)
	}
	hasRemoved, notRemoved := l.removeAll(ctx)
	if hasRemoved && errors.Is(notFetched, volume.ErrNoRoom) {
		notFetched = l.fetchAll(ctx, all)
	}
	if rec.IsHome() {
		l.Replicas.NoteHistory(id, notFetched, notRemoved)
	}
	return wait, notFetched
}

// learn takes in the replies, and returns the latest record of each snapshot that any node has, the oldest first.
func (l *look) learn(ctx context.Context) []*state.Snapshot {
	latest := map[string]*state.Snapshot{}
	for _, rec := range l.own {
		latest[rec.ID] = rec
	}
	for _, answer := range l.replies {
		for _, theirs := range answer.Snapshots {
			if known := latest[theirs.ID]; known == nil || theirs.Amended > known.Amended {
				latest[theirs.ID] = theirs.Snapshot
			}
		}
		for _, id := range answer.DeletedSnapshots {
			l.unwanted[id] = state.Deleted
		}
		if answer.Serves() && (l.primary == nil || answer.Record.Replica.View.Supersedes(l.primary.Replica.View)) {
			l.primary = answer.Record
		}
	}
	for id, rec := range latest {
		if why, hasHad := l.Snapshots.RemovalOf(id); hasHad && (why == state.Deleted || why == state.Expired && rec.Amended == 0) {
			l.unwanted[id] = why
		}
		if err := l.Snapshots.Amend(ctx, rec); err != nil && ctx.Err() == nil {
			l.Log.Warn("a change to a snapshot could not be taken from another node, which will be retried", "name", rec.Name, "id", id, "error", err)
		}
	}
	return slices.SortedFunc(maps.Values(latest), home.ByAge)
}

// judge finds what the schedule or the homes no longer want here, and returns when to look again.
func (l *look) judge(ctx context.Context, all []*state.Snapshot) time.Duration {
	scheduled := slices.DeleteFunc(slices.Clone(all), func(rec *state.Snapshot) bool {
		why, isUnwanted := l.unwanted[rec.ID]
		return rec.Maker != state.Schedule || rec.Deleted != 0 || isUnwanted && why == state.Deleted
	})
	wait, expired := LongestWait, l.erased(ctx, scheduled)
	if l.primary != nil && l.primary.Deleted == 0 && len(volume.ScheduleOf(l.primary)) > 0 {
		wait, expired = min(volume.ScheduleOf(l.primary).Shortest(), wait), surplus(l.primary, scheduled, time.Now())
	} else if l.primary == nil && len(scheduled) > 0 {
		wait = soonLook
	}
	for _, rec := range expired {
		l.unwanted[rec.ID] = state.Expired
	}
	if l.primary != nil && l.primary.Deleted == 0 && !l.primary.Replica.View.HasHome(l.Node) && !l.Replicas.Record(l.id).IsHome() {
		for _, rec := range l.own {
			// A group is read from the one node that has all of its members.
			if _, isUnwanted := l.unwanted[rec.ID]; !isUnwanted && rec.Group.ID == "" && l.isOnEveryHome(rec) {
				l.unwanted[rec.ID] = state.Moved
			} else if !isUnwanted && rec.Group.ID == "" {
				wait = min(wait, soonLook)
			}
		}
	}
	return max(wait, shortestWait)
}

func (l *look) isOnEveryHome(rec *state.Snapshot) bool {
	return !slices.ContainsFunc(l.primary.Replica.View.Homes, func(node string) bool {
		answer := l.replies[node]
		return !answer.Record.IsHome() || !slices.ContainsFunc(answer.Snapshots, func(theirs protocol.ListedSnapshot) bool {
			return theirs.ID == rec.ID && theirs.IsSound && theirs.Amended >= rec.Amended
		})
	})
}

// erased returns the scheduled snapshots that go with a deleted volume. A silent node may have restored or promoted the
// volume since, so every node must have replied, and snapshots from after the delete stay.
func (l *look) erased(ctx context.Context, scheduled []*state.Snapshot) []*state.Snapshot {
	var at int64
	for _, answer := range l.replies {
		if answer.Presence >= volume.OldCopy {
			return nil
		} else if answer.Tombstone != nil {
			at = max(at, answer.Tombstone.Erased)
		}
	}
	if at == 0 || !l.Replicas.HaveAllAnswered(ctx, l.replies) {
		return nil
	}
	return slices.DeleteFunc(slices.Clone(scheduled), func(rec *state.Snapshot) bool { return rec.Created > at })
}

// surplus returns those of some snapshots, oldest first, that a volume's schedule does not keep. Those that a wrong clock
// has dated in the future stay, and take no other's place.
func surplus(of *state.Volume, scheduled []*state.Snapshot, now time.Time) []*state.Snapshot {
	scheduled = slices.DeleteFunc(slices.Clone(scheduled), func(rec *state.Snapshot) bool { return rec.Created > now.UnixNano() })
	slices.Reverse(scheduled)
	return schedule.Surplus(volume.ScheduleOf(of), volume.WarmupOf(of).End, scheduled, func(rec *state.Snapshot) time.Time { return time.Unix(0, rec.Created) })
}

func (l *look) removeAll(ctx context.Context) (hasRemoved bool, failure error) {
	for _, rec := range l.own {
		why, isUnwanted := l.unwanted[rec.ID]
		if !isUnwanted {
			continue
		}
		// One that is being restored is refused, and goes in a later round.
		err := l.Snapshots.Remove(ctx, rec, why)
		if hasRemoved = hasRemoved || err == nil; err != nil && ctx.Err() == nil && !errors.Is(err, volume.ErrPrecondition) {
			l.Log.Warn("a snapshot could not be removed, which will be retried", "name", rec.Name, "id", rec.ID, "error", err)
			failure = err
		}
	}
	return hasRemoved, failure
}

// fetchAll gets the snapshots that this home lacks, and those whose data is damaged or gone here. It returns the first failure.
func (l *look) fetchAll(ctx context.Context, all []*state.Snapshot) (failure error) {
	if !l.Replicas.CanFetch(l.id) {
		return nil
	}
	have := map[string]bool{}
	for _, own := range l.Snapshots.Records(l.id) {
		have[own.ID] = l.Snapshots.IsSound(own)
	}
	for _, wanted := range all {
		if _, isUnwanted := l.unwanted[wanted.ID]; isUnwanted || have[wanted.ID] || wanted.Deleted != 0 {
			continue
		}
		if err := l.fetch(ctx, wanted); err != nil && failure == nil {
			failure = volume.About("snapshot", wanted.Name, err)
		}
	}
	return failure
}

// fetch tries each node that has a sound copy of a snapshot. It is no failure if there is none, or none any more.
func (l *look) fetch(ctx context.Context, wanted *state.Snapshot) (err error) {
	for _, node := range slices.Sorted(maps.Keys(l.replies)) {
		answer := l.replies[node]
		i := slices.IndexFunc(answer.Snapshots, func(theirs protocol.ListedSnapshot) bool {
			return theirs.ID == wanted.ID && theirs.IsSound && theirs.Deleted == 0
		})
		if i < 0 {
			continue
		}
		if err = l.Fetcher.Fetch(ctx, l.id, answer.Snapshots[i].Snapshot, l.holder(node, wanted)); err == nil || errors.Is(err, volume.ErrNoRoom) {
			break
		}
	}
	return volume.IgnoreNotFound(err)
}

func (l *look) holder(node string, of *state.Snapshot) (holder home.Holder) {
	answer := l.replies[node]
	for _, theirs := range answer.Snapshots {
		if theirs.IsSound {
			holder.Snapshots = append(holder.Snapshots, theirs.Snapshot)
		}
	}
	if answer.Record != nil {
		holder.Moment = answer.Record.Replica.History.Last()
	}
	holder.Read = func(ctx context.Context, part home.Part, read func(io.Reader) error) error {
		req, err := protocol.EncodePart(of.WholeID(), part)
		if err != nil {
			return err
		}
		return protocol.Download(ctx, l.Peers, node, homespb.HomesClient.ReadSnapshot, req, read)
	}
	return holder
}
