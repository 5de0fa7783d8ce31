package volumes

import (
	"cmp"
	"context"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/hashicorp/go-hclog"

	"github.com/hostpath-csi/hostpath-csi/internal/engine/live"
	"github.com/hostpath-csi/hostpath-csi/internal/engine/work"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/watchdog"
	"github.com/hostpath-csi/hostpath-csi/internal/records"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/backing"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/disk"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// Deleted are the operations on volumes that are deleted, but whose storage is kept for an undelete. Such a volume's
// record stays Ready and keeps its room, but holds no name and is in no other list. A purge is an ordinary delete.
type Deleted struct {
	log         hclog.Logger
	work        *work.Worker
	chores      *work.Chores
	store       *records.Store
	volumes     *live.Volumes
	disks       *disk.Set
	backings    *backing.Node
	keepDeleted time.Duration
	remover     *Remover
}

// keptState is what this run has learnt of a deleted volume.
type keptState struct {
	purge  live.NotBefore
	failed atomic.Pointer[time.Time] // when a purge that nobody had asked for last failed
}

// keep is the last step of a delete that can be undone.
func (r *Remover) keep(v *live.Volume, keep time.Duration) error {
	rec := *v.Record()
	markKeptFor(v, &rec, keep)
	rec.Amend()
	return v.Save("delete.keep", rec)
}

// KeepsDeleted reports whether this node keeps deleted volumes for an undelete.
func (r *Remover) KeepsDeleted() bool { return r.keepDeleted > 0 }

// MarkKept makes rec that of a volume that is deleted now, and kept for the node's usual time.
func (r *Remover) MarkKept(v *live.Volume, rec *state.Volume) { markKeptFor(v, rec, r.keepDeleted) }

func markKeptFor(v *live.Volume, rec *state.Volume, keep time.Duration) {
	now := time.Now()
	rec.Deleted, rec.KeepUntil = now.UnixNano(), now.Add(keep).UnixNano()
	live.Attached[keptState](v).purge.Delay(keep)
}

var errNotDeleted = volume.ErrPrecondition.Errorf("it is not deleted: see \"hostpath-csi volume list\"")

// keptUntil honours the time that was promised at the delete, also if the driver has since been given a shorter one.
func (ds *Deleted) keptUntil(rec *state.Volume) time.Time {
	if configured := time.Unix(0, rec.Deleted).Add(ds.keepDeleted); configured.After(time.Unix(0, rec.KeepUntil)) {
		return configured
	}
	return time.Unix(0, rec.KeepUntil)
}

// List returns the deleted volumes after an ID, in the order of their IDs.
func (ds *Deleted) List(afterID string) []volume.Deleted {
	return ds.describe(ds.volumes.Under(records.DeletedVolumes), afterID)
}

// ListWithStandbys is List with the deleted volumes of which this node is only a standby.
func (ds *Deleted) ListWithStandbys(afterID string) []volume.Deleted {
	standbys := slices.DeleteFunc(ds.volumes.Under(records.ReplicatedVolumes), func(v *live.Volume) bool { return !v.Record().IsStandby() })
	return ds.describe(append(standbys, ds.volumes.Under(records.DeletedVolumes)...), afterID)
}

func (ds *Deleted) describe(volumes []*live.Volume, afterID string) (list []volume.Deleted) {
	for _, v := range volumes {
		if rec := v.Record(); rec.Deleted != 0 && v.WholeID() > afterID {
			list = append(list, volume.Deleted{
				Volume: ds.backings.Describe(rec), At: time.Unix(0, rec.Deleted), KeptUntil: ds.keptUntil(rec),
				Problem: cmp.Or(backing.Unconfirmed(rec), v.Problem()),
			})
		}
	}
	slices.SortFunc(list, func(a, b volume.Deleted) int { return strings.Compare(a.ID, b.ID) })
	return list
}

// Undelete makes a deleted volume an ordinary one again, under its old ID and under a name, or if that is empty,
// under its old one. It is one commit.
func (ds *Deleted) Undelete(ctx context.Context, id, name string) (volume.Volume, error) {
	v, err := ds.volumes.FindAny(id)
	if err != nil {
		return volume.Volume{}, err
	}
	name = cmp.Or(name, v.Record().Name)
	if err := volume.CheckName(name); err != nil {
		return volume.Volume{}, err
	}
	err = ds.work.Do(ctx, ds.volumes.NameLock(name), func(ctx context.Context) error {
		unlock, err := v.LockRecord(ctx)
		if err != nil {
			return err
		}
		defer unlock()
		return ds.undelete(v, name)
	})
	return ds.backings.Describe(v.Record()), volume.About("volume", v.Record().Name, err)
}

func (ds *Deleted) undelete(v *live.Volume, name string) error {
	rec := *v.Record()
	switch holder := ds.volumes.ByName(name); {
	case rec.IsStandby():
		return volume.RefuseStandby(&rec)
	case rec.Deleted == 0 && rec.Phase == state.Ready && rec.Name == name:
		return v.RewriteIfUncertain() // The answer to an earlier call may have been lost.
	case rec.Deleted == 0:
		return errNotDeleted
	case rec.Phase != state.Ready:
		return volume.ErrPrecondition.Errorf("its purge has begun, so its data is no longer whole: restore a snapshot or a backup")
	case holder != nil:
		return volume.ErrExists.Errorf("volume %s has the name %q now: give another with --as", holder.WholeID(), name)
	}
	// Its disk's record log must hear of this, or a recovery would take it for deleted and purge it.
	if _, err := ds.disks.Usable(rec.Disk); err != nil {
		return err
	}
	volume.SetName(&rec, name)
	if rec.Replica != nil {
		if err := ds.store.EnsureVerified(&rec); err != nil {
			return err
		}
		rec.SetHome(rec.Replica.Revive(time.Now().UnixNano()))
	}
	rec.Deleted, rec.KeepUntil, rec.LeftBy = 0, 0, ""
	rec.Amend()
	if err := v.Save("undelete.record", rec); err != nil {
		return err
	}
	live.Attached[keptState](v).failed.Store(nil)
	ds.chores.Succeed(rec.ID)
	if last := v.Problem(); last != nil && last.Reason == volume.DeleteFailed {
		v.SetProblem(nil)
		v.SetReplayed(false) // Whatever kept it from being purged is found again at its next use.
	}
	ds.volumes.Announce(v, live.NewSettings)
	return nil
}

// Purge removes a deleted volume for good.
func (ds *Deleted) Purge(ctx context.Context, id string) error {
	v, err := ds.volumes.FindAny(id)
	if err != nil {
		return err
	}
	return ds.volumes.ChangeRecord(ctx, v, func(ctx context.Context) error {
		if v.Record().Deleted == 0 {
			return errNotDeleted
		}
		return ds.remover.Delete(ctx, v, volume.ForGood)
	})
}

// purgeable returns the deleted volumes that the driver may purge unasked, oldest first.
func (ds *Deleted) purgeable(wanted func(*live.Volume, *state.Volume) bool) (list []*live.Volume) {
	for _, v := range ds.volumes.Under(records.DeletedVolumes) {
		rec := v.Record()
		if rec.Deleted == 0 || rec.Phase != state.Ready || rec.Unconfirmed || ds.store.MayBeOutdated(rec) || !wanted(v, rec) {
			continue
		}
		if failed := live.Attached[keptState](v).failed.Load(); failed == nil || time.Since(*failed) > work.RetryInterval {
			list = append(list, v)
		}
	}
	slices.SortFunc(list, func(a, b *live.Volume) int { return cmp.Compare(a.Record().Deleted, b.Record().Deleted) })
	return list
}

// purgeUnasked purges a volume if it is still wanted once its lock is held, and reports whether it is gone.
func (ds *Deleted) purgeUnasked(v *live.Volume, stillWanted func(*live.Volume, *state.Volume) bool) bool {
	var purged bool
	err := ds.work.Do(context.Background(), work.Promptly(v.LockRecord), func(ctx context.Context) error {
		if rec := v.Record(); rec.Deleted == 0 || rec.IsStandby() || !stillWanted(v, rec) {
			return nil
		}
		err := ds.remover.Delete(ctx, v, volume.ForGood)
		if purged = err == nil; !purged {
			live.Attached[keptState](v).failed.Store(new(time.Now()))
			v.SetProblem(volume.NewProblem(volume.DeleteFailed, "its purge failed, and will be retried: %v", err))
		}
		return err
	})
	if err != nil && !v.IsRemoved() && !ds.work.IsStop(err) {
		ds.chores.NoteUnremoved("a deleted volume whose time is up", v.Record().Name, v.Record().ID, v.Record().Disk, err)
	}
	return purged
}

// Expire purges the volumes of one disk whose time is up.
func (ds *Deleted) Expire(d *disk.Disk) {
	isDue := func(v *live.Volume, rec *state.Volume) bool {
		return rec.Disk == d.Name && time.Now().After(ds.keptUntil(rec)) && live.Attached[keptState](v).purge.IsAllowed()
	}
	for _, v := range ds.purgeable(isDue) {
		if d.Usable(watchdog.ShortWait) == nil && ds.purgeUnasked(v, isDue) {
			ds.log.Info("purged a deleted volume whose time was up", "name", v.Record().Name, "id", v.WholeID())
		}
	}
}
