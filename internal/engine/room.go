package engine

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/linux/watchdog"
	"github.com/hostpath-csi/hostpath-csi/internal/records"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/disk"
	"github.com/hostpath-csi/hostpath-csi/internal/support/keylock"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// roomKeeper keeps what has been promised about room:
//
//  1. A thick volume's writes never fail for want of room. Its disk keeps its headroom free, and whatever would
//     make it share more blocks is refused without that: see headroom.go.
//  2. Nothing is deleted before its time for another's sake. A request that does not fit is refused.
//  3. A schedule may drop its own oldest snapshot to take its next, and the bases of deltas may go: see schedules.go
//     and room_watch.go.
//  4. A revert, an export, a delete and a purge need no room.
//  5. A disk that has promised more than this allows keeps all that it has, and reports what it lacks.
type roomKeeper struct {
	*parts
	// measuring has a lock for each volume, so that an earlier measurement never replaces a later one.
	measuring keylock.Set
	byDisk    map[string]*diskRoom
}

// diskRoom is what this run has learnt of one disk's room.
type diskRoom struct {
	// isMeasured says that the headroom of each volume has been measured since the start.
	isMeasured atomic.Bool
	// hasShrunk says that some headroom may be less than was measured, because a snapshot or a volume has gone.
	hasShrunk atomic.Bool
	// short is the problem RoomShort, or nil.
	short            atomic.Pointer[volume.Problem]
	snapshotsGivenUp atomic.Int64
}

func newRoomKeeper(p *parts) *roomKeeper {
	k := &roomKeeper{parts: p, byDisk: map[string]*diskRoom{}}
	for _, d := range p.disks.All() {
		k.byDisk[d.Name] = new(diskRoom)
	}
	return k
}

// space returns a disk's room, and gives up after a wait from the package watchdog.
func (k *roomKeeper) space(ctx context.Context, d *disk.Disk, wait time.Duration) (disk.Space, error) {
	space, err := d.Measure(wait)
	if err != nil || k.byDisk[d.Name].isMeasured.Load() {
		return space, err
	}
	return k.remeasure(ctx, space)
}

// remeasure measures the headroom of each volume that draws on some room, and then that room.
func (k *roomKeeper) remeasure(ctx context.Context, space disk.Space) (disk.Space, error) {
	for _, v := range k.promisedIn(space) {
		k.measure(ctx, v)
	}
	if err := ctx.Err(); err != nil {
		return space, err
	}
	k.byDisk[space.Disk.Name].isMeasured.Store(true)
	return space.Disk.Measure(watchdog.LongWait)
}

// promisedIn returns the volumes that have been promised some of a disk's room.
func (k *roomKeeper) promisedIn(space disk.Space) []*liveVolume {
	return slices.DeleteFunc(k.volumes.Under(records.PromisedVolumes), func(v *liveVolume) bool { return !k.isIn(space, v.Record().Disk) })
}

func (k *roomKeeper) isIn(space disk.Space, diskName string) bool {
	d := k.disks.Named(diskName)
	return d != nil && space.Includes(d)
}

// find returns a disk's room if fits accepts that. Before it refuses, it measures again, and waits for the room of
// what has been deleted already. It deletes nothing.
func (k *roomKeeper) find(ctx context.Context, d *disk.Disk, fits func(disk.Space) error) (disk.Space, error) {
	return k.findWithin(ctx, d, watchdog.LongWait, fits)
}

func (k *roomKeeper) findWithin(ctx context.Context, d *disk.Disk, wait time.Duration, fits func(disk.Space) error) (disk.Space, error) {
	space, err := k.space(ctx, d, wait)
	if err != nil {
		return space, err
	}
	if err := fits(space); !errors.Is(err, volume.ErrNoRoom) {
		return space, err
	}
	k.verifying.Load().giveWay(ctx)
	d.Settle(ctx, func(s disk.Space) bool { return fits(s) == nil })
	if space, err = k.remeasure(ctx, space); err != nil {
		return space, err
	}
	if err = fits(space); errors.Is(err, volume.ErrNoRoom) {
		err = k.namePurgeable(space, err)
	}
	return space, err
}

// namePurgeable adds to a refusal what is deleted, but still kept in that room.
func (k *roomKeeper) namePurgeable(space disk.Space, refusal error) error {
	var volumes, snapshots []string
	for _, v := range k.volumes.Under(records.DeletedVolumes) {
		if rec := v.Record(); k.isIn(space, rec.Disk) && (!rec.InMemory || rec.Managed) {
			volumes = append(volumes, fmt.Sprintf("%q (%s)", rec.Name, volume.Human(rec.Bytes)))
		}
	}
	for _, s := range k.snapshots.Under(records.DeletedSnapshots) {
		if rec := s.Record(); k.isIn(space, rec.Disk) {
			snapshots = append(snapshots, strconv.Quote(rec.Name))
		}
	}
	return withPurgeable(withPurgeable(refusal, "volume", volumes), "snapshot", snapshots)
}

func withPurgeable(refusal error, noun string, names []string) error {
	const mostNames = 3
	if len(names) == 0 {
		return refusal
	}
	slices.Sort(names)
	list := strings.Join(names[:min(len(names), mostNames)], ", ")
	if len(names) > mostNames {
		list += fmt.Sprintf(" and %d more", len(names)-mostNames)
	}
	return fmt.Errorf("%w; \"hostpath-csi %s purge\" frees the room of what is deleted and still kept there: %s", refusal, noun, list)
}

// noteRemoval is told that a volume or a snapshot has gone from a disk.
func (k *roomKeeper) noteRemoval(diskName, id string) {
	if d := k.disks.Named(diskName); d != nil {
		d.SetHeadroom(id, disk.Headroom{})
		d.NoteRemoval()
		k.byDisk[diskName].hasShrunk.Store(true)
	}
}

// problemOf returns RoomShort for a volume whose writes can fail because its disk lacks headroom, and otherwise nil.
func (k *roomKeeper) problemOf(rec *state.Volume) *volume.Problem {
	if d := k.disks.Named(rec.Disk); d != nil && d.Headroom(rec.ID).Shared+d.Headroom(rec.ID).Unused > 0 {
		return k.byDisk[d.Name].short.Load()
	}
	return nil
}

func (k *roomKeeper) statuses() (list []volume.RoomStatus) {
	deleted := map[string]int{}
	for _, v := range k.volumes.Under(records.DeletedVolumes) {
		deleted[v.Record().Disk]++
	}
	for _, d := range k.disks.All() {
		list = append(list, volume.RoomStatus{Disk: d.Name, DeletedVolumes: deleted[d.Name], SnapshotsGivenUp: k.byDisk[d.Name].snapshotsGivenUp.Load()})
	}
	return list
}
