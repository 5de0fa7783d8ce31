package engine

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/hostpath-csi/hostpath-csi/internal/copy/tree"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/watchdog"
	"github.com/hostpath-csi/hostpath-csi/internal/replication/ownership"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/disk"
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
func (k *roomKeeper) giveUpBases(v *liveVolume, kept basesKept) (gaveUp bool) {
	rec := v.Record()
	if !rec.IsHome() || !slices.ContainsFunc(k.momentsOf(rec).Whole(), func(m ownership.Moment) bool { return !slices.Contains(k.momentsToKeep(rec, kept), m) }) {
		return false
	}
	unlock, err := promptly(func(ctx context.Context) (func(), error) { return k.momentLocks.Lock(ctx, v.WholeID()) })(k.work.ctx)
	if err != nil {
		return false
	}
	defer unlock()
	_ = k.work.do(context.Background(), promptly(v.Lock), func(context.Context) error { // The next look tries again.
		gaveUp = k.giveUpBasesLocked(v, k.momentsToKeep(v.Record(), kept))
		return nil
	})
	return gaveUp
}

func (k *roomKeeper) momentsToKeep(rec *state.Volume, kept basesKept) []ownership.Moment {
	if kept == keepLastMomentIfIdle && rec.Replica.Role == ownership.Primary && k.isMounted(rec) {
		return nil
	}
	return []ownership.Moment{rec.Replica.History.Last()}
}

// giveUpBasesLocked is for a caller who holds the locks of the volume and of its moments.
func (k *roomKeeper) giveUpBasesLocked(v *liveVolume, keep []ownership.Moment) bool {
	rec := v.Record()
	if rec.Phase != state.Ready || k.store.EnsureVerified(rec) != nil || v.RewriteIfUncertain() != nil {
		return false
	}
	removed, _ := k.momentsOf(rec).GiveUp(keep, rec.Replica.History.Last()) // What stays is found again at the next look.
	if removed > 0 {
		k.byDisk[rec.Disk].hasShrunk.Store(true)
		k.log.Warn("gave up what the next sync would have built on, because its disk is short of room", "name", rec.Name, "id", v.WholeID(), "disk", rec.Disk)
	}
	return removed > 0
}

// afterMount gives up the bases of a volume that has just been mounted, if its disk lacks the headroom for them. They
// were taken while it was idle, which needs no room. No lock is held.
func (k *roomKeeper) afterMount(ctx context.Context, v *liveVolume) {
	rec := v.Record()
	d := k.disks.Named(rec.Disk)
	if d == nil || !rec.IsHome() {
		return
	}
	if space, err := d.Measure(watchdog.LongWait); err != nil || space.For(rec.ID).With(mostHeadroom(rec)).IsTight() {
		k.measure(ctx, v)
	} else {
		k.assumeAllShared(v, rec, d) // A handover need not wait for a measurement.
	}
	_, err := k.find(ctx, d, func(space disk.Space) error {
		if space.Unclaimed().IsTight() {
			return volume.ErrNoRoom
		}
		return nil
	})
	if errors.Is(err, volume.ErrNoRoom) {
		k.giveUpBases(v, keepLastMomentIfIdle)
	}
}

// findRoomForMoment returns ErrNoRoom unless a disk can keep the headroom that has been claimed for a volume's next
// moment. Its earlier moments go if that is what it takes. The lock of its moments is held.
func (k *roomKeeper) findRoomForMoment(ctx context.Context, v *liveVolume) error {
	rec := v.Record()
	d, dir := k.disks.Named(rec.Disk), k.momentsOf(rec)
	space, err := k.find(ctx, d, disk.Space.CheckHeadroom)
	if !errors.Is(err, volume.ErrNoRoom) || rec.Replica.Role != ownership.Primary {
		return err
	}
	// Each block that only the bases have is the old content of one that the volume has to itself.
	var freed int64
	for _, m := range dir.Whole() {
		blocks, _ := k.sharingOf(ctx, d, dir.Path(m), rec.Kind) // What cannot be read is not counted on.
		freed += blocks.Own()
	}
	if space.Freeing(0, freed).CheckHeadroom() != nil {
		return err
	}
	for _, keep := range [][]ownership.Moment{{rec.Replica.History.Last()}, nil} {
		if lockErr := underLock(ctx, v, func() error { k.giveUpBasesLocked(v, keep); return nil }); lockErr != nil {
			return lockErr
		}
		if _, err = k.find(ctx, d, disk.Space.CheckHeadroom); !errors.Is(err, volume.ErrNoRoom) {
			break
		}
	}
	return err
}

// liveMoment stands for a moment that has no clone, since its disk lacks the headroom for one. The mounted image itself is
// sent, which succeeds only if nothing writes to it meanwhile. That is a copy of the whole each time, so it is done
// only for a user who waits.
type liveMoment struct {
	path string
	// verify returns an error unless the image is still as it was at the moment.
	verify func() error
}

// watchLive begins a liveMoment. refusal is why there is no clone.
func (r *Replicas) watchLive(ctx context.Context, v *liveVolume, c *momentCapture, refusal error) error {
	errBusy := fmt.Errorf("%w; until then, it can be synced only while nothing writes to it", refusal)
	isUnchanged, err := r.copier.AwaitStill(ctx, c.source)
	if errors.Is(err, tree.ErrChanged) {
		return errBusy
	} else if err != nil {
		return err
	}
	uses := c.uses
	c.taken.live = &liveMoment{c.source.Storage.Path, func() error {
		if !isUnchanged() || lazily(&v.replica).uses.Load() != uses {
			return errBusy
		}
		return nil
	}}
	return nil
}
