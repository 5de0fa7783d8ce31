package engine

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"

	"github.com/google/uuid"

	"github.com/hostpath-csi/hostpath-csi/internal/copy/transfer"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/fspath"
	"github.com/hostpath-csi/hostpath-csi/internal/records"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/disk"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/moments"
	"github.com/hostpath-csi/hostpath-csi/internal/support/fault"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// Rehouse moves an idle built-in volume to another disk of this node. It fails with ErrInUse if it is not idle, and
// otherwise holds the volume's lock throughout.
//
// The intent names the disk whose copy is not the volume: the new disk while that is being filled, and after the one
// commit that switches, the old. So a start has only to remove what lies there.
func (r *Replicas) Rehouse(ctx context.Context, id, diskName string) error {
	v, err := r.volumes.Find(id)
	if err != nil {
		return err
	}
	return r.work.do(ctx, v.Lock, func(ctx context.Context) error {
		if volume.IsExternal(v.Record()) {
			return volume.ErrPrecondition.Errorf("its plugin %q decides where it lies on a node: move it to another node, or make a new volume of it with \"hostpath-csi volume create --from\"", v.Record().Plugin)
		}
		if err := r.prepare(ctx, v); err != nil || v.Record().Disk == diskName {
			return err
		}
		if _, err := r.disks.Candidates(diskName, ""); err != nil {
			return err
		}
		if err := r.checkRehouse(ctx, v, diskName); err != nil {
			return err
		}
		oldDisk := v.Record().Disk
		if err := r.rehouse(ctx, v, diskName); err != nil {
			return errors.Join(transfer.Explain(err), r.endRehouse(ctx, v))
		}
		defer r.announce(v)
		r.room.noteRemoval(oldDisk, v.Record().ID)
		defer r.volumeOps.reallocate(ctx, v)
		return r.endRehouse(ctx, v)
	})
}

func (r *Replicas) checkRehouse(ctx context.Context, v *liveVolume, diskName string) error {
	rec := *v.Record()
	if rec.Intent.Kind == state.Move {
		return volume.ErrPrecondition.Errorf("an earlier move has left a copy on disk %q, which cannot be removed: bring that disk back, or start the driver without it", rec.Intent.Disk)
	} else if rec.Intent.Kind != "" {
		return volume.ErrPrecondition.Errorf("an earlier %s of it has not ended: see \"hostpath-csi doctor\", then move it again", rec.Intent.Kind)
	}
	d, err := r.disks.Usable(diskName)
	if err != nil {
		return err
	}
	plugin, err := pluginOf(v)
	if err != nil {
		return err
	}
	rec.Disk = diskName
	if _, err := r.planExisting(plugin, &rec); err != nil {
		return err
	}
	if len(rec.Replica.View.Homes) > 1 {
		err = r.checkInstant(&rec, rec.Kind, d)
	}
	if err := cmp.Or(err, r.checkSchedule(&rec, rec.Kind)); err != nil {
		return err
	}
	if !fspath.IsAbsent(d.VolumePath(rec.ID)) {
		return volume.ErrPrecondition.Errorf("%s is there already, without a record: move that away, then move the volume again", d.VolumePath(rec.ID))
	}
	if err := r.checkIdle(ctx, v); err != nil {
		return err
	}
	if r.awaitUnpinned(ctx, v) != nil {
		return volume.ErrPrecondition.Errorf("%w by a copy", ErrInUse)
	}
	return nil
}

func (r *Replicas) rehouse(ctx context.Context, v *liveVolume, diskName string) error {
	rec, d := *v.Record(), r.disks.Named(diskName)
	src, err := r.volumeOps.sources.pinLocked(v)
	if err != nil {
		return err
	}
	defer src.Close()
	src.Live = !rec.Enforced // Nothing can change it now, but its size is no bound.
	if _, err := r.room.find(ctx, d, func(space disk.Space) error {
		return cmp.Or(space.Fits(records.Reservation(&rec), isThick(&rec)), src.CheckRoom(ctx, space))
	}); err != nil {
		return err
	}
	rec.Intent = state.Intent{Kind: state.Move, Disk: diskName}
	if err := d.NoteMoments(); err != nil {
		return err
	}
	if err := v.Save("move.intent", rec); err != nil {
		return err
	}
	moved := rec
	moved.Disk = diskName
	if err := cmp.Or(r.fillStage(ctx, v, &moved, src, d.VolumePath(rec.ID)), d.SyncVolumes()); err != nil {
		return err
	}
	fault.Point("move.copied")
	moved.Intent = state.Intent{Kind: state.Move, Disk: rec.Disk}
	if r.volumeOps.keepDeleted > 0 {
		moved.Intent.Replaced = uuid.NewString()
	}
	v.touch()
	v.usage.Store(nil)
	return v.Save("move.record", moved)
}

// endRehouse removes the copy that a move to another disk has left, if any. The volume's lock is held.
func (r *Replicas) endRehouse(ctx context.Context, v *liveVolume) error {
	if v.Record().Intent.Kind != state.Move {
		return nil
	}
	if err := r.ensureAgreed(v); err != nil {
		return err
	}
	rec := *v.Record()
	if r.disks.Named(rec.Intent.Disk) == nil { // That disk has been taken away, and its copy with it.
		return r.saveMoveEnd(v, rec)
	}
	other := rec
	other.Disk = rec.Intent.Disk
	d, err := r.disks.Usable(other.Disk)
	if err := cmp.Or(err, volume.AsError(r.backings.Missing(&rec))); err != nil {
		return err
	}
	if rec.Intent.Replaced != "" {
		err = r.keepOldCopy(other, d)
	} else {
		verdict, _ := v.backing.JudgeDelete(&other) // A built-in volume's entry is always ours.
		err = r.backings.Delete(ctx, "move", v.backing, &other, verdict)
	}
	if err := cmp.Or(err, moments.Of(d, rec.ID).Remove()); err != nil {
		return fmt.Errorf("the copy that its move has left on disk %q could not be removed, which will be tried again: %w", d.Name, err)
	}
	return r.saveMoveEnd(v, rec)
}

func (r *Replicas) saveMoveEnd(v *liveVolume, rec state.Volume) error {
	r.chores.succeed(rec.ID)
	rec.Intent = state.Intent{}
	return v.Save("move.end", rec)
}

// keepOldCopy makes a deleted volume, with an ID of its own, of what a move has left on a disk.
func (r *Replicas) keepOldCopy(old state.Volume, d *disk.Disk) error {
	from := d.VolumePath(old.ID)
	if fspath.IsAbsent(from) {
		return nil
	}
	old.Meta, old.ID, old.Phase, old.Replica = r.store.NewMeta(state.User), old.Intent.Replaced, state.Creating, nil
	old.Intent = state.Intent{}
	if r.volumes.ByID(old.ID) == nil {
		kept := r.newVolume(&old)
		r.volumeOps.markKept(kept, &old)
		r.volumes.Add(kept, new(old))
		unlock, err := kept.Lock(context.Background())
		if err != nil {
			return err
		}
		defer unlock()
		old.Phase = state.Ready
		if err := kept.Save("move.keep", old); err != nil {
			return errors.Join(err, r.volumeOps.removeRecord("rollback.record", kept))
		}
	}
	return cmp.Or(os.Rename(from, d.VolumePath(old.ID)), d.SyncVolumes())
}
