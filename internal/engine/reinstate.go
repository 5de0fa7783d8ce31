package engine

import (
	"cmp"
	"context"
	"errors"
	"slices"

	"github.com/hostpath-csi/hostpath-csi/internal/copy/transfer"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/fspath"
	"github.com/hostpath-csi/hostpath-csi/internal/records"
	"github.com/hostpath-csi/hostpath-csi/internal/replication/ownership"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/disk"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/internal/volume/ident"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// HasLostData reports whether this node has the record of a built-in volume, whose disk has nothing of it or is no
// longer among the node's. A disk that is merely absent may yet come back.
func (b *Backups) HasLostData(id string) bool {
	v, err := b.volumes.Find(id)
	return err == nil && !v.Record().IsStandby() && b.hasLostData(v.Record())
}

func (b *Backups) hasLostData(rec *state.Volume) bool {
	if !rec.Managed || rec.Phase != state.Ready || rec.Deleted != 0 || rec.Intent.Kind != "" {
		return false
	}
	if rec.IsStandby() {
		return b.lacksData(rec)
	}
	if b.disks.Named(rec.Disk) == nil {
		return true
	}
	d, err := b.disks.Usable(rec.Disk)
	return err == nil && fspath.IsAbsent(d.VolumePath(rec.ID)) && fspath.IsAbsent(d.MomentsPath(rec.ID))
}

// Reinstate makes a lost volume again from a backup, as the record that was kept with that describes it: with the same
// ID, name and parameters, but no other home. It begins a new generation, which outranks any copy on a node that is down.
func (b *Backups) Reinstate(caller context.Context, kept state.Volume, backupID string) (volume.Volume, error) {
	if err := b.checkReinstatable(caller, &kept); err != nil {
		return volume.Volume{}, err
	}
	return run(caller, b.work, b.volumes.NameLock(kept.Name), func(ctx context.Context) (made volume.Volume, _ error) {
		src, err := b.openBackup(ctx, backupID)
		if err != nil {
			return made, err
		}
		if err := b.checkNameIsFree(&kept); err != nil {
			return made, err
		}
		if v := b.volumes.ByID(kept.ID); v != nil {
			if err := b.dropLostRecord(ctx, v, &kept); err != nil {
				return made, err
			}
		}
		if err := b.checkNoStray(ctx, kept.ID); err != nil {
			return made, err
		}
		if err := b.volumeOps.locateNamesakes(ctx, volume.NameForPlugin(&kept), kept.Plugin); err != nil {
			return made, err
		}
		err = growToFit(max(kept.Bytes, src.Content.Bytes), src.Backup(), func(size int64) error {
			kept.Bytes = size
			c, o := b.reinstatement(kept, src)
			if err := b.volumeOps.make(ctx, c, volume.Spec{Name: kept.Name}, o); err != nil {
				return err
			}
			b.announceHomes(c.v)
			made = b.backings.Describe(&c.rec)
			return nil
		})
		return made, err
	})
}

// mostGrowths bounds the tries of growToFit. All but one double the size, so a disk's room usually ends them sooner.
const mostGrowths = 12

// growToFit runs restore with a size, and with larger ones for as long as a backup's files do not fit. They may take more
// than they did in their volume, since they lose shared blocks, compression and short holes.
func growToFit(size int64, backup volume.Backup, restore func(size int64) error) error {
	for growths := 0; ; growths++ {
		err := restore(size)
		if !errors.Is(err, volume.ErrOutOfRange) || backup.Content.Image || growths == mostGrowths {
			return err
		}
		if backup.Need > size {
			size = min(backup.Need, 2*size) // The estimate can be far too high.
		} else {
			size *= 2
		}
	}
}

// growFromBackup runs create, and if its source is the backup of a filesystem, makes that larger until the files fit. It
// does so only for a request that has no limit, and that asks for as much as the backup's volume had.
func growFromBackup(src *transfer.Source, asked volume.Range, create func() error) error {
	backup := src.Backup()
	least := backup.AsSnapshot().Bytes
	if backup.Need == 0 || asked.Max > 0 || asked.Min > 0 && asked.Min < least {
		return create()
	}
	return growToFit(max(asked.Min, src.Content.Bytes), backup, func(size int64) error {
		if size > asked.Min {
			src.Content.Bytes, src.Content.LeastBytes = size, least
		}
		return create()
	})
}

func (b *Backups) checkReinstatable(ctx context.Context, kept *state.Volume) error {
	if !ident.IsUUID(kept.ID) || kept.Borrowed || volume.IsReservedName(kept.Plugin) {
		return volume.ErrPrecondition.Errorf("it was a registered or static directory, which the driver never fills: restore its backup as a new volume")
	}
	if err := volume.CheckName(kept.Name); err != nil {
		return err
	}
	if f := b.follower.Load(); f != nil {
		return (*f).CheckLost(ctx, ident.Join(kept.ID, kept.BornOn))
	}
	return nil
}

func (b *Backups) checkNameIsFree(kept *state.Volume) error {
	if holder := b.volumes.ByName(kept.Name); holder != nil && holder.Record().ID != kept.ID {
		return nameTaken(holder.WholeID())
	}
	return nil
}

func nameTaken(holderID string) error {
	return volume.ErrExists.Errorf("another volume has its name, %s: delete that one, or restore the backup as a new volume", holderID)
}

// reinstatement returns the creation that brings a volume back, and its choice of a disk.
func (b *Backups) reinstatement(kept state.Volume, src *transfer.Source) (_ *creation, o volume.Options) {
	rec := begunHere(kept)
	rec.Intent = state.Intent{Kind: state.Restore}
	rec.Deleted, rec.KeepUntil, rec.Unconfirmed = 0, 0, false
	if kept.Replica != nil {
		rec.Arrived = max(rec.Arrived, kept.Replica.View.Term.Generation+1) // This node's clock may be behind.
	}
	if kept.Replica != nil || kept.BornOn != b.nodeKey {
		rec.SetHome(ownership.First(b.nodeKey, newToken(), rec.Arrived)) // So it looks for older copies on other nodes.
	}
	if b.disks.Named(rec.Disk) != nil {
		o.Disk = rec.Disk
	}
	return b.creationAs(rec, src), o
}

// RestorePlan is the volumes that a dry run has accepted so far.
type RestorePlan []state.Volume

// PlanReinstate returns the refusal that Reinstate would give after the restores of a plan, or else adds to the plan. It
// changes nothing, and does not read the backup's data.
func (b *Backups) PlanReinstate(ctx context.Context, kept state.Volume, backup volume.Backup, plan *RestorePlan) error {
	if err := b.checkReinstatable(ctx, &kept); err != nil {
		return err
	}
	if err := b.checkNameIsFree(&kept); err != nil {
		return err
	}
	if i := slices.IndexFunc(*plan, func(other state.Volume) bool { return other.Name == kept.Name }); i >= 0 {
		return nameTaken(ident.Join((*plan)[i].ID, (*plan)[i].BornOn))
	}
	lost := b.volumeRecord(kept.ID)
	if lost != nil && lost.Phase == state.Ready {
		if err := b.checkDataIsLost(lost); err != nil || b.disks.Named(lost.Disk) != nil {
			return err // Without an error, its record holds its name and its room.
		}
	} else if lost == nil {
		if err := b.checkNoStray(ctx, kept.ID); err != nil {
			return err
		}
	}
	c, o := b.reinstatement(kept, transfer.FromBackup(backup, nil))
	err := c.chooseDisk(ctx, volume.Spec{Name: kept.Name}, o, func(space disk.Space) error {
		bytes := records.Reservation(&c.rec)
		for _, other := range *plan {
			if b.room.isIn(space, other.Disk) {
				bytes += records.Reservation(&other)
			}
		}
		return space.Fits(bytes, volume.IsThick(c.plan))
	})
	if c.claim.end(); err == nil {
		*plan = append(*plan, c.rec)
	}
	return err
}

func (b *Backups) checkDataIsLost(rec *state.Volume) error {
	if !b.hasLostData(rec) {
		return volume.ErrExists.Errorf("this node has it, and a restore never overwrites a volume: restore the backup as a new one")
	}
	if mounts := b.attacher.Mounts(rec.ID); len(mounts) > 0 {
		return volume.ErrPrecondition.Errorf("its data is gone, but it is still mounted at %q: stop the workload, then try again", mounts[0])
	}
	return nil
}

// TakeSettings gives the record from a backup the size and the settings of the volume's last record, which are later.
func TakeSettings(kept, last *state.Volume) {
	kept.Bytes, kept.Requested, kept.Asked, kept.Mutable = last.Bytes, last.Requested, last.Asked, last.Mutable
	kept.Unused, kept.FirstUsed = last.Unused, last.FirstUsed
}

// dropLostRecord removes the record of a volume whose data is gone, after kept has taken its settings.
func (b *Backups) dropLostRecord(ctx context.Context, v *liveVolume, kept *state.Volume) error {
	unlock, err := v.Lock(ctx)
	if err != nil {
		return err
	}
	defer unlock()
	if v.Record().Phase != state.Ready {
		if err := b.volumeOps.reconcile(ctx, v); !v.IsRemoved() {
			return cmp.Or(err, volume.ErrPending.Errorf("an earlier restore of it is still being cleared away: try again"))
		}
		return nil
	}
	rec := v.Record()
	if err := b.checkDataIsLost(rec); err != nil {
		return err
	}
	TakeSettings(kept, rec)
	if err := b.volumeOps.removeRecord("restore.record", v); err != nil || b.disks.Named(rec.Disk) == nil {
		return err
	}
	// The tombstone that this has written would say that the volume was deleted, and so is not to be restored.
	return b.store.NoteArrival(b.disks.Named(rec.Disk), rec)
}

// CreateLike makes a new volume from a backup, with the plugin, the parameters and the size in the record that was kept
// with it. It gets no standbys and no backup schedule, is larger if its files need that, and goes
// to any disk if this node has none of that name.
func (b *Backups) CreateLike(ctx context.Context, kept *state.Volume, name string, backup volume.Backup) (made volume.Volume, err error) {
	spec := volume.Spec{
		Name: name, Source: volume.Source{Snapshot: backup.ID}, Size: volume.Range{Min: cmp.Or(kept.Requested, kept.Bytes)},
		Access: volume.Access{Block: kept.Block, Filesystem: kept.Filesystem}, Parameters: volume.ParametersLike(kept),
	}
	if b.disks.Named(kept.Disk) != nil && !kept.Borrowed {
		spec.Parameters["disk"] = kept.Disk
	}
	first := max(spec.Size.Min, backup.Content.Bytes)
	err = growToFit(first, backup, func(size int64) (err error) {
		if size > first {
			spec.Size.Min = size
		}
		made, err = b.volumeOps.Create(ctx, spec)
		return err
	})
	return made, err
}
