package engine

import (
	"cmp"
	"context"

	"github.com/hostpath-csi/hostpath-csi/internal/fspath"
	"github.com/hostpath-csi/hostpath-csi/internal/ident"
	"github.com/hostpath-csi/hostpath-csi/internal/ownership"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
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
	if !ident.IsUUID(kept.ID) || kept.Borrowed || volume.IsReservedName(kept.Plugin) {
		return volume.Volume{}, volume.ErrPrecondition.Errorf("it was a registered or static directory, which the driver never fills: restore its backup as a new volume")
	}
	if err := volume.CheckName(kept.Name); err != nil {
		return volume.Volume{}, err
	}
	if f := b.follower.Load(); f != nil {
		if err := (*f).CheckLost(caller, ident.Join(kept.ID, kept.BornOn)); err != nil {
			return volume.Volume{}, err
		}
	}
	return run(caller, b.work, b.volumes.NameLock(kept.Name), func(ctx context.Context) (none volume.Volume, _ error) {
		src, err := b.openBackup(ctx, backupID)
		if err != nil {
			return none, err
		}
		if holder := b.volumes.ByName(kept.Name); holder != nil && holder.Record().ID != kept.ID {
			return none, volume.ErrExists.Errorf("another volume has its name, %s: delete that one, or restore the backup as a new volume", holder.WholeID())
		}
		if v := b.volumes.ByID(kept.ID); v != nil {
			if err := b.dropLostRecord(ctx, v, &kept); err != nil {
				return none, err
			}
		}
		if err := b.checkNoStray(ctx, kept.ID); err != nil {
			return none, err
		}
		rec := begunHere(kept)
		rec.SetIntent(state.Intent{Kind: state.Restore})
		rec.Deleted, rec.KeepUntil, rec.Unconfirmed = 0, 0, false
		if kept.Replica != nil {
			rec.Arrived = max(rec.Arrived, kept.Replica.View.Term.Generation+1) // This node's clock may be behind.
		}
		if kept.Replica != nil || kept.BornOn != b.nodeKey {
			rec.SetHome(ownership.First(b.nodeKey, newToken(), rec.Arrived)) // So it looks for older copies on other nodes.
		}
		var o volume.Options
		if b.disks.Named(rec.Disk) != nil {
			o.Disk = rec.Disk
		}
		c := b.creationAs(rec, src)
		if err := b.volumeOps.locateNamesakes(ctx, volume.NameForPlugin(&rec), rec.Plugin); err != nil {
			return none, err
		}
		if err := b.volumeOps.make(ctx, c, volume.Spec{Name: rec.Name}, o); err != nil {
			return none, err
		}
		b.announceHomes(c.v)
		return b.backings.Describe(&c.rec), nil
	})
}

// dropLostRecord removes the record of a volume whose data is gone. It has a later size and later settings than the
// backup, so those go into kept.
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
	if !b.hasLostData(rec) {
		return volume.ErrExists.Errorf("this node has it, and a restore never overwrites a volume: restore the backup as a new one")
	}
	if mounts := b.attacher.Mounts(rec.ID); len(mounts) > 0 {
		return volume.ErrPrecondition.Errorf("its data is gone, but it is still mounted at %q: stop the workload, then try again", mounts[0])
	}
	kept.Bytes, kept.Requested, kept.Asked, kept.Mutable = rec.Bytes, rec.Requested, rec.Asked, rec.Mutable
	if err := b.volumeOps.removeRecord("restore.record", v); err != nil || b.disks.Named(rec.Disk) == nil {
		return err
	}
	// The tombstone that this has written would say that the volume was deleted, and so is not to be restored.
	return b.store.NoteArrival(b.disks.Named(rec.Disk), rec)
}

// CreateLike makes a new volume from a backup, with the plugin, the parameters and the size in the record that was kept
// with it. It gets no standbys, and goes to any disk if this node has none of that name.
func (b *Backups) CreateLike(ctx context.Context, kept *state.Volume, name, backupID string) (volume.Volume, error) {
	spec := volume.Spec{
		Name: name, Source: volume.Source{Snapshot: backupID}, Size: volume.Range{Min: cmp.Or(kept.Requested, kept.Bytes)},
		Access: volume.Access{Block: kept.Block, Filesystem: kept.Filesystem}, Parameters: volume.ParametersLike(kept),
	}
	if b.disks.Named(kept.Disk) != nil && !kept.Borrowed {
		spec.Parameters["disk"] = kept.Disk
	}
	return b.volumeOps.Create(ctx, spec)
}
