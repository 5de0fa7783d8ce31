package engine

import (
	"context"
	"errors"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/storage/backing"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// forGood is the time for which a delete keeps storage that cannot be undeleted.
const forGood time.Duration = 0

// Delete removes a volume that is not in use, or keeps it for an undelete. It succeeds if there is none.
func (vs *Volumes) Delete(ctx context.Context, id string) error { return vs.DeleteKeeping(ctx, id, 0) }

// DeleteKeeping is Delete, but keeps the volume for an undelete for at least some time.
func (vs *Volumes) DeleteKeeping(ctx context.Context, id string, atLeast time.Duration) error {
	v, err := vs.volumes.Find(id)
	if err == nil {
		err = vs.change(ctx, v, func(ctx context.Context) error {
			switch rec := v.Record(); {
			case rec.IsStandby():
				return volume.RefuseStandby(rec)
			case rec.Deleted != 0:
				return v.RewriteIfUncertain() // This call has waited behind another.
			case rec.Borrowed || rec.Maker == state.Pod:
				return vs.delete(ctx, v, forGood)
			case rec.Replica != nil && len(rec.Replica.View.Homes) == 1 && vs.lacksData(rec):
				// There is nothing to keep, and its record would hide the copy that a move has left from an undelete.
				return vs.delete(ctx, v, forGood)
			}
			return vs.delete(ctx, v, max(vs.keepDeleted, atLeast))
		})
	}
	if errors.Is(err, volume.ErrNotFound) {
		return nil
	}
	return err
}

// delete begins a delete, or takes up one that was interrupted or has failed. keep is how long it can be undone.
func (vs *Volumes) delete(ctx context.Context, v *liveVolume, keep time.Duration) (err error) {
	defer func() {
		if err != nil && v.Record().Phase == state.Deleting {
			v.lastProblem.Store(volume.NewProblem(volume.DeleteFailed, "it is being deleted, and that failed: %v", err))
		}
	}()
	if err := v.backing.Refusal(v.Record(), backing.Delete); err != nil {
		return err
	}
	if v.Record().Phase == state.Ready {
		if err := vs.store.EnsureVerified(v.Record()); err != nil {
			return err
		}
	}
	defer vs.announceHomes(v)
	defer vs.announceToBackups(v)
	if err := vs.awaitUnpinned(ctx, v); err != nil {
		return err
	}
	if _, err := pluginOf(v); err != nil {
		return err
	}
	if err := vs.replayer.checkAnswers(v); err != nil {
		return err
	}
	if rec := v.Record(); volume.IsExternal(rec) && rec.Phase == state.Ready && !vs.isMounted(rec) && (!v.replayed.Load() || !v.backing.Undisturbed(rec)) {
		// Only the plugin knows where the storage is now: the data directory may have moved, and since a reboot
		// a device's name may be another's. What it finds is judged below.
		if err := vs.replayer.locate(ctx, v); err != nil && vs.hasNamesake(v) {
			return volume.ErrPrecondition.Errorf("its plugin knows another volume by the same name, and might delete that one's storage: repair it, or run \"hostpath-csi volume forget\" with its ID: %s", err.Error())
		}
	}
	rec := *v.Record()
	verdict, err := v.backing.JudgeDelete(&rec)
	if err != nil {
		return err
	}
	if err := vs.attacher.Release(ctx, vs.backings.StorageToDelete(&rec, verdict)); err != nil {
		return err
	}
	if rec.Phase == state.Ready && keep != forGood {
		return vs.keep(v, keep)
	}
	if err := vs.beginDelete(ctx, v); err != nil {
		return err
	}
	if err := vs.removeStage(ctx, v); err != nil {
		return err
	}
	return vs.destroy(ctx, "delete", v, verdict)
}

// hasNamesake reports whether a volume has given up the name that its plugin knows it by, to another of that plugin's.
func (vs *Volumes) hasNamesake(v *liveVolume) bool {
	other := vs.volumes.ByName(volume.NameForPlugin(v.Record()))
	return other != nil && other != v && other.Record().Plugin == v.Record().Plugin
}

// beginDelete records the intent, unless that has been done, and then removes the volume's scheduled snapshots. They
// have a commit of their own: one that fails may still have reached the disk, and the volume may then be kept after all.
func (vs *Volumes) beginDelete(ctx context.Context, v *liveVolume) error {
	rec := *v.Record()
	var scheduled []*liveSnapshot
	if vs.takesSnapshotsAlong(&rec) {
		scheduled = vs.scheduledSnapshots(rec.ID)
		if rec.Replica != nil && rec.Replica.Erased == 0 {
			home := rec.Replica.Home
			home.Erased = time.Now().UnixNano()
			rec.SetHome(home)
		}
	}
	scheduled, unlock, err := lockAll(ctx, scheduled)
	if err != nil {
		return err
	}
	defer unlock()
	for _, s := range scheduled {
		if err := s.CheckUnpinned(); err != nil {
			return volume.About("its scheduled snapshot", s.Record().Name, err)
		}
	}
	if rec.Phase == state.Ready {
		rec.Phase = state.Deleting
		if err := v.Save("delete.intent", rec); err != nil {
			return err
		}
	}
	if len(scheduled) == 0 {
		return nil
	}
	if err := vs.store.Commit("delete.snapshots", beginDeleting(scheduled)...); err != nil {
		return err
	}
	for _, s := range scheduled {
		if err := vs.snapshotOps.destroy(ctx, s); err != nil {
			vs.snapshotOps.logUnremoved(s, err)
		}
	}
	return nil
}

// destroy removes a volume's storage, and then its record and that of any leftover with its ID.
func (vs *Volumes) destroy(ctx context.Context, step string, v *liveVolume, verdict backing.Verdict) error {
	if err := vs.removeStorage(ctx, step, v, verdict); err != nil {
		return err
	}
	v.FinishRemoval()
	defer vs.releaseIfRemoved(v)
	return vs.store.Leftovers.Drop(step+".record", v.Record().ID, v.Remove())
}

func (vs *Volumes) removeStorage(ctx context.Context, step string, v *liveVolume, verdict backing.Verdict) error {
	if err := v.PrepareRemoval(); err != nil {
		return err
	}
	rec := v.Record()
	if rec.Replica != nil {
		if err := vs.momentsOf(rec).Remove(); err != nil {
			return err
		}
	}
	if verdict.NothingLeft() {
		vs.log.Warn("its path now leads to another volume, so the plugin's delete was not run", "name", rec.Name, "id", rec.ID, "path", rec.Path)
		return nil
	}
	return vs.backings.Delete(ctx, step, v.backing, rec, verdict)
}

// removeRecord removes a volume's record alone.
func (vs *Volumes) removeRecord(step string, v *liveVolume) error {
	defer vs.releaseIfRemoved(v)
	return vs.store.Commit(step, v.Remove())
}

// releaseIfRemoved has the other parts drop what they know of a volume whose record is gone.
func (vs *Volumes) releaseIfRemoved(v *liveVolume) {
	if id := v.Record().ID; v.IsRemoved() {
		vs.backings.Release(id)
		vs.copier.Forget(id)
		vs.chores.succeed(id)
		vs.room.noteRemoval(v.Record().Disk, id)
	}
}
