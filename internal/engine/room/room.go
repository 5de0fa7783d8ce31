// Package room keeps what has been promised about the room on disks:
//
//  1. A thick volume's writes never fail for want of room. Its disk keeps its headroom free, and whatever would
//     make it share more blocks is refused without that: see claim.go.
//  2. Nothing is deleted before its time for another's sake. A request that does not fit is refused.
//  3. A schedule may drop its own oldest snapshot to take its next, and the bases of deltas may go: see bases.go and
//     watch.go.
//  4. A revert, an export, a delete and a purge need no room.
//  5. A disk that has promised more than this allows keeps all that it has, and reports what it lacks.
//
// Headroom is the free space that a volume can still take by writing within its size. It is measured, and is not
// stored. A copy claims it before it begins, and checks again at its end.
package room

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"github.com/hashicorp/go-hclog"

	"github.com/hostpath-csi/hostpath-csi/internal/copy/transfer"
	"github.com/hostpath-csi/hostpath-csi/internal/engine/live"
	"github.com/hostpath-csi/hostpath-csi/internal/engine/work"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/watchdog"
	"github.com/hostpath-csi/hostpath-csi/internal/records"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/backing"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/disk"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/snapshotter"
	"github.com/hostpath-csi/hostpath-csi/internal/support/keylock"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// Keeper measures the headroom of volumes, and admits only what leaves that free.
type Keeper struct {
	log          hclog.Logger
	work         *work.Worker
	store        *records.Store
	volumes      *live.Volumes
	snapshots    *live.Snapshots
	disks        *disk.Set
	backings     *backing.Node
	snapshotters snapshotter.Set
	copier       *transfer.Copier

	// measuring has a lock for each volume, so that an earlier measurement never replaces a later one.
	measuring keylock.Set
	scratch   work.Background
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

// Config is what a Keeper works with.
type Config struct {
	Log          hclog.Logger
	Work         *work.Worker
	Store        *records.Store
	Volumes      *live.Volumes
	Snapshots    *live.Snapshots
	Disks        *disk.Set
	Backings     *backing.Node
	Snapshotters snapshotter.Set
	Copier       *transfer.Copier
}

// New returns a keeper that has measured nothing yet.
func New(cfg Config) *Keeper {
	k := &Keeper{
		log: cfg.Log, work: cfg.Work, store: cfg.Store, volumes: cfg.Volumes, snapshots: cfg.Snapshots, disks: cfg.Disks,
		backings: cfg.Backings, snapshotters: cfg.Snapshotters, copier: cfg.Copier,
		byDisk: map[string]*diskRoom{},
	}
	for _, d := range k.disks.All() {
		k.byDisk[d.Name] = new(diskRoom)
	}
	return k
}

// Space returns a disk's room, and gives up after a wait from the package watchdog.
func (k *Keeper) Space(ctx context.Context, d *disk.Disk, wait time.Duration) (disk.Space, error) {
	space, err := d.Measure(wait)
	if err != nil || k.byDisk[d.Name].isMeasured.Load() {
		return space, err
	}
	return k.remeasure(ctx, space)
}

// remeasure measures the headroom of each volume that draws on some room, and then that room.
func (k *Keeper) remeasure(ctx context.Context, space disk.Space) (disk.Space, error) {
	for _, v := range k.promisedIn(space) {
		k.Measure(ctx, v)
	}
	if err := ctx.Err(); err != nil {
		return space, err
	}
	k.byDisk[space.Disk.Name].isMeasured.Store(true)
	return space.Disk.Measure(watchdog.LongWait)
}

// promisedIn returns the volumes that have been promised some of a disk's room.
func (k *Keeper) promisedIn(space disk.Space) []*live.Volume {
	return slices.DeleteFunc(k.volumes.Under(records.PromisedVolumes), func(v *live.Volume) bool { return !k.IsIn(space, v.Record().Disk) })
}

// IsIn reports whether a disk draws on some room.
func (k *Keeper) IsIn(space disk.Space, diskName string) bool {
	d := k.disks.Named(diskName)
	return d != nil && space.Includes(d)
}

// Find returns a disk's room if fits accepts that. Before it refuses, it measures again, and waits for the room of
// what has been deleted already. It deletes nothing.
func (k *Keeper) Find(ctx context.Context, d *disk.Disk, fits func(disk.Space) error) (disk.Space, error) {
	return k.FindWithin(ctx, d, watchdog.LongWait, fits)
}

// FindWithin is Find, but gives up on a disk that hangs after a wait from the package watchdog.
func (k *Keeper) FindWithin(ctx context.Context, d *disk.Disk, wait time.Duration, fits func(disk.Space) error) (disk.Space, error) {
	space, err := k.Space(ctx, d, wait)
	if err != nil {
		return space, err
	}
	if err := fits(space); !errors.Is(err, volume.ErrNoRoom) {
		return space, err
	}
	k.scratch.InterruptAndWait(ctx)
	k.awaitMerges(ctx, d)
	enough := func(s disk.Space) bool { return fits(s) == nil }
	d.Reclaim(ctx, enough)
	if space, err = k.remeasure(ctx, space); err != nil {
		return space, err
	}
	if space, err = space.Settle(enough); err != nil {
		return space, err
	}
	if err = fits(space); errors.Is(err, volume.ErrNoRoom) {
		err = k.namePurgeable(space, err)
	}
	return space, err
}

// mergePatience is how long a request waits for the room of deleted layers.
const mergePatience = 30 * time.Second

func (k *Keeper) awaitMerges(ctx context.Context, d *disk.Disk) {
	ctx, cancel := context.WithTimeout(ctx, mergePatience)
	defer cancel()
	for _, id := range d.LayeredVolumes() {
		_ = k.snapshotters.Layers().Tidy(ctx, d, id) // The maintenance reports a failure.
	}
}

// namePurgeable adds to a refusal what is deleted, but still kept in that room.
func (k *Keeper) namePurgeable(space disk.Space, refusal error) error {
	var volumes, snapshots []string
	for _, v := range k.volumes.Under(records.DeletedVolumes) {
		if rec := v.Record(); k.IsIn(space, rec.Disk) && (!rec.InMemory || rec.Managed) {
			volumes = append(volumes, fmt.Sprintf("%q (%s)", rec.Name, volume.Human(rec.Bytes)))
		}
	}
	for _, s := range k.snapshots.Under(records.DeletedSnapshots) {
		if rec := s.Record(); k.IsIn(space, rec.Disk) {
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

// NoteRemoval is told that a volume or a snapshot has gone from a disk.
func (k *Keeper) NoteRemoval(diskName, id string) {
	if d := k.disks.Named(diskName); d != nil {
		d.SetHeadroom(id, disk.Headroom{})
		d.NoteRemoval()
		k.byDisk[diskName].hasShrunk.Store(true)
	}
}

// ProblemOf returns RoomShort for a volume whose writes can fail because its disk lacks headroom, and otherwise nil.
func (k *Keeper) ProblemOf(rec *state.Volume) *volume.Problem {
	if d := k.disks.Named(rec.Disk); d != nil && d.Headroom(rec.ID).Shared+d.Headroom(rec.ID).Unused > 0 {
		return k.byDisk[d.Name].short.Load()
	}
	return nil
}

// Statuses tells how many deleted volumes each disk keeps, and how many snapshots it has given up.
func (k *Keeper) Statuses() (list []volume.RoomStatus) {
	deleted := map[string]int{}
	for _, v := range k.volumes.Under(records.DeletedVolumes) {
		deleted[v.Record().Disk]++
	}
	for _, d := range k.disks.All() {
		list = append(list, volume.RoomStatus{Disk: d.Name, DeletedVolumes: deleted[d.Name], SnapshotsGivenUp: k.byDisk[d.Name].snapshotsGivenUp.Load()})
	}
	return list
}

// ProblemOfDisk returns RoomShort for a disk that lacks headroom, and otherwise nil.
func (k *Keeper) ProblemOfDisk(d *disk.Disk) *volume.Problem { return k.byDisk[d.Name].short.Load() }

// NoteGivenUp counts a snapshot that a schedule has dropped from a disk for the room of its next.
func (k *Keeper) NoteGivenUp(diskName string) { k.byDisk[diskName].snapshotsGivenUp.Add(1) }

// BeginScratch starts work in room that is promised to nobody. Its context ends when a request needs that room. The
// work calls end after it has freed what it took.
func (k *Keeper) BeginScratch(ctx context.Context) (_ context.Context, end func()) {
	return k.scratch.Begin(ctx)
}
