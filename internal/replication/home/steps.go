package home

import (
	"context"
	"errors"
	"maps"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/engine/live"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/fspath"
	"github.com/hostpath-csi/hostpath-csi/internal/replication/ownership"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// Prepare gives a volume that this node has, and that has never had another home, its first Home.
func (r *Records) Prepare(ctx context.Context, id string) error {
	v, err := r.volumes.Find(id)
	if err != nil {
		return err
	}
	return r.work.Do(ctx, v.LockRecord, func(ctx context.Context) error { return r.prepare(ctx, v) })
}

func (r *Records) prepare(ctx context.Context, v *live.Volume) error {
	switch rec := v.Record(); {
	case rec.Borrowed:
		return volume.ErrPrecondition.Errorf("its directory is registered or static, and so is not the driver's to copy and remove: make a volume of it with \"hostpath-csi volume create --from\"")
	case rec.Maker == state.Pod:
		return volume.ErrPrecondition.Errorf("it is an inline volume, which lasts only as long as its pod: let the pod go, or use a claim")
	}
	if err := r.sources.EnsureReady(ctx, v); err != nil || v.Record().Replica != nil {
		return err
	}
	return r.saveFirstHome(v)
}

// saveFirstHome gives a volume its first Home. A volume that has arrived here without one was restored under its old ID,
// and the time of that is its generation. Its lock is held.
func (r *Records) saveFirstHome(v *live.Volume) error {
	rec := *v.Record()
	d, err := r.disks.Usable(rec.Disk)
	if err != nil {
		return err
	}
	if err := d.NoteMoments(); err != nil {
		return volume.AsNoRoom(err)
	}
	rec.SetHome(ownership.First(r.nodeKey, ownership.NewToken(), rec.Arrived))
	return v.Save("replica.home", rec)
}

// MeetOtherGeneration gives a volume its first Home if another node has a copy from before or after a restore under
// the same ID. The two can then compare their terms.
func (r *Records) MeetOtherGeneration(ctx context.Context, id string, theirs ownership.Term) error {
	applies := func(rec *state.Volume) bool {
		return rec.Replica == nil && rec.Phase == state.Ready && rec.Deleted == 0 && !rec.Borrowed && !rec.Unconfirmed && rec.Arrived != theirs.Generation
	}
	v, missing := r.find(id)
	if missing != nil || !applies(v.Record()) {
		return nil //nolint:nilerr // This node has no such copy.
	}
	return r.work.Do(ctx, v.LockRecord, func(context.Context) error {
		if err := r.volumes.EnsureDurable(v); err != nil || !applies(v.Record()) {
			return err
		}
		return r.saveFirstHome(v)
	})
}

// prepareRestored gives a first Home to each volume that an earlier release restored here, away from the node in its ID.
// Only a volume with a Home looks for other copies, and a later restore on that node would make one.
func (r *Records) prepareRestored() {
	for _, v := range r.volumes.All() {
		if rec := v.Record(); rec.Replica == nil && rec.BornOn != r.nodeKey {
			if err := r.MeetOtherGeneration(r.work.Context(), v.WholeID(), ownership.Term{}); err != nil && !r.work.IsStop(err) {
				r.log.Warn("a restored volume will not look for other copies before the next start", "name", rec.Name, "id", v.WholeID(), "error", err)
			}
		}
	}
}

// Addition says how a new home is to keep its copy. Its zero value suits any other change of homes.
type Addition struct {
	// Disk is the one that Node is to use, or empty for any.
	Node, Disk string
	// OneStream is as in state.Replica, and counts only for a volume that has no other home so far.
	OneStream bool
}

// ChangeHomes has the primary take a step of the package ownership that adds or removes homes.
func (r *Records) ChangeHomes(ctx context.Context, id string, added Addition, step func(ownership.Home) (ownership.Home, error)) error {
	return r.locked(ctx, id, func(_ context.Context, v *live.Volume) error {
		rec := *v.Record()
		if err := volume.RefuseStandby(&rec); err != nil {
			return err
		}
		if err := r.volumes.EnsureDurable(v); err != nil {
			return err
		}
		home, err := step(rec.Replica.Home)
		if err != nil {
			return err
		}
		replica := *rec.Replica
		rec.Replica = &replica
		if len(replica.View.Homes) == 1 {
			replica.OneStream = added.OneStream
		}
		replica.Synced = maps.Clone(replica.Synced)
		maps.DeleteFunc(replica.Synced, func(node string, _ int64) bool { return !home.View.HasHome(node) })
		replica.Disks = map[string]string{}
		for _, node := range home.View.Homes {
			if disk := v.Record().Replica.Disks[node]; node == added.Node && added.Disk != "" {
				replica.Disks[node] = added.Disk
			} else if disk != "" {
				replica.Disks[node] = disk
			}
		}
		defer r.volumes.Announce(v, live.NewContent)
		return r.saveHome("replica.home", v, rec, home)
	})
}

// Learn takes what another home has told of a volume, if that is later than what this node knows.
func (r *Records) Learn(ctx context.Context, id string, theirs *state.Volume) error {
	known := r.Record(id)
	if known == nil || known.Replica == nil || !theirs.Replica.View.Supersedes(known.Replica.View) {
		return nil
	}
	learn := func(ctx context.Context) error {
		return r.locked(ctx, id, func(_ context.Context, v *live.Volume) error {
			rec := *v.Record()
			home := rec.Replica.Learn(theirs.Replica.Home)
			if !home.View.Supersedes(rec.Replica.View) {
				return nil
			}
			r.noteDeposed(&rec, home)
			if home.Role != ownership.Primary {
				r.describeLike(&rec, theirs)
			}
			defer r.volumes.Announce(v, live.NewContent)
			return r.saveHome("replica.home", v, rec, home)
		})
	}
	if name := theirs.HeldName(); name != "" && name != known.HeldName() {
		return r.work.Do(ctx, r.volumes.NameLock(name), func(context.Context) error { return learn(ctx) })
	}
	return learn(ctx)
}

// noteDeposed adjusts the record of a primary that a step is about to depose.
func (r *Records) noteDeposed(rec *state.Volume, next ownership.Home) {
	if next.Role != ownership.Deposed || rec.Replica.Role != ownership.Primary {
		return
	}
	r.log.Warn("another node has become the primary, so this one takes no more mounts", "name", rec.Name, "id", rec.ID, "primary", next.View.Term.Primary)
	replica := *rec.Replica
	replica.Synced, replica.Disks = nil, nil
	if len(replica.View.Homes) == 1 && errors.Is(r.rules.CheckStandbys(rec), volume.ErrInvalid) {
		replica.OneStream = true // It cannot take a last moment, so its storage itself is kept as the snapshot.
	}
	rec.Replica = &replica
}

// describeLike gives a standby's record the name, the size and the settings that the volume has now. An expansion is
// not refused by a standby, so its disk may end up having promised more than it has.
func (r *Records) describeLike(rec, theirs *state.Volume) {
	rec.Claim, rec.Owner, rec.Mutable = theirs.Claim, theirs.Owner, theirs.Mutable
	rec.Unused, rec.FirstUsed = theirs.Unused, theirs.FirstUsed
	if rec.Replica.OneStream {
		return
	}
	rec.Name, rec.MadeAs, rec.Deleted, rec.KeepUntil = theirs.Name, theirs.MadeAs, theirs.Deleted, theirs.KeepUntil
	if holder := r.volumes.ByName(rec.HeldName()); holder != nil && holder.Record().ID != rec.ID {
		rec.MadeAs, rec.Name = volume.NameForPlugin(rec), rec.ID
	}
	if theirs.Bytes > rec.Bytes {
		rec.Bytes, rec.Requested, rec.Asked, rec.Answered = theirs.Bytes, theirs.Requested, theirs.Asked, theirs.Answered
	}
}

// Leave takes a step of the package ownership towards the end of this home, and drops the copy once the step makes it a
// former one. The copy that a move has left goes as a deleted volume does.
func (r *Records) Leave(ctx context.Context, id string, step func(ownership.Home) ownership.Home) error {
	changes := func(rec *state.Volume) bool {
		if !rec.IsHome() {
			return false
		}
		next := step(rec.Replica.Home)
		return next.Role != rec.Replica.Role || next.View.Term != rec.Replica.View.Term
	}
	if !changes(r.Record(id)) {
		return nil
	}
	return r.locked(ctx, id, func(ctx context.Context, v *live.Volume) error {
		rec := *v.Record()
		if !changes(&rec) {
			return nil
		}
		home := step(rec.Replica.Home)
		if home.Role != ownership.Former {
			r.noteDeposed(&rec, home)
			return r.saveHome("replica.home", v, rec, home)
		}
		if err := r.volumes.EnsureDurable(v); err != nil {
			return err
		}
		if err := v.AwaitUnpinned(ctx); err != nil {
			return err
		}
		now := time.Now()
		rec.Deleted, rec.KeepUntil = now.UnixNano(), now.UnixNano()
		keeps := r.remover.KeepsDeleted() && !home.View.HasHome(home.Node) && !fspath.IsAbsent(r.backings.Path(&rec))
		if keeps {
			r.remover.MarkKept(v, &rec)
		}
		if err := r.saveHome("replica.home", v, rec, home); err != nil {
			return err
		}
		r.log.Info("this node is no longer a home of a volume", "name", rec.Name, "id", id, "primary", home.View.Term.Primary)
		if keeps {
			return r.snapshotOps.Moments().RemoveAll(&rec)
		}
		return r.remover.Delete(ctx, v, volume.ForGood)
	})
}
