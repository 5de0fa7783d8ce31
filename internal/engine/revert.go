package engine

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/hostpath-csi/hostpath-csi/internal/copy/transfer"
	"github.com/hostpath-csi/hostpath-csi/internal/copy/tree"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/filesystem"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/fspath"
	"github.com/hostpath-csi/hostpath-csi/internal/records"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/backing"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/disk"
	"github.com/hostpath-csi/hostpath-csi/internal/support/fault"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// Reverts put a snapshot's content back into its volume. What is there is snapshotted first, and then the intent is
// recorded. From there the two kinds of storage differ:
//
//   - A built-in volume's new content is made beside it, in a stage, and the two are exchanged in one step. After a
//     crash it has the old content or the new, and only the stage is left to remove.
//   - A plugin's storage can only be written over. Until that has ended the volume cannot be used, and after a crash
//     it is begun again. If the snapshot cannot be put there, the old content is put back.
//
// A user who discards the old content needs no room: no snapshot is taken, and a built-in volume is written over too
// if there is no room for a stage.
type Reverts struct {
	*parts
	volumeOps *Volumes
}

var errMayBeOutdated = volume.ErrPrecondition.Errorf("its revert has not ended, and is finished only if its disk is there at the start: restart the driver")

// isWrittenOver reports whether a revert of the volume writes over its storage, or has begun to.
func isWrittenOver(rec *state.Volume) bool { return !rec.Managed || rec.Intent.InPlace }

// Revert gives an idle volume the content of one of its snapshots. It returns the snapshot of what that has replaced,
// which is zero if the volume's data was gone, or is to be discarded.
func (r *Reverts) Revert(ctx context.Context, id, snapshotID string, discard bool) (volume.Snapshot, error) {
	v, err := r.volumes.Find(id)
	if err != nil {
		return volume.Snapshot{}, err
	}
	replaced, err := run(ctx, r.work, v.Lock, func(ctx context.Context) (volume.Snapshot, error) { return r.revert(ctx, v, snapshotID, discard) })
	if errors.Is(err, volume.ErrNoRoom) && !discard {
		err = fmt.Errorf("%w; or revert it with --discard-current, which needs no room, and loses what it holds now", err)
	}
	return replaced, volume.About("volume", v.Record().Name, err)
}

func (r *Reverts) revert(ctx context.Context, v *liveVolume, snapshotID string, discard bool) (replaced volume.Snapshot, _ error) {
	if err := cmp.Or(v.backing.Refusal(v.Record(), backing.Revert), volume.RefuseStandby(v.Record()), r.checkSnapshot(v, snapshotID)); err != nil {
		return replaced, err
	}
	src, err := r.volumeOps.sources.pinSnapshot(ctx, snapshotID)
	if err != nil {
		return replaced, err
	}
	defer src.Close()
	if err := r.checkIdle(ctx, v); err != nil {
		return replaced, err
	}
	v.touch()
	defer r.announceHomes(v)
	old, err := r.keepPresent(ctx, v, discard)
	if err != nil {
		return replaced, err
	}
	defer r.keepRoom(v)()
	wasHalfWritten := isWrittenOver(v.Record()) && v.Record().Intent.Kind == state.Revert
	err = r.begin(ctx, v, src, old, wasHalfWritten)
	if err == nil && !isWrittenOver(v.Record()) {
		if err = r.exchange(ctx, v, src); err != nil {
			err = errors.Join(transfer.Explain(err), r.resume(ctx, v))
		}
	}
	if errors.Is(err, volume.ErrNoRoom) && discard && !fspath.IsAbsent(r.backings.Path(v.Record())) && v.Record().Intent.Kind == "" {
		err = r.begin(ctx, v, src, old, true)
	}
	if err != nil {
		// The volume is as it was. Each further try would add a snapshot of it, on a disk that may be short of room.
		if old != nil && !wasHalfWritten && v.RewriteIfUncertain() == nil {
			_ = r.volumeOps.snapshotOps.Delete(ctx, old.WholeID())
		}
		return replaced, fmt.Errorf("it was not reverted: %w", err)
	}
	if old != nil {
		replaced = volume.DescribeSnapshot(old.Record())
	}
	if isWrittenOver(v.Record()) {
		return replaced, r.overwrite(ctx, v)
	}
	if err := r.resume(ctx, v); err != nil {
		return replaced, fmt.Errorf("it has been reverted, but %w", err)
	}
	return replaced, nil
}

// keepRoom keeps the room that a thick image's old content frees for its new content, until the result is called.
func (r *Reverts) keepRoom(v *liveVolume) (release func()) {
	rec := v.Record()
	if !rec.Managed || !isThick(rec) || !r.disks.Named(rec.Disk).MayShare() {
		return func() {}
	}
	return r.disks.Named(rec.Disk).ClaimHeadroom(rec.ID, mostHeadroom(rec))
}

// begin finds the room for the new content, and records the intent. old is the snapshot of the old content, or nil.
// With inPlace, the new content is to take the room of the old.
func (r *Reverts) begin(ctx context.Context, v *liveVolume, src *transfer.Source, old *liveSnapshot, inPlace bool) error {
	rec := *v.Record()
	if err := r.findRoom(ctx, &rec, src, inPlace); err != nil {
		return err
	}
	intent := state.Intent{Kind: state.Revert, Snapshot: src.Storage.ID, InPlace: inPlace && rec.Managed}
	if old != nil {
		intent.Replaced = old.Record().ID
	}
	// The snapshot may be from before an expansion. To grow a filesystem that has its size already changes nothing.
	rec.Intent = intent
	if rec.Filesystem != "" {
		rec.FilesystemBytes = min(rec.FilesystemBytes, src.Content.FilesystemBytes)
	}
	return v.Save("revert.intent", rec)
}

// findRoom refuses a revert whose copy of the snapshot would not fit. One that shares its blocks takes no room.
func (r *Reverts) findRoom(ctx context.Context, rec *state.Volume, src *transfer.Source, inPlace bool) error {
	d := r.backings.DiskTakenBy(rec)
	if rec.Managed {
		d = r.disks.Named(rec.Disk) // Even a thick image's new content lies beside it at first.
	}
	if d == nil || d.CanShare(src.Storage.Path) {
		return nil
	}
	if !inPlace {
		_, err := r.room.find(ctx, d, func(space disk.Space) error { return src.CheckRoom(ctx, space.For(rec.ID)) })
		return err
	}
	// The old content is given up only if the new will then fit. That may take the reserve.
	needed, err := src.Measure(ctx)
	if err != nil {
		return err
	}
	present, err := r.room.sharingOf(ctx, d, r.backings.Path(rec), rec.Kind)
	if err != nil {
		return err
	}
	_, err = r.room.find(ctx, d, func(space disk.Space) error {
		if lack := needed - present.Own() - space.Free(); lack > 0 {
			return volume.ErrNoRoom.Errorf("the snapshot holds more than the volume does now, and %s has no room for the rest: %s, or export the snapshot", space, space.Remedy(lack+volume.MiB))
		}
		return nil
	})
	return err
}

// checkSnapshot refuses a snapshot that is not of the volume as it is now.
func (r *Reverts) checkSnapshot(v *liveVolume, snapshotID string) error {
	const fix = "choose one from \"hostpath-csi snapshot list VOLUME\", or make a new volume of it with \"hostpath-csi volume create --from\""
	s, err := r.snapshots.Find(snapshotID)
	if errors.Is(err, volume.ErrUnavailable) {
		return volume.ErrInvalid.Errorf("snapshot %s is of another volume, or is on a node that is no longer one of its homes: %s", snapshotID, fix)
	} else if err != nil {
		return err
	}
	rec, snapshot := v.Record(), s.Record()
	switch of := volume.DescribeSnapshot(snapshot).VolumeID; {
	case of != v.WholeID():
		return volume.ErrInvalid.Errorf("snapshot %q is of another volume, %s: %s", snapshot.Name, of, fix)
	case (snapshot.Kind == state.Directory) != (rec.Kind == state.Directory) || snapshot.Filesystem != rec.Filesystem:
		return volume.ErrInvalid.Errorf("snapshot %q is of another kind of storage than the volume has now: %s", snapshot.Name, fix)
	}
	return nil
}

// checkIdle makes sure that the storage is the volume's own, and that nothing uses it.
func (r *Reverts) checkIdle(ctx context.Context, v *liveVolume) error {
	rec := v.Record()
	switch mounts := r.attacher.Mounts(rec.ID); {
	case rec.Deleted != 0:
		return records.ErrKept
	case rec.Phase != state.Ready:
		return errBeingDeleted
	case rec.Intent.Kind == state.Expand:
		return volume.ErrPrecondition.Errorf("its expansion has not ended: expand it again, then revert it")
	case isWrittenOver(rec) && r.store.MayBeOutdated(rec):
		return errMayBeOutdated
	case len(mounts) > 0:
		return volume.ErrPrecondition.Errorf("it is still mounted at %q: stop the workload, then revert it again", mounts[0])
	case r.awaitUnpinned(ctx, v) != nil:
		return volume.ErrPrecondition.Errorf("it is being copied: revert it again when the snapshot, clone or export has ended")
	}
	if _, err := pluginOf(v); err != nil {
		return err
	}
	// A built-in volume needs no replay, so a revert also brings back one whose data is gone or damaged.
	err := cmp.Or(volume.AsError(backing.Unconfirmed(rec)), r.ensureAgreed(v))
	if err == nil && rec.Managed {
		err = r.removeStage(ctx, v)
	} else if err == nil {
		err = r.volumeOps.replayer.locate(ctx, v)
	}
	if err != nil {
		return err
	}
	// A plugin's directory is emptied in place, which a mount would stop half way.
	if rec = v.Record(); !rec.Managed && rec.Kind == state.Directory {
		if inner := filesystem.MountUnder(rec.RealPath); inner != "" {
			return volume.ErrPrecondition.Errorf("something is mounted inside it, at %q: unmount that, then revert it again", inner)
		}
	}
	return r.release(ctx, v)
}

// release has the attacher search for users as for storage that no trash protects.
func (p *parts) release(ctx context.Context, v *liveVolume) error {
	s := p.backings.Storage(v.Record())
	if s.External = true; fspath.IsAbsent(s.Path) {
		s.Path = ""
	}
	return p.attacher.Release(ctx, s)
}

// keepPresent returns a snapshot of what a volume holds now, or nil if its data is gone or is to be discarded.
func (r *Reverts) keepPresent(ctx context.Context, v *liveVolume, discard bool) (*liveSnapshot, error) {
	switch rec := v.Record(); {
	case isWrittenOver(rec) && rec.Intent.Kind == state.Revert:
		return r.snapshots.ByID(rec.Intent.Replaced), nil // An earlier revert has failed, and left it half written.
	case discard, rec.Managed && fspath.IsAbsent(r.backings.Path(rec)):
		return nil, nil
	}
	src, err := r.volumeOps.sources.pinLocked(v)
	if err != nil {
		return nil, err
	}
	defer src.Close()
	c := &capture{Snapshots: r.volumeOps.snapshotOps, source: src}
	if err := c.keep(ctx, timedName(v.Record().Name, "-before-revert"), state.Reversion); err != nil {
		return nil, fmt.Errorf("it was not reverted, because what it holds now could not be kept as a snapshot: %w", err)
	}
	return c.s, nil
}

// resume ends the revert that a located volume's record tells of, if any. Its lock is held.
func (r *Reverts) resume(ctx context.Context, v *liveVolume) error {
	switch rec := v.Record(); {
	case rec.Intent.Kind != state.Revert:
		return nil
	case isWrittenOver(rec) && r.store.MayBeOutdated(rec):
		return errMayBeOutdated
	case isWrittenOver(rec):
		if err := r.overwrite(ctx, v); v.Record().Intent.Kind == state.Revert {
			return err
		} else if err != nil {
			r.log.Error("an interrupted revert was undone", "name", rec.Name, "id", v.WholeID(), "error", err)
		}
		return nil
	}
	if err := r.removeStage(ctx, v); err != nil {
		return err
	}
	return r.end(ctx, v)
}

// refill gives a thick image its blocks again, once the old content has freed them.
func (r *Reverts) refill(ctx context.Context, v *liveVolume) {
	if d := r.disks.Named(v.Record().Disk); r.unallocated(v.Record()) > 0 {
		d.AwaitFreed(ctx, func(s disk.Space) bool { return s.For(v.Record().ID).AboveReserve() >= r.unallocated(v.Record()) })
	}
	r.volumeOps.reallocate(ctx, v)
}

func (r *Reverts) end(ctx context.Context, v *liveVolume) error {
	rec := *v.Record()
	rec.Intent = state.Intent{}
	// What was wrong may have been the old content's fault.
	rec.MountFailure, rec.GrowthFailure = "", ""
	if err := v.Save("revert.record", rec); err != nil {
		return err
	}
	v.lastProblem.Store(nil)
	v.usage.Store(nil)
	r.refill(ctx, v)
	return nil
}

// overwrite ends a revert that writes over the storage with the new content, or else with the old and an error.
func (r *Reverts) overwrite(ctx context.Context, v *liveVolume) error {
	intent := v.Record().Intent
	failure := r.writeOver(ctx, v, intent.Snapshot)
	if ctx.Err() != nil {
		return errClosing
	}
	if failure != nil && intent.Replaced == "" {
		problem := volume.NewProblem(volume.RevertFailed, "its revert failed (%v), and its old content has been discarded: the snapshot is safe; remove the cause, and its next use tries again", failure)
		v.lastProblem.Store(problem)
		return volume.AsError(problem)
	}
	if failure != nil {
		if err := r.writeOver(ctx, v, intent.Replaced); err != nil {
			problem := volume.NewProblem(volume.RevertFailed, "its revert failed (%v), and so did putting the old content back (%v): both are safe in its snapshots; remove the cause, and its next use tries again", failure, err)
			v.lastProblem.Store(problem)
			return volume.AsError(problem)
		}
		failure = fmt.Errorf("it was not reverted: %w", failure)
	}
	return errors.Join(failure, r.end(ctx, v))
}

// writeOver replaces all that a directory, an image or a device holds with a snapshot's content, durably.
func (r *Reverts) writeOver(ctx context.Context, v *liveVolume, snapshotID string) error {
	rec := v.Record()
	s := r.snapshots.ByID(snapshotID)
	if s == nil {
		return volume.NotFound("snapshot", snapshotID)
	}
	src, err := r.volumeOps.sources.pinSnapshot(ctx, s.WholeID())
	if err != nil {
		return err
	}
	defer src.Close()
	if err := r.release(ctx, v); err != nil {
		return err
	}
	path := r.backings.Path(rec)
	fault.Point("revert.overwrite.before")
	defer fault.Point("revert.overwrite.after")
	if rec.Kind != state.Directory {
		if err := r.copier.Overwrite(ctx, src, path); err != nil {
			return err
		}
		return r.backings.Sync(rec, backing.ItsRoot)
	}
	if err := tree.Clear(ctx, path); err != nil {
		return err
	}
	fault.Point("revert.overwrite.cleared")
	if d := r.backings.DiskTakenBy(rec); d != nil {
		d.NoteRemoval()
		d.Settle(ctx, func(s disk.Space) bool { return s.Free() > src.Content.Bytes })
	}
	// No limit or reserve may stop this copy, since the volume has nothing else by now.
	fill := func() error { return r.copier.CopyTree(ctx, src, path, tree.Options{}) }
	if !hasQuota(rec) {
		err = fill()
	} else {
		rec = new(*rec)
		req := r.backings.Request(rec, rec.Asked)
		req.First = true // This sets the limit exactly, and so can lower it again.
		if err = r.fillQuota(ctx, v, rec, req, src, fill); err == nil {
			v.Remember(*rec) // The end of the revert saves its new excess.
		}
	}
	if err != nil {
		return err
	}
	return r.backings.Sync(rec, backing.ItsTree)
}
