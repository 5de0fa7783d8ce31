package room

import (
	"context"
	"slices"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/engine/live"
	"github.com/hostpath-csi/hostpath-csi/internal/engine/work"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/watchdog"
	"github.com/hostpath-csi/hostpath-csi/internal/records"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/disk"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// The driver admits nothing that would take a volume's headroom. But mkdir volumes and other programs write to a disk
// without asking, so each disk is watched. What follows from a look deletes no snapshot and no volume.

const (
	// fastestWrites, in bytes a second, gives the time in which workloads could take a disk's spare room.
	fastestWrites = 4 << 30
	// A disk's room is looked at again after that time, within these bounds.
	soonestLook, latestLook = 50 * time.Millisecond, time.Second
	// After measuring all volumes, the watch rests so many times as long: on a disk that is tight, and on any other.
	tightRest, usualRest = 20, 200
)

// untilTaken returns how soon workloads could have written some bytes.
func untilTaken(bytes int64) time.Duration {
	return time.Duration(bytes/(fastestWrites/1000)) * time.Millisecond
}

// roomWatch follows the room of one disk.
type roomWatch struct {
	keeper *Keeper
	disk   *disk.Disk
	room   *diskRoom
	// These describe the last measurement of all volumes.
	free  int64
	ended time.Time
	took  time.Duration
}

// Watch follows a disk's room until the engine closes.
func (k *Keeper) Watch(d *disk.Disk) {
	w := &roomWatch{keeper: k, disk: d, room: k.byDisk[d.Name]}
	for {
		select {
		case <-k.work.Context().Done():
			return
		case <-time.After(w.look(k.work.Context())):
		}
	}
}

// needsRoom reports whether a disk is so full that the bases of deltas must go.
func needsRoom(space disk.Space) bool {
	return space.Unclaimed().IsTight() || space.Free() <= space.Reserve() || space.Problem() != nil
}

// look returns how soon to look again.
func (w *roomWatch) look(ctx context.Context) time.Duration {
	if !w.keeper.volumes.HasAny(records.PromisedVolumes) {
		w.room.short.Store(nil)
		return latestLook
	}
	space, err := w.keeper.Space(ctx, w.disk, watchdog.ShortWait)
	if err != nil {
		return latestLook
	}
	space = space.Committed()
	isShort, rest := needsRoom(space), usualRest*w.took
	if isShort || w.room.short.Load() != nil {
		rest = tightRest * w.took
	}
	hasChanged := space.Free() != w.free || w.room.hasShrunk.Load()
	if space.Kept() > 0 && hasChanged && time.Since(w.ended) >= rest {
		if space, err = w.measureAll(ctx, space); err != nil {
			return latestLook
		}
	} else if space.Kept() > 0 && hasChanged && isShort {
		return soonestLook // The figures are too old to act on.
	}
	if needsRoom(space) {
		space = w.relieve(ctx, space)
	}
	w.report(space)
	if needsRoom(space) {
		return latestLook / 4
	}
	if space.Kept() == 0 && !w.keeper.volumes.HasAny(records.ReplicatedVolumes) {
		return latestLook
	}
	return min(max(untilTaken(space.AboveReserve()), soonestLook), latestLook)
}

func (w *roomWatch) measureAll(ctx context.Context, space disk.Space) (disk.Space, error) {
	if needsRoom(space) {
		w.disk.Reclaim(ctx, func(s disk.Space) bool { return !needsRoom(s.Committed()) })
	}
	// What has gone shares its blocks until the trash has been emptied.
	w.room.hasShrunk.Store(w.disk.HasTrash())
	began := time.Now()
	before, err := w.disk.Measure(watchdog.LongWait)
	if err != nil {
		return space, err
	}
	space, err = w.keeper.remeasure(ctx, space)
	before, space = before.Committed(), space.Committed()
	w.free, w.ended, w.took = space.Free(), time.Now(), time.Since(began)
	// What workloads have overwritten meanwhile may be missing from the free space, and still be in their headroom.
	return space.Freeing(0, max(before.Free()-space.Free(), 0)), err
}

// relieve protects the workloads on a disk that needs room, and returns its room afterwards.
func (w *roomWatch) relieve(ctx context.Context, space disk.Space) disk.Space {
	steps := []func(*live.Volume) bool{
		func(v *live.Volume) bool { return w.keeper.giveUpBases(v, keepLastMoment) },
		func(v *live.Volume) bool { return w.keeper.giveUpBases(v, keepLastMomentIfIdle) },
		func(v *live.Volume) bool {
			return space.Unclaimed().IsTight() && space.CanUnshare() && w.unshare(ctx, v)
		},
	}
	volumes := w.keeper.promisedIn(space)
	for _, step := range steps {
		for _, v := range volumes {
			if !step(v) {
				continue
			}
			after, err := w.measureAll(ctx, space)
			if err != nil {
				return space
			}
			if space = after; !needsRoom(space) {
				return space
			}
		}
	}
	return space
}

// unshare has a thick image take its headroom now, before others do. It reports whether it has.
func (w *roomWatch) unshare(ctx context.Context, v *live.Volume) (done bool) {
	rec := v.Record()
	d := w.keeper.disks.Named(rec.Disk)
	sharer := w.keeper.extentSharer(rec, d)
	if sharer == nil || !volume.IsThickImage(rec) || d.Headroom(rec.ID).Shared == 0 || rec.IsHome() && len(w.keeper.volumes.MomentsOf(rec).Finished()) > 0 {
		return false
	}
	ctx, end := v.BeginBackground(ctx)
	defer end()
	unlock, err := work.Promptly(v.LockRecord)(ctx)
	if err != nil {
		return false
	}
	// A copy of the volume would take this for a write.
	canBegin := v.Record().Phase == state.Ready && v.Record().Disk == rec.Disk && v.CheckUnpinned() == nil
	defer v.Pin()()
	unlock()
	if !canBegin {
		return false
	}
	path := w.keeper.backings.Path(rec)
	if err := w.keeper.copier.Changes().Of(rec.ID, path).Preserve(func() error { return sharer.Unshare(ctx, d, path) }); err != nil {
		return false // If the disk then lacks room, it reports that.
	}
	w.keeper.log.Warn("copied the blocks that a volume shared, because others are filling its disk", "name", rec.Name, "id", v.WholeID(), "disk", d.Name)
	return true
}

func (w *roomWatch) report(space disk.Space) {
	lack := space.Lack()
	// Without snapshots, what is lacking shows as Unallocated or DiskFull.
	if lack == 0 || !space.HasShared() && !w.keeper.hasSnapshotsIn(space) {
		w.room.short.Store(nil)
	} else if problem := space.ShortProblem(lack); w.room.short.Swap(problem) == nil {
		w.keeper.log.Warn(problem.Message)
	}
}

// hasSnapshotsIn reports whether some room holds a snapshot that has not been promised its size.
func (k *Keeper) hasSnapshotsIn(space disk.Space) bool {
	return slices.ContainsFunc(k.snapshots.All(), func(s *live.Snapshot) bool {
		return !s.Record().IsMoment() && s.Record().Reserved == 0 && k.IsIn(space, s.Record().Disk)
	})
}
