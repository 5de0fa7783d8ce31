package snapshots

import (
	"context"
	"slices"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/engine/live"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/fspath"
	"github.com/hostpath-csi/hostpath-csi/internal/records"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/disk"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/internal/volume/ident"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// Each home of a volume has a copy of each of its snapshots, under the same ID. The package replication decides what is
// copied or removed, and this file keeps the records.

// Locate tells whether this node has a snapshot, deleted or not, or a member of a group with an ID. If so, mayBeShared
// says whether other nodes may have it too.
func (ss *Snapshots) Locate(id string) (isHere, mayBeShared bool) {
	local, bornOn, _ := ident.Split(id)
	found := ss.snapshots.Under(records.GroupWithID(local))
	if s := ss.snapshots.ByID(local); s != nil {
		found = append(found, s)
	}
	for _, s := range found {
		if rec := s.Record(); rec.BornOn == bornOn && records.IsListed(rec.Phase) && !rec.IsMoment() {
			of := ss.volumes.RecordOf(rec.VolumeID)
			isHere, mayBeShared = true, mayBeShared || of == nil || of.Replica != nil || bornOn != ss.nodeKey
		}
	}
	return isHere, mayBeShared
}

// Fill makes the data of a snapshot's copy, durably, in the form that its record says.
type Fill func(rec *state.Snapshot, d *disk.Disk, path string) error

// AddCopy makes this node's copy of another home's snapshot, on the disk that rec names. After a failure or a crash it
// is removed, as any unfinished snapshot is.
func (ss *Snapshots) AddCopy(ctx context.Context, rec state.Snapshot, fill Fill) error {
	d, err := ss.disks.Usable(rec.Disk)
	if err != nil {
		return err
	}
	space, err := ss.room.Find(ctx, d, disk.Space.CheckHeadroom)
	if err != nil {
		return err
	}
	rec.Format, rec.Phase, rec.Reserved, rec.Holds = state.Format(), state.Creating, 0, rec.Maker.FirstHolds()
	// This node may have had a copy before, whose records must all count as earlier.
	rec.Revision = uint64(max(time.Now().UnixMilli(), 0))
	s := new(live.Snapshot)
	unlock, err := ss.insertCopy(ctx, s, &rec, space)
	if err != nil {
		return err
	}
	defer unlock()
	// An older state knows nothing of a copy that is already there. That may be the last one, and gives way only to a whole
	// one. So no intent is recorded, which a failure or a crash would have it removed for.
	isThere := !fspath.IsAbsent(d.PathOf(&rec))
	defer func() {
		switch {
		case s.Record().Phase == state.Ready:
		case isThere:
			_ = ss.store.Commit("copy.withdraw", s.Remove()) // Otherwise it holds its name until the next start.
		default:
			ss.abandon(s)
		}
	}()
	if !isThere {
		if err := s.Save("copy.intent", rec); err != nil {
			return err
		}
	}
	if err := ss.makeCopy(d, &rec, fill, replaceOld); err != nil {
		return err
	}
	rec.Phase = state.Ready
	return s.Save("copy.ready", rec)
}

// insertCopy names a copy after its ID if another snapshot of this node has its name.
func (ss *Snapshots) insertCopy(ctx context.Context, s *live.Snapshot, rec *state.Snapshot, space disk.Space) (unlock func(), _ error) {
	unlockName, err := ss.snapshots.NameLock(rec.Name)(ctx)
	if err != nil {
		return nil, err
	}
	defer unlockName()
	if ss.store.Has(rec.ID) {
		return nil, volume.ErrPending.Errorf("an earlier copy of snapshot %q is still being removed: try again", rec.Name)
	}
	if ss.snapshots.ByName(rec.Name) != nil {
		rec.Name = rec.ID
	}
	return ss.snapshots.Insert(s, *rec, space, false)
}

// AmendCopy takes the name, the owner and the time of a delete from another home's record, if that is the later.
func (ss *Snapshots) AmendCopy(ctx context.Context, theirs *state.Snapshot) error {
	s := ss.snapshots.ByID(theirs.ID)
	if s == nil || s.Record().Amended >= theirs.Amended {
		return nil
	}
	return ss.work.Do(ctx, ss.snapshots.NameLock(theirs.Name), func(ctx context.Context) error {
		unlock, err := s.Lock(ctx)
		if err != nil {
			return volume.IgnoreNotFound(err)
		}
		defer unlock()
		rec := *s.Record()
		if rec.Phase != state.Ready || rec.Amended >= theirs.Amended {
			return nil
		}
		if rec.Deleted != 0 {
			rec.Name = theirs.Name
			if ss.snapshots.ByName(rec.Name) != nil {
				rec.Name = rec.ID
			}
		}
		rec.Amended, rec.Owner, rec.Deleted, rec.KeepUntil = theirs.Amended, theirs.Owner, theirs.Deleted, theirs.KeepUntil
		return s.Save("copy.amend", rec)
	})
}

// RemoveCopy removes this node's copy of the snapshot with a UUID, whoever holds it.
func (ss *Snapshots) RemoveCopy(ctx context.Context, id string, why state.Removal) error {
	s := ss.snapshots.ByID(id)
	if s == nil || !slices.Contains([]state.Phase{state.Ready, state.Deleting}, s.Record().Phase) {
		return nil
	}
	return volume.IgnoreNotFound(ss.work.Do(ctx, s.Lock, func(ctx context.Context) error { return ss.release(ctx, s, everyHold, why) }))
}
