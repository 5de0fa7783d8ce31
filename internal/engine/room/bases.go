package room

import (
	"context"
	"errors"
	"slices"

	"github.com/hostpath-csi/hostpath-csi/internal/engine/live"
	"github.com/hostpath-csi/hostpath-csi/internal/engine/work"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/watchdog"
	"github.com/hostpath-csi/hostpath-csi/internal/replication/ownership"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/disk"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/snapshotter"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// A primary's moments, and all of a standby's but its last, are only the bases of deltas. They are no history, so
// they go when their room is needed. The next sync is then a copy of the whole.

// basesKept says which moment stays when the others are given up.
type basesKept int

const (
	keepLastMoment basesKept = iota
	// keepLastMomentIfIdle lets a primary's last moment go while the volume is mounted. An idle one needs it for a handover.
	keepLastMomentIfIdle
)

// giveUpBases frees the room of a volume's bases at once, even if a sync has them open. It reports whether there were any.
func (k *Keeper) giveUpBases(v *live.Volume, kept basesKept) (gaveUp bool) {
	rec := v.Record()
	if !rec.IsHome() || !slices.ContainsFunc(k.volumes.MomentsOf(rec).Finished(), func(m ownership.Moment) bool { return !slices.Contains(k.momentsToKeep(rec, kept), m) }) {
		return false
	}
	unlock, err := work.Promptly(func(ctx context.Context) (func(), error) { return k.volumes.LockMoments(ctx, v.WholeID()) })(k.work.Context())
	if err != nil {
		return false
	}
	defer unlock()
	_ = k.work.Do(context.Background(), work.Promptly(v.LockRecord), func(context.Context) error { // The next look tries again.
		gaveUp = k.giveUpBasesLocked(v, k.momentsToKeep(v.Record(), kept))
		return nil
	})
	return gaveUp
}

func (k *Keeper) momentsToKeep(rec *state.Volume, kept basesKept) []ownership.Moment {
	if kept == keepLastMomentIfIdle && rec.Replica.Role == ownership.Primary && k.volumes.IsMounted(rec) {
		return nil
	}
	return []ownership.Moment{rec.Replica.History.Last()}
}

// giveUpBasesLocked is for a caller who holds the locks of the volume and of its moments.
func (k *Keeper) giveUpBasesLocked(v *live.Volume, keep []ownership.Moment) bool {
	rec := v.Record()
	if rec.Phase != state.Ready || k.store.EnsureVerified(rec) != nil || v.RewriteIfUncertain() != nil {
		return false
	}
	removed, _ := k.volumes.MomentsOf(rec).GiveUp(keep, rec.Replica.History.Last()) // What stays is found again at the next look.
	if removed > 0 {
		k.byDisk[rec.Disk].hasShrunk.Store(true)
		k.log.Warn("gave up what the next sync would have built on, because its disk is short of room", "name", rec.Name, "id", v.WholeID(), "disk", rec.Disk)
	}
	return removed > 0
}

// AfterMount gives up the bases of a volume that has just been mounted, if its disk lacks the headroom for them. They
// were taken while it was idle, which needs no room. No lock is held.
func (k *Keeper) AfterMount(ctx context.Context, v *live.Volume) {
	rec := v.Record()
	d := k.disks.Named(rec.Disk)
	if d == nil || !rec.IsHome() {
		return
	}
	if space, err := d.Measure(watchdog.LongWait); err != nil || space.For(rec.ID).With(mostHeadroom(rec)).IsTight() {
		k.Measure(ctx, v)
	} else {
		k.assumeAllShared(v, rec, d) // A handover need not wait for a measurement.
	}
	_, err := k.Find(ctx, d, func(space disk.Space) error {
		if space.Unclaimed().IsTight() {
			return volume.ErrNoRoom
		}
		return nil
	})
	if errors.Is(err, volume.ErrNoRoom) {
		k.giveUpBases(v, keepLastMomentIfIdle)
	}
}

// FindForMoment returns ErrNoRoom unless a disk can keep the headroom that has been claimed for a volume's next
// moment. Its earlier moments go if that is what it takes. The lock of its moments is held.
func (k *Keeper) FindForMoment(ctx context.Context, v *live.Volume) error {
	rec := v.Record()
	d, dir := k.disks.Named(rec.Disk), k.volumes.MomentsOf(rec)
	space, err := k.Find(ctx, d, disk.Space.CheckHeadroom)
	if !errors.Is(err, volume.ErrNoRoom) || rec.Replica.Role != ownership.Primary {
		return err
	}
	// Each block that only the bases have is the old content of one that the volume has to itself.
	var freed int64
	for _, m := range dir.Finished() {
		blocks, _ := k.Blocks(ctx, d, dir.Path(m), snapshotter.OfVolume(rec)) // What cannot be read is not counted on.
		freed += blocks.Own()
	}
	if space.Freeing(0, freed).CheckHeadroom() != nil {
		return err
	}
	for _, keep := range [][]ownership.Moment{{rec.Replica.History.Last()}, nil} {
		unlock, lockErr := v.LockRecord(ctx)
		if lockErr != nil {
			return lockErr
		}
		k.giveUpBasesLocked(v, keep)
		unlock()
		if _, err = k.Find(ctx, d, disk.Space.CheckHeadroom); !errors.Is(err, volume.ErrNoRoom) {
			break
		}
	}
	return err
}
