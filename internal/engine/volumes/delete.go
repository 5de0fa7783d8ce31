package volumes

import (
	"context"
	"time"

	"github.com/hashicorp/go-hclog"

	"github.com/hostpath-csi/hostpath-csi/internal/copy/transfer"
	"github.com/hostpath-csi/hostpath-csi/internal/engine/live"
	"github.com/hostpath-csi/hostpath-csi/internal/engine/room"
	"github.com/hostpath-csi/hostpath-csi/internal/engine/snapshots"
	"github.com/hostpath-csi/hostpath-csi/internal/engine/work"
	"github.com/hostpath-csi/hostpath-csi/internal/records"
	"github.com/hostpath-csi/hostpath-csi/internal/replication/ownership"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/backing"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// Delete removes a volume that is not in use, or keeps it for an undelete. It succeeds if there is none.
func (vs *Volumes) Delete(ctx context.Context, id string) error { return vs.DeleteKeeping(ctx, id, 0) }

// DeleteKeeping is Delete, but keeps the volume for an undelete for at least some time.
func (vs *Volumes) DeleteKeeping(ctx context.Context, id string, atLeast time.Duration) error {
	v, err := vs.volumes.Find(id)
	if err == nil {
		err = vs.volumes.Change(ctx, v, func(ctx context.Context) error {
			_ = vs.sources.recordConversion(v) // If that fails, an undelete finishes it, and a purge removes both kinds.
			switch rec := v.Record(); {
			case rec.IsStandby():
				return volume.RefuseStandby(rec)
			case rec.Deleted != 0:
				return v.RewriteIfUncertain() // This call has waited behind another.
			case rec.Borrowed || rec.Maker == state.Pod:
				return vs.remover.Delete(ctx, v, volume.ForGood)
			case rec.Replica != nil && len(rec.Replica.View.Homes) == 1 && vs.backings.LacksData(rec):
				// There is nothing to keep, and its record would hide the copy that a move has left from an undelete.
				return vs.remover.Delete(ctx, v, volume.ForGood)
			}
			return vs.remover.Delete(ctx, v, max(vs.keepDeleted, atLeast))
		})
	}
	return volume.IgnoreNotFound(err)
}

// Remover removes volumes: those that are deleted, and those whose creation has failed. The caller holds the volume's lock.
type Remover struct {
	log         hclog.Logger
	chores      *work.Chores
	store       *records.Store
	volumes     *live.Volumes
	snapshots   *live.Snapshots
	backings    *backing.Node
	copier      *transfer.Copier
	attacher    volume.Attacher
	room        *room.Keeper
	keepDeleted time.Duration
	snapshotOps *snapshots.Snapshots
	storage     *Storage
	replayer    *Replayer
}

// Delete begins a delete, or takes up one that was interrupted or has failed. keep is how long it can be undone.
func (r *Remover) Delete(ctx context.Context, v *live.Volume, keep time.Duration) (err error) {
	defer func() {
		if err != nil && v.Record().Phase == state.Deleting {
			v.SetProblem(volume.NewProblem(volume.DeleteFailed, "it is being deleted, and that failed: %v", err))
		}
	}()
	if err := v.Backing().Refusal(v.Record(), backing.Delete); err != nil {
		return err
	}
	if v.Record().Phase == state.Ready {
		if err := r.store.EnsureVerified(v.Record()); err != nil {
			return err
		}
	}
	defer r.volumes.Announce(v, live.NewSettings)
	if err := v.AwaitUnpinned(ctx); err != nil {
		return err
	}
	if _, err := v.Plugin(); err != nil {
		return err
	}
	if err := r.replayer.CheckResponsive(v); err != nil {
		return err
	}
	if rec := v.Record(); volume.IsExternal(rec) && rec.Phase == state.Ready && !r.volumes.IsMounted(rec) && (!v.IsReplayed() || !v.Backing().Undisturbed(rec)) {
		// Only the plugin knows where the storage is now: the data directory may have moved, and since a reboot
		// a device's name may be another's. What it finds is judged below.
		if err := r.replayer.EnsureReplayed(ctx, v); err != nil && r.hasNamesake(v) {
			return volume.ErrPrecondition.Errorf("its plugin knows another volume by the same name, and might delete that one's storage: repair it, or run \"hostpath-csi volume forget\" with its ID: %s", err.Error())
		}
	}
	rec := *v.Record()
	verdict, err := v.Backing().JudgeDelete(&rec)
	if err != nil {
		return err
	}
	if err := r.attacher.Release(ctx, r.backings.StorageToDelete(&rec, verdict)); err != nil {
		return err
	}
	if rec.Phase == state.Ready && keep != volume.ForGood {
		return r.keep(v, keep)
	}
	if err := r.beginDelete(ctx, v); err != nil {
		return err
	}
	if err := r.storage.removeStage(ctx, v); err != nil {
		return err
	}
	if err := r.storage.removeConversionStage(ctx, v); err != nil {
		return err
	}
	return r.destroy(ctx, "delete", v, verdict)
}

// hasNamesake reports whether a volume has given up the name that its plugin knows it by, to another of that plugin's.
func (r *Remover) hasNamesake(v *live.Volume) bool {
	other := r.volumes.ByName(volume.NameForPlugin(v.Record()))
	return other != nil && other != v && other.Record().Plugin == v.Record().Plugin
}

// beginDelete records the intent, unless that has been done, and then removes the volume's scheduled snapshots.
func (r *Remover) beginDelete(ctx context.Context, v *live.Volume) error {
	rec := *v.Record()
	var scheduled []*live.Snapshot
	if r.takesSnapshotsAlong(&rec) {
		scheduled = r.snapshots.Scheduled(rec.ID)
		if rec.Replica != nil && rec.Replica.Erased == 0 {
			home := rec.Replica.Home
			home.Erased = time.Now().UnixNano()
			rec.SetHome(home)
		}
	}
	return r.snapshotOps.DeleteWithVolume(ctx, scheduled, func() error {
		if rec.Phase != state.Ready {
			return nil
		}
		rec.Phase = state.Deleting
		return v.Save("delete.intent", rec)
	})
}

// takesSnapshotsAlong reports whether the scheduled snapshots of a volume go with the removal of its record. They stay
// if only this node's copy goes, and if the volume's data is gone, since they may then be all that is left of it.
func (r *Remover) takesSnapshotsAlong(rec *state.Volume) bool {
	switch home := rec.Replica; {
	case home != nil && !home.View.HasHome(home.Node):
		return false
	case home != nil && home.Role == ownership.Former:
		return home.Erased != 0
	case rec.IsStandby():
		return !r.backings.LacksData(rec)
	}
	return r.backings.Missing(rec) == nil
}

// destroy removes a volume's storage, and then its record and that of any leftover with its ID.
func (r *Remover) destroy(ctx context.Context, step string, v *live.Volume, verdict backing.Verdict) error {
	if err := r.removeStorage(ctx, step, v, verdict); err != nil {
		return err
	}
	v.FinishRemoval()
	defer r.releaseIfRemoved(v)
	return r.store.Leftovers.Drop(step+".record", v.Record().ID, v.Remove())
}

func (r *Remover) removeStorage(ctx context.Context, step string, v *live.Volume, verdict backing.Verdict) error {
	if err := v.PrepareRemoval(); err != nil {
		return err
	}
	rec := v.Record()
	if rec.Replica != nil {
		if err := r.snapshotOps.Moments().RemoveAll(rec); err != nil {
			return err
		}
	}
	if verdict.NothingLeft() {
		r.log.Warn("its path now leads to another volume, so the plugin's delete was not run", "name", rec.Name, "id", rec.ID, "path", rec.Path)
		return nil
	}
	return r.backings.Delete(ctx, step, v.Backing(), rec, verdict)
}

// RemoveRecord removes a volume's record alone.
func (r *Remover) RemoveRecord(step string, v *live.Volume) error {
	defer r.releaseIfRemoved(v)
	return r.store.Commit(step, v.Remove())
}

// releaseIfRemoved has the other parts drop what they know of a volume whose record is gone.
func (r *Remover) releaseIfRemoved(v *live.Volume) {
	if id := v.Record().ID; v.IsRemoved() {
		r.backings.Release(id)
		r.copier.Forget(id)
		if volume.IsFilesystemImage(v.Record()) {
			r.copier.Changes().Forget(id)
		}
		r.chores.Succeed(id)
		r.room.NoteRemoval(v.Record().Disk, id)
	}
}
