package engine

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync/atomic"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/disk"
	"github.com/hostpath-csi/hostpath-csi/internal/keylock"
	"github.com/hostpath-csi/hostpath-csi/internal/ownership"
	"github.com/hostpath-csi/hostpath-csi/internal/records"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/internal/watchdog"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

const (
	// fastestWrites, in bytes a second, gives the time in which workloads could take a disk down to its reserve.
	fastestWrites = 2 << 30
	// A disk's room is looked at again after that time, within these bounds.
	soonestLook, latestLook = 20 * time.Millisecond, time.Second
	// shortLook is for a disk that stays short of room, until a new snapshot lets the one before it go.
	shortLook = 250 * time.Millisecond
)

// roomKeeper gives up what is kept only for undoing, when its room is needed. For a request that is deleted volumes.
// For a disk that is down to its reserve, or to what its images take in one burst of writes, it is those and then scheduled snapshots, but never a volume's newest.
// Each kind goes oldest first. What a user has made and not deleted is never given up.
type roomKeeper struct {
	*parts
	deleted     *Deleted
	snapshotOps *Snapshots
	// giving has a lock for each disk, so that two who need room do not both give something up for it.
	giving  keylock.Set
	givenUp map[string]*givenUpCounts // by disk
}

type givenUpCounts struct{ volumes, snapshots atomic.Int64 }

func newRoomKeeper(p *parts, deleted *Deleted, snapshots *Snapshots) *roomKeeper {
	k := &roomKeeper{parts: p, deleted: deleted, snapshotOps: snapshots, givenUp: map[string]*givenUpCounts{}}
	for _, d := range p.disks.All() {
		k.givenUp[d.Name] = new(givenUpCounts)
	}
	return k
}

// measureFor returns a disk's room as it is, if fits accepts that.
func measureFor(_ context.Context, d *disk.Disk, fits func(disk.Space) error) (disk.Space, error) {
	space, err := d.Measure(watchdog.LongWait)
	if err != nil {
		return space, err
	}
	if err := fits(space); !errors.Is(err, volume.ErrNoRoom) {
		return space, err
	}
	if space, err = space.Exact(); err != nil {
		return space, err
	}
	return space, fits(space)
}

// find returns a disk's room once fits accepts that. It gives up deleted volumes, but none unless all of them
// together would be enough.
func (k *roomKeeper) find(ctx context.Context, d *disk.Disk, fits func(disk.Space) error) (space disk.Space, err error) {
	try := func() bool {
		space, err = measureFor(ctx, d, fits)
		return !errors.Is(err, volume.ErrNoRoom)
	}
	if try() || !k.volumes.HasAny(records.DeletedVolumes) {
		return space, err
	}
	unlock, lockErr := k.giving.Lock(ctx, d.Name)
	if lockErr != nil {
		return space, lockErr
	}
	defer unlock()
	for !try() && k.wouldFit(ctx, d, fits) && k.giveUpVolume(space, "a request needs its room") {
		d.AwaitFreed(ctx, func(s disk.Space) bool { return fits(s) == nil })
	}
	return space, err
}

// wouldFit reports whether fits would accept a disk's room if its deleted volumes were given up.
func (k *roomKeeper) wouldFit(ctx context.Context, d *disk.Disk, fits func(disk.Space) error) bool {
	space, err := d.Measure(watchdog.LongWait)
	if err != nil {
		return false
	}
	deleted := k.deleted.purgeable(k.takesRoomIn(space))
	for _, v := range deleted {
		k.measure(ctx, v)
	}
	return len(deleted) > 0 && fits(k.withoutDeleted(space)) == nil
}

// watch keeps a disk above its reserve for as long as anything can be given up, until the engine closes.
func (k *roomKeeper) watch(d *disk.Disk) {
	var writes pace
	for pause := latestLook; ; pause = k.look(d, &writes) {
		select {
		case <-k.work.ctx.Done():
			return
		case <-time.After(pause):
		}
	}
}

// look returns how soon to look again.
func (k *roomKeeper) look(d *disk.Disk, writes *pace) time.Duration {
	if !k.volumes.HasAny(records.DeletedVolumes) && !k.snapshots.HasAny(records.ScheduledSnapshots) && !k.volumes.HasAny(records.ReplicatedVolumes) {
		*writes = pace{}
		return latestLook
	}
	space, err := d.Measure(watchdog.ShortWait)
	if err != nil {
		return latestLook
	}
	burst := writes.observe(time.Now(), space.Free(), space.Reserve(), func() int64 { return k.mostOverwritten(d) })
	isEnough := func(s disk.Space) bool { return !s.IsShort() && s.Free() > burst }
	if !isEnough(space) && !k.relieve(space, isEnough) {
		return shortLook
	}
	spare := space.Free() - max(space.Reserve(), burst)
	return min(max(time.Duration(spare/(fastestWrites/1000))*time.Millisecond, soonestLook), latestLook)
}

// relieve gives things up until a disk has enough room, and reports whether it has.
func (k *roomKeeper) relieve(space disk.Space, isEnough func(disk.Space) bool) bool {
	const reason = "its disk is short of room"
	ctx, d := k.work.ctx, space.Disk
	spare := k.spareSnapshots(space)
	if len(spare) == 0 && len(k.deleted.purgeable(k.takesRoomIn(space))) == 0 {
		k.giveUpBases(space)
		return false
	}
	unlock, err := k.giving.Lock(ctx, d.Name)
	if err != nil {
		return false
	}
	defer unlock()
	for ctx.Err() == nil {
		// Room may be on its way back already.
		d.AwaitFreed(ctx, isEnough)
		if space, err = d.Measure(watchdog.LongWait); err != nil || isEnough(space) {
			return err == nil
		}
		if k.giveUpVolume(space, reason) {
			continue
		}
		gone := slices.IndexFunc(spare, k.giveUpSnapshot)
		if gone < 0 {
			k.giveUpBases(space)
			break
		}
		spare = spare[gone+1:]
	}
	return false
}

// giveUpVolume purges the oldest deleted volume that takes some of the room, and reports whether there was one.
func (k *roomKeeper) giveUpVolume(space disk.Space, reason string) bool {
	wanted := k.takesRoomIn(space)
	for _, v := range k.deleted.purgeable(wanted) {
		if rec := v.Record(); k.deleted.purgeUnasked(v, wanted) {
			k.givenUp[rec.Disk].volumes.Add(1)
			k.log.Warn("gave up a deleted volume, because "+reason, "name", rec.Name, "id", v.WholeID(), "disk", rec.Disk)
			return true
		}
	}
	return false
}

// spareSnapshots returns the scheduled snapshots in some room that are not their volumes' newest, oldest first.
func (k *roomKeeper) spareSnapshots(space disk.Space) (spare []*liveSnapshot) {
	newest := map[string]*liveSnapshot{}
	for _, s := range k.snapshots.Under(records.ScheduledSnapshots) {
		rec := s.Record()
		if d := k.disks.Named(rec.Disk); d == nil || !space.Includes(d) || rec.Phase != state.Ready {
			continue
		}
		other := newest[rec.VolumeID]
		if other == nil || other.Record().Serial < rec.Serial {
			newest[rec.VolumeID], s = s, other
		}
		if s != nil {
			spare = append(spare, s)
		}
	}
	slices.SortFunc(spare, func(a, b *liveSnapshot) int { return cmp.Compare(a.Record().Created, b.Record().Created) })
	return spare
}

// giveUpSnapshot reports whether it has deleted a scheduled snapshot. One that is being read stays.
func (k *roomKeeper) giveUpSnapshot(s *liveSnapshot) bool {
	rec := s.Record()
	err := k.work.do(context.Background(), promptly(s.Lock), func(ctx context.Context) error {
		// A user may have deleted the later ones meanwhile.
		if all := k.scheduledSnapshots(rec.VolumeID); len(all) == 0 || all[0] == s {
			return errors.New("it is its volume's newest")
		}
		return k.snapshotOps.delete(ctx, s)
	})
	if err != nil {
		return false
	}
	k.givenUp[rec.Disk].snapshots.Add(1)
	if v := k.volumes.ByID(rec.VolumeID); v != nil {
		lazily(&v.schedule).givenUp.Store(new(time.Now()))
	}
	k.log.Warn("gave up a scheduled snapshot, because its disk is short of room", "name", rec.Name, "id", s.WholeID(), "disk", rec.Disk)
	return true
}

// giveUpBases removes moments that are only bases for deltas, if a disk is down to its reserve: first those that are
// kept for a standby that is behind, and if there are none, the last one of a primary that is being written. Either
// costs a copy of the whole.
func (k *roomKeeper) giveUpBases(space disk.Space) {
	if !space.IsShort() {
		return
	}
	for _, evenTheLast := range []bool{false, true} {
		for _, v := range k.volumes.Under(records.ReplicatedVolumes) {
			if d := k.disks.Named(v.Record().Disk); d != nil && space.Includes(d) && k.giveUpBasesOf(v, evenTheLast) {
				k.log.Warn("gave up what the next sync would have built on, because its disk is short of room", "name", v.Record().Name, "id", v.WholeID(), "disk", d.Name)
				d.AwaitFreed(k.work.ctx, func(s disk.Space) bool { return !s.IsShort() })
				return
			}
		}
	}
}

func (k *roomKeeper) giveUpBasesOf(v *liveVolume, evenTheLast bool) (gaveUp bool) {
	unlock, err := promptly(func(ctx context.Context) (func(), error) { return k.momentLocks.Lock(ctx, v.WholeID()) })(k.work.ctx)
	if err != nil {
		return false
	}
	defer unlock()
	_ = k.work.do(context.Background(), promptly(v.Lock), func(context.Context) error {
		rec := v.Record()
		if rec.Phase != state.Ready || k.store.EnsureVerified(rec) != nil || v.RewriteIfUncertain() != nil {
			return nil
		}
		keep := []ownership.Moment{rec.Replica.History.Last()}
		if evenTheLast && rec.Replica.Role == ownership.Primary && k.isMounted(rec) {
			keep = nil
		}
		removed, err := k.momentsOf(rec).Prune(keep)
		gaveUp = removed > 0 && err == nil
		return k.momentsOf(rec).DropSpare()
	})
	return gaveUp
}

func (k *roomKeeper) statuses() (list []volume.RoomStatus) {
	deleted := map[string]int{}
	for _, v := range k.volumes.Under(records.DeletedVolumes) {
		deleted[v.Record().Disk]++
	}
	for _, d := range k.disks.All() {
		counts := k.givenUp[d.Name]
		list = append(list, volume.RoomStatus{Disk: d.Name, DeletedVolumes: deleted[d.Name], VolumesGivenUp: counts.volumes.Load(), SnapshotsGivenUp: counts.snapshots.Load()})
	}
	return list
}
