package snapshots

import (
	"cmp"
	"context"
	"slices"
	"strings"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/engine/live"
	"github.com/hostpath-csi/hostpath-csi/internal/engine/work"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/watchdog"
	"github.com/hostpath-csi/hostpath-csi/internal/records"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/disk"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/internal/volume/ident"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// Deleted are the snapshots that are kept for an undelete. Each stays Ready, as a deleted volume does. It keeps its room,
// releases its name, and is listed only here.
type Deleted struct {
	work        *work.Worker
	chores      *work.Chores
	store       *records.Store
	snapshots   *live.Snapshots
	disks       *disk.Set
	snapshotOps *Snapshots
}

// List returns the deleted snapshots after an ID, in the order of their IDs.
func (ds *Deleted) List(afterID string) (list []volume.DeletedSnapshot) {
	for _, s := range ds.snapshots.Under(records.DeletedSnapshots) {
		if rec := s.Record(); rec.Deleted != 0 && s.WholeID() > afterID {
			list = append(list, volume.DeletedSnapshot{Snapshot: volume.DescribeSnapshot(rec), At: time.Unix(0, rec.Deleted), KeptUntil: time.Unix(0, rec.KeepUntil)})
		}
	}
	slices.SortFunc(list, func(a, b volume.DeletedSnapshot) int { return strings.Compare(a.ID, b.ID) })
	return list
}

// findAny finds a snapshot by its whole ID, deleted or not.
func (ds *Deleted) findAny(id string) (*live.Snapshot, error) {
	local, _, _ := ident.Split(id)
	if s := ds.snapshots.ByID(local); s != nil && s.WholeID() == id {
		return s, nil
	}
	return nil, volume.ErrNotFound.Errorf("no deleted snapshot %q is kept: see \"hostpath-csi snapshot list --deleted\"", id)
}

var errSnapshotNotDeleted = volume.ErrPrecondition.Errorf("it is not deleted: see \"hostpath-csi snapshot list\"")

// Undelete brings a deleted snapshot back under a name, or if that is empty, under its old one.
func (ds *Deleted) Undelete(ctx context.Context, id, name string) (volume.Snapshot, error) {
	s, err := ds.findAny(id)
	if err != nil {
		return volume.Snapshot{}, err
	}
	name = cmp.Or(name, s.Record().Name)
	if err := volume.CheckName(name); err != nil {
		return volume.Snapshot{}, err
	}
	err = ds.work.Do(ctx, ds.snapshots.NameLock(name), func(ctx context.Context) error {
		unlock, err := s.Lock(ctx)
		if err != nil {
			return err
		}
		defer unlock()
		return ds.undelete(s, name)
	})
	return volume.DescribeSnapshot(s.Record()), volume.About("snapshot", s.Record().Name, err)
}

func (ds *Deleted) undelete(s *live.Snapshot, name string) error {
	rec := *s.Record()
	switch holder := ds.snapshots.ByName(name); {
	case rec.Phase != state.Ready:
		return volume.ErrPrecondition.Errorf("its purge has begun, so its data is no longer whole: use another snapshot or a backup")
	case rec.Deleted == 0 && rec.Name == name:
		return s.RewriteIfUncertain() // The answer to an earlier call may have been lost.
	case rec.Deleted == 0:
		return errSnapshotNotDeleted
	case holder != nil:
		return volume.ErrExists.Errorf("snapshot %s has the name %q now: give another with --as", holder.WholeID(), name)
	}
	// The disk's record log must hear of this, or a recovery would take the snapshot for deleted and purge it.
	if _, err := ds.disks.Usable(rec.Disk); err != nil {
		return err
	}
	rec.Name, rec.Deleted, rec.KeepUntil, rec.Amended = name, 0, 0, rec.Amended+1
	ds.chores.Succeed(rec.ID)
	return s.Save("snapshot.undelete", rec)
}

// Purge removes a deleted snapshot for good.
func (ds *Deleted) Purge(ctx context.Context, id string) error {
	s, err := ds.findAny(id)
	if err != nil {
		return err
	}
	return volume.About("snapshot", s.Record().Name, ds.work.Do(ctx, s.Lock, func(ctx context.Context) error {
		if s.Record().Deleted == 0 {
			return errSnapshotNotDeleted
		}
		return ds.snapshotOps.release(ctx, s, everyHold, state.Deleted)
	}))
}

// Expire purges the deleted snapshots of one disk whose time is up.
func (ds *Deleted) Expire(d *disk.Disk) {
	isDue := func(s *live.Snapshot) bool {
		rec, now := s.Record(), time.Now()
		return rec.Disk == d.Name && rec.Phase == state.Ready && rec.Deleted != 0 && now.UnixNano() > rec.KeepUntil &&
			s.Purge.IsAllowed() && !ds.store.SnapshotMayBeOutdated(rec)
	}
	for _, s := range ds.snapshots.Under(records.DeletedSnapshots) {
		if !isDue(s) || d.Usable(watchdog.ShortWait) != nil {
			continue
		}
		err := ds.work.Do(context.Background(), work.Promptly(s.Lock), func(ctx context.Context) error {
			if !isDue(s) {
				return nil
			}
			return ds.snapshotOps.release(ctx, s, everyHold, state.Expired) // Another home may have undeleted it meanwhile.
		})
		if err != nil && !s.IsRemoved() && !ds.work.IsStop(err) {
			s.Purge.Delay(work.RetryInterval)
			ds.snapshotOps.NoteUnremoved(s, err)
		}
	}
}
