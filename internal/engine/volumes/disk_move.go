package volumes

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/google/uuid"

	"github.com/hostpath-csi/hostpath-csi/internal/copy/transfer"
	"github.com/hostpath-csi/hostpath-csi/internal/copy/tree"
	"github.com/hostpath-csi/hostpath-csi/internal/engine/live"
	"github.com/hostpath-csi/hostpath-csi/internal/engine/room"
	"github.com/hostpath-csi/hostpath-csi/internal/engine/work"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/fspath"
	"github.com/hostpath-csi/hostpath-csi/internal/records"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/backing"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/disk"
	"github.com/hostpath-csi/hostpath-csi/internal/support/fault"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// DiskMoves take an idle built-in volume to another disk of this node. The caller holds the volume's lock throughout.
//
// The intent names the disk whose copy is not the volume: the new disk while that is being filled, and after the one
// commit that switches, the old. So a start has only to remove what lies there.
type DiskMoves struct {
	chores   *work.Chores
	store    *records.Store
	volumes  *live.Volumes
	disks    *disk.Set
	backings *backing.Node
	room     *room.Keeper
	rules    *Rules
	storage  *Storage
	remover  *Remover
}

// Move fails with volume.ErrInUse unless the volume is idle. The volume must have an ownership.Home, by which the old
// disk's record log says that it has left.
func (m *DiskMoves) Move(ctx context.Context, v *live.Volume, diskName string) error {
	if _, err := m.disks.Candidates(diskName, ""); err != nil {
		return err
	}
	if err := m.check(ctx, v, diskName); err != nil {
		return err
	}
	oldDisk := v.Record().Disk
	if err := m.copy(ctx, v, diskName); err != nil {
		return errors.Join(transfer.Explain(err), m.end(ctx, v))
	}
	defer m.volumes.Announce(v, live.NewSettings)
	m.room.NoteRemoval(oldDisk, v.Record().ID)
	defer m.storage.Reallocate(ctx, v)
	return m.end(ctx, v)
}

func (m *DiskMoves) check(ctx context.Context, v *live.Volume, diskName string) error {
	rec := *v.Record()
	if rec.Intent.Kind == state.Move {
		return volume.ErrPrecondition.Errorf("an earlier move has left a copy on disk %q, which cannot be removed: bring that disk back, or start the driver without it", rec.Intent.Disk)
	} else if rec.Intent.Kind != "" {
		return volume.ErrPrecondition.Errorf("an earlier %s of it has not ended: see \"hostpath-csi doctor\", then move it again", rec.Intent.Kind)
	}
	d, err := m.disks.Usable(diskName)
	if err != nil {
		return err
	}
	plugin, err := v.Plugin()
	if err != nil {
		return err
	}
	rec.Disk = diskName
	if _, err := m.backings.PlanExisting(plugin, &rec); err != nil {
		return err
	}
	if len(rec.Replica.View.Homes) > 1 {
		if err := m.rules.CheckStandbysOn(&rec, rec.Kind, d); err != nil {
			return err
		}
	}
	if err := m.rules.CheckSchedule(&rec, rec.Kind); err != nil {
		return err
	}
	if !fspath.IsAbsent(d.VolumePath(rec.ID)) {
		return volume.ErrPrecondition.Errorf("%s is there already, without a record: move that away, then move the volume again", d.VolumePath(rec.ID))
	}
	if err := m.storage.CheckIdle(ctx, v); err != nil {
		return err
	}
	if v.AwaitUnpinned(ctx) != nil {
		return volume.ErrPrecondition.Errorf("%w by a copy", volume.ErrInUse)
	}
	return nil
}

func (m *DiskMoves) copy(ctx context.Context, v *live.Volume, diskName string) error {
	rec, d := *v.Record(), m.disks.Named(diskName)
	src, err := m.storage.Pin(v)
	if err != nil {
		return err
	}
	defer src.Close()
	src.Live = !rec.Enforced // Nothing can change it now, but its size is no bound.
	if _, err := m.room.Find(ctx, d, func(space disk.Space) error {
		return cmp.Or(space.Fits(records.Reservation(&rec), volume.IsThickImage(&rec)), src.CheckRoom(ctx, space))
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
	if err := m.storage.Fill(ctx, v, &moved, src, d.VolumePath(rec.ID)); err != nil {
		return err
	}
	if err := d.SyncVolumes(); err != nil {
		return err
	}
	fault.Point("move.copied")
	moved.Intent = state.Intent{Kind: state.Move, Disk: rec.Disk}
	if m.remover.KeepsDeleted() {
		moved.Intent.Replaced = uuid.NewString()
	}
	v.NoteReplaced()
	return v.Save("move.record", moved)
}

// end removes the copy that a move to another disk has left, if any. The volume's lock is held.
func (m *DiskMoves) end(ctx context.Context, v *live.Volume) error {
	if v.Record().Intent.Kind != state.Move {
		return nil
	}
	if err := m.volumes.EnsureDurable(v); err != nil {
		return err
	}
	rec := *v.Record()
	if m.disks.Named(rec.Intent.Disk) == nil { // That disk has been taken away, and its copy with it.
		return m.saveEnd(v, rec)
	}
	other := rec
	other.Disk = rec.Intent.Disk
	d, err := m.disks.Usable(other.Disk)
	if err := cmp.Or(err, volume.AsError(m.backings.Missing(&rec))); err != nil {
		return err
	}
	if rec.Intent.Replaced != "" {
		err = m.keepOldCopy(other, d, d.VolumePath(rec.ID))
	} else {
		verdict, _ := v.Backing().JudgeDelete(&other) // A built-in volume's entry is always ours.
		err = m.backings.Delete(ctx, "move", v.Backing(), &other, verdict)
	}
	if err := errors.Join(err, m.remover.snapshotOps.Moments().RemoveAll(&other)); err != nil {
		return fmt.Errorf("the copy that its move has left on disk %q could not be removed, which will be tried again: %w", d.Name, err)
	}
	return m.saveEnd(v, rec)
}

func (m *DiskMoves) saveEnd(v *live.Volume, rec state.Volume) error {
	m.chores.Succeed(rec.ID)
	rec.Intent = state.Intent{}
	return v.Save("move.end", rec)
}

// keepOldCopy makes a deleted volume, with an ID of its own, of what a move or a conversion has left at a path on a disk.
func (m *DiskMoves) keepOldCopy(old state.Volume, d *disk.Disk, from string) error {
	if fspath.IsAbsent(from) {
		return nil
	}
	old.Meta, old.ID, old.Phase, old.Replica = m.store.NewMeta(state.User), old.Intent.Replaced, state.Creating, nil
	old.LeftBy, old.Intent = old.Intent.Kind, state.Intent{}
	if m.volumes.ByID(old.ID) == nil {
		kept := m.volumes.New(&old)
		m.remover.MarkKept(kept, &old)
		m.volumes.Add(kept, new(old))
		unlock, err := kept.LockRecord(context.Background())
		if err != nil {
			return err
		}
		defer unlock()
		old.Phase = state.Ready
		if err := kept.Save("move.keep", old); err != nil {
			return errors.Join(err, m.remover.RemoveRecord("rollback.record", kept))
		}
	}
	if err := tree.Rename(from, d.VolumePath(old.ID), 0); err != nil {
		return err
	}
	return d.SyncVolumes()
}
