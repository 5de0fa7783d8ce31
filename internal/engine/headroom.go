package engine

import (
	"context"
	"errors"
	"io/fs"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/copy/transfer"
	"github.com/hostpath-csi/hostpath-csi/internal/copy/tree"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/durable"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/filesystem"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/fspath"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/fsquota"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/watchdog"
	"github.com/hostpath-csi/hostpath-csi/internal/records"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/disk"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// slowMeasurement is how long the measurement of a volume may take and still be repeated when the room is ample.
const slowMeasurement = 50 * time.Millisecond

// headroomOf returns a volume's headroom as it is, and as it would be after a snapshot that shares its blocks.
func (k *roomKeeper) headroomOf(ctx context.Context, rec *state.Volume, d *disk.Disk) (now, shared disk.Headroom, _ error) {
	path := k.backings.Path(rec)
	switch {
	case rec.Phase != state.Ready:
		return now, now, nil
	case rec.HasOnlyMoments():
		now = k.headroomOfStandby(ctx, rec, d)
		return now, now, nil
	}
	blocks, err := k.sharingOf(ctx, d, path, rec.Kind)
	if errors.Is(err, fs.ErrNotExist) {
		return now, now, nil // Its health says that its data is gone.
	} else if err != nil {
		return mostHeadroom(rec), mostHeadroom(rec), err
	}
	rest, shareable := max(rec.Bytes+rec.ExcessBytes-blocks.Shared-blocks.Own(), 0), blocks.Shared+blocks.Written
	if d.IsBtrfs() {
		shareable += blocks.Unwritten // XFS leaves such blocks out of a clone.
	}
	now, shared = headroomFor(rec, blocks.Shared, rest), headroomFor(rec, shareable, rest)
	// The bases of an idle volume go at its next mount if their headroom is lacking. So until then they hold up nobody.
	if space, err := d.Measure(watchdog.LongWait); err == nil && rec.IsHome() && !k.isMounted(rec) && space.For(rec.ID).With(now).IsTight() {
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
func (k *roomKeeper) headroomOfStandby(ctx context.Context, rec *state.Volume, d *disk.Disk) disk.Headroom {
	copied := k.bytesOfCopy(rec)
	var shared int64
	if len(k.readySnapshots(rec.ID)) > 0 {
		blocks, _ := k.sharingOf(ctx, d, k.momentsOf(rec).Path(rec.Replica.History.Last()), rec.Kind) // A standby without a copy shares nothing.
		shared = k.sharedWithHistory(ctx, rec, d, blocks.Shared)
	}
	return headroomFor(rec, shared, max(rec.Bytes-copied, 0))
}

// sharedWithHistory returns how many of a volume's shared bytes would at most stay shared without its moments.
func (k *roomKeeper) sharedWithHistory(ctx context.Context, rec *state.Volume, d *disk.Disk, shared int64) int64 {
	if volume.SourceOf(rec) != (volume.Source{}) && rec.Arrived == 0 {
		return shared // It may share them with its source.
	}
	var sum int64
	for _, s := range k.snapshots.Under(records.SnapshotsOf(rec.ID)) {
		snapshot := s.Record()
		if snapshot.Disk != d.Name {
			continue
		}
		blocks, err := k.sharingOf(ctx, d, d.SnapshotPath(snapshot.ID), snapshot.Kind)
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

// bytesOfCopy returns the room that a standby's copy takes.
func (k *roomKeeper) bytesOfCopy(rec *state.Volume) int64 {
	path := k.momentsOf(rec).Path(rec.Replica.History.Last())
	if rec.Kind != state.Image {
		usage, _ := fsquota.Measure(path) // A standby without a copy has all of its size still to take.
		return usage.UsedBytes
	}
	size, _ := fspath.Size(path)
	return size - fspath.Holes(path)
}

// sharingOf measures a built-in volume, a snapshot or a moment, in the quickest way that its disk offers.
func (k *roomKeeper) sharingOf(ctx context.Context, d *disk.Disk, path string, kind state.Kind) (tree.Sharing, error) {
	canShare := d.MayShare()
	if kind == state.Image && !canShare {
		size, err := fspath.Size(path)
		return tree.Sharing{Written: size - fspath.Holes(path)}, err
	}
	if kind == state.Image {
		return tree.MeasureSharing(ctx, path)
	}
	if usage, err := fsquota.Measure(path); err == nil && fsquota.IsSubvolume(path) {
		return tree.Sharing{Shared: usage.SharedBytes, Written: usage.UsedBytes - usage.SharedBytes}, nil
	} else if err == nil && !canShare {
		return tree.Sharing{Written: usage.UsedBytes}, nil
	}
	if !canShare {
		usage, err := tree.Measure(ctx, path)
		return tree.Sharing{Written: usage.Bytes}, err
	}
	return tree.MeasureSharing(ctx, path)
}

// measure tells a volume's disk of its headroom, and returns what that would be after a snapshot.
func (k *roomKeeper) measure(ctx context.Context, v *liveVolume) (shared disk.Headroom) {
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
	if rec.Kind == state.Image && shared != (disk.Headroom{}) && !rec.HasOnlyMoments() && rec.Phase == state.Ready && d.MayShare() {
		_ = filesystem.CopySingleBlocks(k.backings.Path(rec)) // A disk that refuses this takes no writes either.
	}
	v.slowToMeasure.Store(time.Since(began) > slowMeasurement)
	d.SetHeadroom(rec.ID, now)
	if v.IsRemoved() || v.Record().Disk != rec.Disk {
		d.SetHeadroom(rec.ID, disk.Headroom{})
	}
	return shared
}

// claim keeps a volume's headroom free for a snapshot, a clone or a moment that is about to share its blocks. A nil
// claim is that of a copy which shares none.
type claim struct {
	keeper *roomKeeper
	v      *liveVolume
	disk   *disk.Disk
	// isAmple says that the disk has room for the volume's whole size, so that no measurement is needed.
	isAmple bool
	// isNeeded is false if the volume shares all of its blocks already, so that the copy takes no room at all.
	isNeeded bool
	release  func()
}

// claim begins a copy of a source onto a disk. The caller then finds out whether the disk has the room, and calls end.
func (k *roomKeeper) claim(ctx context.Context, src *transfer.Source, d *disk.Disk) *claim {
	if src == nil || !src.Live {
		return nil
	}
	v := k.volumes.ByID(src.Storage.ID)
	if v == nil || records.Reservation(v.Record()) == 0 {
		return nil
	}
	space, err := k.space(ctx, d, watchdog.ShortWait)
	if err != nil || !d.CanShare(src.Storage.Path) {
		return nil
	}
	rec := v.Record()
	c := &claim{keeper: k, v: v, disk: k.disks.Named(rec.Disk), isAmple: space.AboveReserve() > rec.Bytes+space.Thin(), isNeeded: true}
	wanted := mostHeadroom(rec)
	if !c.isAmple {
		// The copy will also share what the workload has still in memory. If this fails, confirm finds that out.
		_ = k.flush(ctx, src)
	}
	if !c.isAmple || !v.slowToMeasure.Load() {
		wanted = k.measure(ctx, v)
		c.isNeeded = wanted != c.disk.Headroom(rec.ID)
	}
	c.release = c.disk.ClaimHeadroom(rec.ID, wanted)
	return c
}

func (k *roomKeeper) flush(ctx context.Context, src *transfer.Source) error {
	if !src.Content.Image {
		return durable.SyncFilesystem(src.Storage.Path)
	}
	return k.copier.Flush(ctx, src)
}

// confirm follows the copy. It returns ErrNoRoom if the workload has written so much since the claim that the disk
// cannot keep the headroom after all. The caller then removes the copy.
func (c *claim) confirm(ctx context.Context) error {
	if c == nil {
		return nil
	}
	if c.end(); c.isAmple || !c.isNeeded {
		return nil
	}
	_, err := c.keeper.find(ctx, c.disk, func(space disk.Space) error {
		if space.IsTight() {
			return space.CheckHeadroom()
		}
		return nil
	})
	return err
}

// end puts a measurement in the place of the claim. It may be called again.
func (c *claim) end() {
	if c == nil || c.release == nil {
		return
	}
	if rec := c.v.Record(); c.isAmple && c.v.slowToMeasure.Load() {
		c.keeper.assumeAllShared(c.v, rec, c.disk)
	} else {
		c.keeper.measure(c.keeper.work.ctx, c.v)
	}
	c.release()
	c.release = nil
}

// assumeAllShared stands in for measure until the next round of watch.
func (k *roomKeeper) assumeAllShared(v *liveVolume, rec *state.Volume, d *disk.Disk) {
	unlock, _ := k.measuring.Lock(context.Background(), v.WholeID()) // It fails only when its context ends.
	defer unlock()
	d.SetHeadroom(rec.ID, mostHeadroom(rec))
	k.byDisk[d.Name].hasShrunk.Store(true)
}

// checkRoomToShare returns ErrNoRoom if a snapshot of a volume would be refused for lack of headroom now. The volume's
// lock is held.
func (vs *Volumes) checkRoomToShare(ctx context.Context, v *liveVolume) error {
	rec := v.Record()
	d := vs.disks.Named(rec.Disk)
	if d == nil || records.Reservation(rec) == 0 || d.Usable(watchdog.ShortWait) != nil {
		return nil
	}
	src, err := vs.sources.pinLocked(v)
	if err != nil {
		return nil //nolint:nilerr // The volume's health says what is wrong with its storage.
	}
	defer src.Close()
	c := vs.room.claim(ctx, src, d)
	if c == nil {
		return nil
	}
	defer c.end()
	_, err = vs.room.find(ctx, d, func(space disk.Space) error {
		if space.Kept() == 0 {
			return nil
		}
		return space.CheckHeadroom()
	})
	return err
}

// CheckRoomToShare refuses a standby for a volume whose disk could not keep the headroom for its moments.
func (r *Replicas) CheckRoomToShare(ctx context.Context, id string) error {
	v, err := r.volumes.Find(id)
	if err != nil {
		return err
	}
	return r.work.do(ctx, v.Lock, func(ctx context.Context) error { return r.volumeOps.checkRoomToShare(ctx, v) })
}

// CheckRoomToTakeOver returns ErrNoRoom unless this standby's disk has the room to serve a volume as its primary.
func (r *Replicas) CheckRoomToTakeOver(ctx context.Context, rec *state.Volume) error {
	d, err := r.disks.Usable(rec.Disk)
	if err != nil {
		return err
	}
	if v := r.volumes.ByID(rec.ID); v != nil {
		r.room.measure(ctx, v)
	}
	_, err = r.room.find(ctx, d, func(space disk.Space) error {
		own := d.Headroom(rec.ID)
		if !isThick(rec) {
			own.Unused = 0 // It is no worse off than on a primary whose disk has promised that much.
		}
		// The volume may take half of the reserve, as the metadata of its writes would.
		needed := own.Shared + own.Unused + space.For(rec.ID).Firm() + space.Reserve()/2
		if lack := needed - space.Free(); lack > 0 || space.Problem() != nil {
			return volume.ErrNoRoom.Errorf("%s has no room for it to be written: %s", space, space.Remedy(max(lack, 0)+space.Reserve()/2))
		}
		return nil
	})
	return err
}
