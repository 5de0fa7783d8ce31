package snapshots

import (
	"context"

	"github.com/hostpath-csi/hostpath-csi/internal/engine/live"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/fspath"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// RepairCopy replaces a layer that is damaged, or any snapshot's data that is gone, with a copy from another home. The
// record stays meanwhile, since the copy may fail and an operator may yet put the data back. A layer is replaced where
// it is. Any other snapshot goes to the place that a new copy would have.
func (ss *Snapshots) RepairCopy(ctx context.Context, s *live.Snapshot, to state.Place, fill Fill) error {
	hasMoved, err := ss.copyAgain(ctx, s, to, fill)
	if hasMoved {
		if err := ss.DropSpare(ctx, s); err != nil {
			ss.NoteUnremoved(s, err)
		}
	}
	return err
}

func placeOf(rec *state.Snapshot) state.Place {
	return state.Place{Disk: rec.Disk, Layered: rec.Layered}
}

// copyAgain holds a pin and not the lock while it copies, since fill takes the locks of the volume and of other snapshots.
func (ss *Snapshots) copyAgain(ctx context.Context, s *live.Snapshot, to state.Place, fill Fill) (hasMoved bool, _ error) {
	unlock, err := s.Lock(ctx)
	if err != nil {
		return false, volume.IgnoreNotFound(err)
	}
	rec := *s.Record()
	defer s.Pin()()
	unlock()
	d, err := ss.disks.Usable(rec.Disk)
	if err != nil || rec.Phase != state.Ready {
		return false, err
	}
	defer func() { ss.CheckData(d, s) }()
	if rec.Layered {
		defer ss.TidyLayers(d)
		return false, ss.makeCopy(d, &rec, fill, replaceOld)
	}
	// A spare may be all that is left of the snapshot, and is for an operator to look at.
	if !fspath.IsAbsent(d.PathOf(&rec)) || rec.Spare.Disk != "" {
		return false, nil
	}
	toDisk, err := ss.disks.Usable(to.Disk)
	if err != nil {
		return false, err
	}
	from := placeOf(&rec)
	rec.Disk, rec.Layered = to.Disk, to.Layered
	if err := ss.makeCopy(toDisk, &rec, fill, keepOld); err != nil || to == from {
		return false, err
	}
	err = ss.work.Do(ctx, s.Lock, func(context.Context) error {
		moved := *s.Record()
		if placeOf(&moved) != from || moved.Spare.Disk != "" {
			return nil // Its data has been put back, and has gone along with its volume.
		}
		moved.Disk, moved.Layered, moved.Reserved, moved.Spare = to.Disk, to.Layered, 0, from
		return s.Save("repair.record", moved)
	})
	if err == nil {
		d = toDisk
	}
	return err == nil, err
}
