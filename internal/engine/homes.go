package engine

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/fspath"
	"github.com/hostpath-csi/hostpath-csi/internal/ownership"
	"github.com/hostpath-csi/hostpath-csi/internal/records"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// Prepare gives a volume that this node has, and that has never had another home, its first Home.
func (r *Replicas) Prepare(ctx context.Context, id string) error {
	v, err := r.volumes.Find(id)
	if err != nil {
		return err
	}
	return r.work.do(ctx, v.Lock, func(ctx context.Context) error { return r.prepare(ctx, v) })
}

func (r *Replicas) prepare(ctx context.Context, v *liveVolume) error {
	switch rec := v.Record(); {
	case rec.Borrowed:
		return volume.ErrPrecondition.Errorf("its directory is registered or static, and so is not the driver's to copy and remove: make a volume of it with \"hostpath-csi volume create --from\"")
	case rec.Maker == state.Pod:
		return volume.ErrPrecondition.Errorf("it is an inline volume, which lasts only as long as its pod: let the pod go, or use a claim")
	}
	if err := r.volumeOps.replayer.ready(ctx, v); err != nil || v.Record().Replica != nil {
		return err
	}
	rec := *v.Record()
	if err := r.disks.Named(rec.Disk).NoteMoments(); err != nil {
		return volume.AsNoRoom(err)
	}
	rec.SetHome(ownership.First(r.nodeKey, newToken()))
	return v.Save("replica.home", rec)
}

// ChangeHomes has the primary take a step of the package ownership that adds or removes homes. whole is as in
// state.Replica, and counts only for a volume that has no other home so far.
func (r *Replicas) ChangeHomes(ctx context.Context, id string, whole bool, step func(ownership.Home) (ownership.Home, error)) error {
	return r.locked(ctx, id, func(_ context.Context, v *liveVolume) error {
		rec := *v.Record()
		if err := cmp.Or(volume.RefuseStandby(&rec), r.ensureAgreed(v)); err != nil {
			return err
		}
		home, err := step(rec.Replica.Home)
		if err != nil {
			return err
		}
		replica := *rec.Replica
		if rec.Replica = &replica; len(replica.View.Homes) == 1 {
			replica.Whole = whole
		}
		replica.Synced = maps.Clone(replica.Synced)
		maps.DeleteFunc(replica.Synced, func(node string, _ int64) bool { return !home.View.HasHome(node) })
		defer r.announceHomes(v)
		return r.saveHome("replica.home", v, rec, home)
	})
}

// Learn takes what another home has told of a volume, if that is later than what this node knows.
func (r *Replicas) Learn(ctx context.Context, id string, theirs *state.Volume) error {
	known := r.Record(id)
	if known == nil || known.Replica == nil || !theirs.Replica.View.Supersedes(known.Replica.View) {
		return nil
	}
	learn := func(ctx context.Context) error {
		return r.locked(ctx, id, func(_ context.Context, v *liveVolume) error {
			rec := *v.Record()
			home := rec.Replica.Learn(theirs.Replica.Home)
			if !home.View.Supersedes(rec.Replica.View) {
				return nil
			}
			if home.Role == ownership.Deposed && rec.Replica.Role == ownership.Primary {
				r.log.Warn("another node has been promoted, so this one takes no more mounts", "name", rec.Name, "id", id, "primary", home.View.Term.Primary)
			}
			if home.Role != ownership.Primary {
				r.describeLike(&rec, theirs)
			}
			defer r.announceHomes(v)
			return r.saveHome("replica.home", v, rec, home)
		})
	}
	if name := theirs.HeldName(); name != "" && name != known.HeldName() {
		return r.work.do(ctx, r.volumes.NameLock(name), func(context.Context) error { return learn(ctx) })
	}
	return learn(ctx)
}

// describeLike gives a standby's record the name, the size and the settings that the volume has now. An expansion is
// not refused by a standby, so its disk may end up having promised more than it has.
func (r *Replicas) describeLike(rec, theirs *state.Volume) {
	rec.Claim, rec.Owner, rec.Mutable = theirs.Claim, theirs.Owner, theirs.Mutable
	if rec.Replica.Whole {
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

// Leave drops a standby's copy, if a step of the package ownership makes it a former home. The copy that a move has
// left goes as a deleted volume does.
func (r *Replicas) Leave(ctx context.Context, id string, step func(ownership.Home) ownership.Home) error {
	if known := r.Record(id); !known.IsStandby() || step(known.Replica.Home).Role != ownership.Former {
		return nil
	}
	return r.locked(ctx, id, func(ctx context.Context, v *liveVolume) error {
		rec := *v.Record()
		home := step(rec.Replica.Home)
		if home.Role != ownership.Former || !rec.IsStandby() {
			return nil
		}
		if err := cmp.Or(r.ensureAgreed(v), r.awaitUnpinned(ctx, v)); err != nil {
			return err
		}
		now := time.Now()
		rec.Deleted, rec.KeepUntil = now.UnixNano(), now.UnixNano()
		keeps := r.volumeOps.keepDeleted > 0 && !home.View.HasHome(home.Node) && !fspath.IsAbsent(r.backings.Path(&rec))
		if keeps {
			r.volumeOps.markKept(v, &rec)
		}
		if err := r.saveHome("replica.home", v, rec, home); err != nil {
			return err
		}
		r.log.Info("this node is no longer a home of a volume", "name", rec.Name, "id", id, "primary", home.View.Term.Primary)
		if keeps {
			return r.momentsOf(&rec).Remove()
		}
		return r.volumeOps.delete(ctx, v, forGood)
	})
}

// Discard deletes for good a volume that its creator has never been told of.
func (r *Replicas) Discard(ctx context.Context, id string) error {
	v, err := r.volumes.Find(id)
	if err != nil {
		return err
	}
	return r.change(ctx, v, func(ctx context.Context) error { return r.volumeOps.delete(ctx, v, forGood) })
}

// Homes tells where a volume is kept. It is zero for one that has never had another home.
func (h *Health) Homes(id string) (homes volume.Homes) {
	v, err := h.findAny(id)
	if err != nil || v.Record().Replica == nil {
		return homes
	}
	rec := v.Record()
	term := rec.Replica.View.Term
	homes = volume.Homes{Role: string(rec.Replica.Role), Epoch: term.Epoch, Promotions: term.Promotions, SyncInterval: volume.ReplicationOf(rec).SyncInterval, Diverged: len(h.divergences(rec))}
	if f := h.follower.Load(); f != nil {
		homes.All, _ = (*f).Status(rec)
	}
	return homes
}

// divergences returns the snapshots that hold what promotions have left behind of a volume.
func (p *parts) divergences(rec *state.Volume) []*liveSnapshot {
	return slices.DeleteFunc(p.snapshots.Under(records.SnapshotsOf(rec.ID)), func(s *liveSnapshot) bool {
		return s.Record().Maker != state.Divergence || s.Record().Phase != state.Ready || s.Record().Deleted != 0
	})
}

// homeProblems returns one for each thing that may be wrong between a volume's homes, or nil in its place.
func (h *Health) homeProblems(rec *state.Volume) (contact, diverged *volume.Problem) {
	if rec.Replica == nil {
		return nil, nil
	}
	if f := h.follower.Load(); f != nil {
		_, contact = (*f).Status(rec)
	}
	if kept := h.divergences(rec); len(kept) > 0 {
		diverged = volume.NewImpairment(volume.HistoryDiverged, "writes on node %q that a promotion has left behind are kept in snapshot %q: take what you need from it with \"hostpath-csi volume create --from\", then delete it",
			h.nodeKey, kept[0].Record().Name)
	}
	return contact, diverged
}
