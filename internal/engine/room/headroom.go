package room

import (
	"context"
	"errors"
	"io/fs"
	"sync/atomic"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/engine/live"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/watchdog"
	"github.com/hostpath-csi/hostpath-csi/internal/records"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/disk"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/snapshotter"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// slowMeasurement is how long the measurement of a volume may take and still be repeated when the room is ample.
const slowMeasurement = 50 * time.Millisecond

// measurement is what the last measurement of a volume has shown.
type measurement struct{ wasSlow atomic.Bool }

// headroomOf returns a volume's headroom as it is, and as it would be after a snapshot that shares its blocks.
func (k *Keeper) headroomOf(ctx context.Context, rec *state.Volume, d *disk.Disk) (now, shared disk.Headroom, _ error) {
	path := k.backings.Path(rec)
	switch {
	case rec.Phase != state.Ready:
		return now, now, nil
	case rec.HasOnlyMoments():
		now = k.headroomOfStandby(ctx, rec, d)
		return now, now, nil
	}
	blocks, err := k.Blocks(ctx, d, path, snapshotter.OfVolume(rec))
	if errors.Is(err, fs.ErrNotExist) {
		return now, now, nil // Its health says that its data is gone.
	} else if err != nil {
		return mostHeadroom(rec), mostHeadroom(rec), err
	}
	rest := max(rec.Bytes+rec.ExcessBytes-blocks.Shared-blocks.Own(), 0)
	now, shared = headroomFor(rec, blocks.Shared, rest), headroomFor(rec, blocks.Shareable, rest)
	if blocks.IsCopiedOnWrite && !rec.Thin {
		// It is from an earlier release, or from a copy of the data directory. This covers one overwrite of all of it.
		// No amount covers every case, since btrfs keeps the whole of an extent while any part of that is in use.
		return shared, shared, nil
	}
	// The bases of an idle volume go at its next mount if their headroom is lacking. So until then they hold up nobody.
	if space, err := d.Measure(watchdog.LongWait); err == nil && rec.IsHome() && !k.volumes.IsMounted(rec) && space.Committed().For(rec.ID).With(now).IsTight() {
		now = headroomFor(rec, k.sharedWithHistory(ctx, rec, d, blocks.Shared), rest)
	}
	return now, shared, nil
}

// headroomFor returns the headroom of a volume that shares some bytes, and has no blocks for some more.
func headroomFor(rec *state.Volume, shared, rest int64) disk.Headroom {
	switch {
	case rec.Thin:
		return disk.Headroom{Thin: shared + rest}
	case rec.Kind == state.Directory || rec.HasOnlyMoments():
		return disk.Headroom{Shared: shared, Unused: rest}
	}
	return disk.Headroom{Shared: shared, Holes: rest}
}

// headroomOfStandby returns what a standby needs in order to take a volume over.
func (k *Keeper) headroomOfStandby(ctx context.Context, rec *state.Volume, d *disk.Disk) disk.Headroom {
	copied := k.snapshotters.For(snapshotter.OfVolume(rec), d).KnownBytes(k.volumes.MomentsOf(rec).ImagePath(rec.Replica.History.Last()))
	var shared int64
	if len(k.snapshots.Ready(rec.ID)) > 0 {
		blocks, _ := k.Blocks(ctx, d, k.volumes.MomentsOf(rec).ImagePath(rec.Replica.History.Last()), snapshotter.OfVolume(rec)) // A standby without a copy shares nothing.
		shared = k.sharedWithHistory(ctx, rec, d, blocks.Shared)
	}
	return headroomFor(rec, shared, max(rec.Bytes-copied, 0))
}

// sharedWithHistory returns how many of a volume's shared bytes would at most stay shared without its moments.
func (k *Keeper) sharedWithHistory(ctx context.Context, rec *state.Volume, d *disk.Disk, shared int64) int64 {
	if volume.SourceOf(rec) != (volume.Source{}) && rec.Arrived == 0 {
		return shared // It may share them with its source.
	}
	var sum int64
	for _, s := range k.snapshots.Under(records.SnapshotsOf(rec.ID)) {
		snapshot := s.Record()
		if snapshot.Disk != d.Name || snapshot.Layered {
			continue
		}
		blocks, err := k.Blocks(ctx, d, d.SnapshotPath(snapshot.ID), snapshotter.OfSnapshot(snapshot))
		if sum += blocks.Shared; sum >= shared || err != nil && !errors.Is(err, fs.ErrNotExist) {
			return shared
		}
	}
	return sum
}

// mostHeadroom returns the headroom of a volume that has no block of its own.
func mostHeadroom(rec *state.Volume) disk.Headroom {
	if rec.Thin {
		return disk.Headroom{Thin: rec.Bytes}
	}
	return disk.Headroom{Shared: rec.Bytes + rec.ExcessBytes}
}

// Blocks measures a built-in volume, a snapshot or a moment.
func (k *Keeper) Blocks(ctx context.Context, d *disk.Disk, path string, of snapshotter.Subject) (snapshotter.Room, error) {
	return k.snapshotters.For(of, d).Room(ctx, d, path)
}

// extentSharer returns a volume's snapshotter if that shares extents, and otherwise nil.
func (k *Keeper) extentSharer(rec *state.Volume, d *disk.Disk) snapshotter.ExtentSharer {
	sharer, _ := k.snapshotters.For(snapshotter.OfVolume(rec), d).(snapshotter.ExtentSharer)
	return sharer
}

// Measure tells a volume's disk of its headroom, and returns what that would be after a snapshot.
func (k *Keeper) Measure(ctx context.Context, v *live.Volume) (shared disk.Headroom) {
	if records.Reservation(v.Record()) == 0 {
		return shared
	}
	unlock, err := k.measuring.Lock(ctx, v.WholeID())
	if err != nil {
		return mostHeadroom(v.Record())
	}
	defer unlock()
	rec, began := v.Record(), time.Now()
	d := k.disks.Named(rec.Disk)
	if d == nil || d.Usable(watchdog.LongWait) != nil {
		return shared
	}
	now, shared, err := k.headroomOf(ctx, rec, d)
	if err != nil && ctx.Err() != nil {
		return shared
	}
	if sharer := k.extentSharer(rec, d); sharer != nil && shared != (disk.Headroom{}) && !rec.HasOnlyMoments() && rec.Phase == state.Ready {
		path := k.backings.Path(rec)
		_ = k.copier.Changes().Of(rec.ID, path).Preserve(func() error { return sharer.LimitCopyOnWrite(path) }) // A disk that refuses this takes no writes either.
	}
	live.Attached[measurement](v).wasSlow.Store(time.Since(began) > slowMeasurement)
	d.SetHeadroom(rec.ID, now)
	if v.IsRemoved() || v.Record().Disk != rec.Disk {
		d.SetHeadroom(rec.ID, disk.Headroom{})
	}
	return shared
}
