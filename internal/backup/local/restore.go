package local

import (
	"cmp"
	"context"
	"slices"

	"github.com/hostpath-csi/hostpath-csi/internal/copy/transfer"
	"github.com/hostpath-csi/hostpath-csi/internal/engine/live"
	"github.com/hostpath-csi/hostpath-csi/internal/engine/volumes"
	"github.com/hostpath-csi/hostpath-csi/internal/engine/work"
	"github.com/hostpath-csi/hostpath-csi/internal/replication/ownership"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/internal/volume/ident"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// Reinstate makes a lost volume again from a backup. saved is the volume's record from that backup: the volume gets the
// same ID, name and parameters, but no other home. The volume begins a new generation, which outranks any copy on a node
// that is down.
func (b *Storage) Reinstate(caller context.Context, saved state.Volume, backupID string) (volume.Volume, error) {
	if err := b.checkReinstatable(caller, &saved); err != nil {
		return volume.Volume{}, err
	}
	return work.Run(caller, b.work, b.volumes.NameLock(saved.Name), func(ctx context.Context) (made volume.Volume, _ error) {
		src, err := b.sources.OpenBackup(ctx, backupID)
		if err != nil {
			return made, err
		}
		if err := b.checkNameIsFree(&saved); err != nil {
			return made, err
		}
		if v := b.volumes.ByID(saved.ID); v != nil {
			if err := b.dropLostRecord(ctx, v, &saved); err != nil {
				return made, err
			}
		}
		if err := b.arrivals.CheckNoStray(ctx, saved.ID); err != nil {
			return made, err
		}
		err = volumes.GrowToFit(max(saved.Bytes, src.Content.Bytes), src.Backup(), func(size int64) (err error) {
			saved.Bytes = size
			rec, diskName := b.restoredRecord(saved)
			made, err = b.arrivals.Make(ctx, rec, src, diskName)
			return err
		})
		return made, err
	})
}

// restoredRecord returns the record of a volume that comes back, and its disk if this node has one of that name.
func (b *Storage) restoredRecord(saved state.Volume) (rec state.Volume, diskName string) {
	rec = volumes.ArrivingRecord(saved)
	rec.Intent = state.Intent{Kind: state.Restore}
	rec.Deleted, rec.KeepUntil, rec.Unconfirmed = 0, 0, false
	if saved.Replica != nil {
		rec.Arrived = max(rec.Arrived, saved.Replica.View.Term.Generation+1) // This node's clock may be behind.
	}
	if saved.Replica != nil || saved.BornOn != b.nodeKey {
		rec.SetHome(ownership.First(b.nodeKey, ownership.NewToken(), rec.Arrived)) // So it looks for older copies on other nodes.
	}
	if b.disks.Named(rec.Disk) != nil {
		diskName = rec.Disk
	}
	return rec, diskName
}

func (b *Storage) checkReinstatable(ctx context.Context, saved *state.Volume) error {
	if !ident.IsUUID(saved.ID) || saved.Borrowed || volume.IsReservedName(saved.Plugin) {
		return volume.ErrPrecondition.Errorf("it was a registered or static directory, which the driver never fills: restore its backup as a new volume")
	}
	if err := volume.CheckName(saved.Name); err != nil {
		return err
	}
	var term ownership.Term
	if saved.Replica != nil {
		term = saved.Replica.View.Term
	}
	return b.checkLost(ctx, saved.WholeID(), term)
}

func (b *Storage) checkNameIsFree(saved *state.Volume) error {
	if holder := b.volumes.ByName(saved.Name); holder != nil && holder.Record().ID != saved.ID {
		return nameTaken(holder.WholeID())
	}
	return nil
}

func nameTaken(holderID string) error {
	return volume.ErrExists.Errorf("another volume has its name, %s: delete that one, or restore the backup as a new volume", holderID)
}

// RestorePlan is the volumes that a dry run has accepted so far.
type RestorePlan []state.Volume

// PlanReinstate returns the refusal that Reinstate would give after the restores of a plan, or else adds to the plan. It
// changes nothing, and does not read the backup's data.
func (b *Storage) PlanReinstate(ctx context.Context, saved state.Volume, backup volume.Backup, plan *RestorePlan) error {
	if err := b.checkReinstatable(ctx, &saved); err != nil {
		return err
	}
	if err := b.checkNameIsFree(&saved); err != nil {
		return err
	}
	if i := slices.IndexFunc(*plan, func(other state.Volume) bool { return other.Name == saved.Name }); i >= 0 {
		return nameTaken(ident.Join((*plan)[i].ID, (*plan)[i].BornOn))
	}
	lost := b.volumes.RecordOf(saved.ID)
	if lost != nil && lost.Phase == state.Ready {
		if err := b.checkDataIsLost(lost); err != nil || b.disks.Named(lost.Disk) != nil {
			return err // Without an error, its record holds its name and its room.
		}
	} else if lost == nil {
		if err := b.arrivals.CheckNoStray(ctx, saved.ID); err != nil {
			return err
		}
	}
	rec, diskName := b.restoredRecord(saved)
	planned, err := b.arrivals.Plan(ctx, rec, transfer.FromBackup(backup, nil), diskName, *plan)
	if err == nil {
		*plan = append(*plan, planned)
	}
	return err
}

func (b *Storage) checkDataIsLost(rec *state.Volume) error {
	if !hasLostData(b.disks, b.backings, rec) {
		return volume.ErrExists.Errorf("this node has it, and a restore never overwrites a volume: restore the backup as a new one")
	}
	if mounts := b.attacher.Mounts(rec.ID); len(mounts) > 0 {
		return volume.ErrPrecondition.Errorf("its data is gone, but it is still mounted at %q: stop the workload, then try again", mounts[0])
	}
	return nil
}

// TakeSettings gives the record from a backup the size and the settings of the volume's last record, which are later.
func TakeSettings(saved, last *state.Volume) {
	saved.Bytes, saved.Requested, saved.Asked, saved.Mutable = last.Bytes, last.Requested, last.Asked, last.Mutable
	saved.Unused, saved.FirstUsed = last.Unused, last.FirstUsed
}

// dropLostRecord removes the record of a volume whose data is gone, after copying that record's settings into saved.
func (b *Storage) dropLostRecord(ctx context.Context, v *live.Volume, saved *state.Volume) error {
	unlock, err := v.LockRecord(ctx)
	if err != nil {
		return err
	}
	defer unlock()
	if v.Record().Phase != state.Ready {
		if err := b.volumeOps.Reconcile(ctx, v); !v.IsRemoved() {
			return cmp.Or(err, volume.ErrPending.Errorf("an earlier restore of it is still being cleared away: try again"))
		}
		return nil
	}
	rec := v.Record()
	if err := b.checkDataIsLost(rec); err != nil {
		return err
	}
	TakeSettings(saved, rec)
	if err := b.remover.RemoveRecord("restore.record", v); err != nil || b.disks.Named(rec.Disk) == nil {
		return err
	}
	// The tombstone that this has written would say that the volume was deleted, and so is not to be restored.
	return b.store.NoteArrival(b.disks.Named(rec.Disk), rec)
}

// CreateLike makes a new volume from a backup, with the plugin, the parameters and the size in saved, the record from
// that backup. The volume gets no standbys and no backup schedule, is larger if its files need that, and goes to any disk
// if this node has none with the recorded name.
func (b *Storage) CreateLike(ctx context.Context, saved *state.Volume, name string, backup volume.Backup) (made volume.Volume, err error) {
	spec := volume.Spec{
		Name: name, Source: volume.Source{Snapshot: backup.ID}, Size: volume.Range{Min: cmp.Or(saved.Requested, saved.Bytes)},
		Access: volume.Access{Block: saved.Block, Filesystem: saved.Filesystem}, Parameters: volume.ParametersLike(saved),
	}
	if b.disks.Named(saved.Disk) != nil && !saved.Borrowed {
		spec.Parameters["disk"] = saved.Disk
	}
	first := max(spec.Size.Min, backup.Content.Bytes)
	err = volumes.GrowToFit(first, backup, func(size int64) (err error) {
		if size > first {
			spec.Size.Min = size
		}
		made, err = b.volumeOps.Create(ctx, spec)
		return err
	})
	return made, err
}
