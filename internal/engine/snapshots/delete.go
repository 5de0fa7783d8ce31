package snapshots

import (
	"context"
	"slices"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/engine/live"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/durable"
	"github.com/hostpath-csi/hostpath-csi/internal/records"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/snapshotter"
	"github.com/hostpath-csi/hostpath-csi/internal/support/fault"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// Delete removes a snapshot, whoever holds it. It succeeds if there is none.
func (ss *Snapshots) Delete(ctx context.Context, id string) error {
	return ss.DeleteKeeping(ctx, id, volume.ForGood)
}

// DeleteKeeping is Delete, but keeps the snapshot for an undelete for some time.
func (ss *Snapshots) DeleteKeeping(ctx context.Context, id string, keep time.Duration) error {
	s, err := ss.snapshots.Find(id)
	if err == nil && s.Record().Group.ID != "" {
		return volume.ErrInvalid.Errorf("snapshot %q is part of the group snapshot %q, and cannot be deleted alone: delete the group, as with \"hostpath-csi snapshot delete --group\"", s.Record().Name, s.Record().Group.Name)
	}
	if err == nil {
		err = volume.About("snapshot", s.Record().Name, ss.work.Do(ctx, s.Lock, func(ctx context.Context) error {
			switch rec := s.Record(); {
			case rec.Deleted != 0:
				return s.RewriteIfUncertain() // This call has waited behind another.
			case keep != volume.ForGood && rec.Phase == state.Ready:
				return ss.keep(s, keep)
			}
			return ss.release(ctx, s, everyHold, state.Deleted)
		}))
	}
	return volume.IgnoreNotFound(err)
}

// keep is a delete that can be undone for some time. The snapshot's lock is held.
func (ss *Snapshots) keep(s *live.Snapshot, keep time.Duration) error {
	if err := ss.checkDeletable(s); err != nil {
		return err
	}
	rec, now := *s.Record(), time.Now()
	until := now.Add(keep)
	rec.Deleted, rec.KeepUntil, rec.Amended = now.UnixNano(), until.UnixNano(), rec.Amended+1
	s.Purge.Delay(keep)
	return s.Save("snapshot.keep", rec)
}

// ReleaseScheduled takes the schedule's hold off a snapshot, and removes the snapshot unless it has another.
func (ss *Snapshots) ReleaseScheduled(ctx context.Context, id string) error {
	s, err := ss.snapshots.Find(id)
	if err == nil {
		err = volume.About("snapshot", s.Record().Name, ss.work.Do(ctx, s.Lock, func(ctx context.Context) error {
			if s.Record().Deleted != 0 {
				return nil // A user has deleted it meanwhile, and can still undo that.
			}
			return ss.release(ctx, s, isScheduleHold, state.Expired)
		}))
	}
	return volume.IgnoreNotFound(err)
}

func everyHold(state.Hold) bool { return true }

func isScheduleHold(h state.Hold) bool { return h == state.ScheduleHold }

// release takes some holds off a locked snapshot, and removes it if none is left.
func (ss *Snapshots) release(ctx context.Context, s *live.Snapshot, isReleased func(state.Hold) bool, why state.Removal) error {
	if err := ss.checkDeletable(s); err != nil {
		return err
	}
	if err := ss.store.Commit("snapshot.delete.intent", releasing([]*live.Snapshot{s}, isReleased, why)...); err != nil {
		return err
	}
	return ss.destroy(ctx, s)
}

// DeleteWithVolume releases the snapshots of a schedule that ends with its volume. recordDelete commits the delete of
// the volume itself, and is called only if none of them is being read. They have a commit of their own, since one that
// fails may still have reached the disk, and the volume may then be kept after all.
func (ss *Snapshots) DeleteWithVolume(ctx context.Context, scheduled []*live.Snapshot, recordDelete func() error) error {
	scheduled, unlock, err := live.LockAll(ctx, scheduled)
	if err != nil {
		return err
	}
	defer unlock()
	for _, s := range scheduled {
		if err := s.CheckUnpinned(); err != nil {
			return volume.About("its scheduled snapshot", s.Record().Name, err)
		}
	}
	if err := recordDelete(); err != nil || len(scheduled) == 0 {
		return err
	}
	if err := ss.store.Commit("delete.snapshots", releasing(scheduled, isScheduleHold, state.Expired)...); err != nil {
		return err
	}
	for _, s := range scheduled {
		if err := ss.destroy(ctx, s); err != nil {
			ss.NoteUnremoved(s, err)
		}
	}
	return nil
}

// checkDeletable refuses the delete of a snapshot whose disk is absent, or that is still to be read.
func (ss *Snapshots) checkDeletable(s *live.Snapshot) error {
	rec := s.Record()
	if _, err := ss.disks.Usable(rec.Disk); err != nil {
		return err
	}
	if v := ss.volumes.RecordOf(rec.VolumeID); v != nil && volume.IsWrittenOver(v) && v.Deleted == 0 && (v.Intent.Snapshot == rec.ID || v.Intent.Replaced == rec.ID) {
		return volume.ErrPrecondition.Errorf("the revert of volume %q needs it: delete it again when that has ended", v.Name)
	}
	return s.CheckUnpinned()
}

// releasing returns the changes that take some holds off locked snapshots. One that is left with none becomes Deleting.
func releasing(snapshots []*live.Snapshot, isReleased func(state.Hold) bool, why state.Removal) (changes []records.Change) {
	for _, s := range snapshots {
		rec := *s.Record()
		if !records.IsListed(rec.Phase) {
			continue
		}
		if rec.Holds = slices.DeleteFunc(slices.Clone(rec.Holds), isReleased); len(rec.Holds) == 0 {
			rec.Phase, rec.Removal = state.Deleting, why
		}
		changes = append(changes, s.Put(rec))
	}
	return changes
}

// abandon removes a snapshot that never became Ready, now or else in a later round of the maintenance.
func (ss *Snapshots) abandon(s *live.Snapshot) {
	rec := *s.Record()
	rec.Phase = state.Abandoned
	if s.Save("snapshot.abandon", rec) != nil {
		s.Remember(rec)
	}
	if err := ss.destroy(ss.work.Context(), s); err != nil {
		ss.NoteUnremoved(s, err)
	}
}

// NoteUnremoved makes a problem of a snapshot that the driver has failed to remove.
func (ss *Snapshots) NoteUnremoved(s *live.Snapshot, err error) {
	ss.chores.NoteUnremoved("a snapshot that is no longer wanted", s.Record().Name, s.Record().ID, s.Record().Disk, err)
}

// destroy removes a snapshot's data, and then its record, unless it is still Ready. The data is named after the
// snapshot's UUID, so it is always ours.
func (ss *Snapshots) destroy(ctx context.Context, s *live.Snapshot) error {
	rec := s.Record()
	if rec.Phase == state.Ready {
		return nil
	}
	d, err := ss.disks.Usable(rec.Disk)
	if err != nil {
		return err
	}
	if err := s.PrepareRemoval(); err != nil {
		return err
	}
	if err := ss.dropSpare(ctx, s); err != nil {
		return err
	}
	if err := ss.deleteData(ctx, rec); err != nil {
		return err
	}
	if err := ss.store.Commit("snapshot.delete.record", s.Remove()); err != nil {
		return err
	}
	ss.chores.Succeed(rec.ID)
	ss.CheckData(d, s)
	return nil
}

func (ss *Snapshots) deleteData(ctx context.Context, rec *state.Snapshot) error {
	d, err := ss.disks.Usable(rec.Disk)
	if err != nil {
		return err
	}
	remove := func() error {
		return ss.snapshotters.For(snapshotter.OfSnapshot(rec), d).Delete(d, d.PathOf(rec))
	}
	if err := ss.ballast.Spend(func() error { return d.Write(ctx, remove) }); err != nil {
		return err
	}
	fault.Point("snapshot.delete.data")
	if err := durable.Sync(d.SnapshotsDir()); err != nil {
		return err
	}
	d.WakePurge()
	if rec.Layered {
		ss.work.Go(func() { ss.tidy(d, rec.VolumeID) })
	}
	ss.room.NoteRemoval(rec.Disk, rec.ID)
	return nil
}
