package engine

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync/atomic"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/records"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/disk"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/internal/volume/ident"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

const (
	// failuresToReport is how many scheduled snapshots must fail in a row for that to be a problem of the volume.
	failuresToReport = 3
	// givenUpShown is how long a volume's health tells that one of its snapshots was given up.
	givenUpShown = time.Hour
)

// Schedules are what a scheduler of snapshots needs. It decides when one is taken and which are kept; the engine
// keeps each volume's schedule, and tells how that is going.
type Schedules struct {
	*parts
	snapshotOps *Snapshots
}

// scheduleState is what this run has learnt of a volume's scheduled snapshots.
type scheduleState struct {
	failure atomic.Pointer[scheduleFailure] // nil after a success
	givenUp atomic.Pointer[time.Time]       // when one was last given up for room
	running atomic.Pointer[backgroundRun]
}

type scheduleFailure struct {
	inARow int
	last   error
}

// Scheduled describes a volume that has a schedule.
type Scheduled struct {
	Name, Disk, Plugin string
	Schedule           volume.Schedule
	Warmup             volume.Warmup
	Snapshots          []volume.Snapshot // those that the schedule has taken, the last first
}

// Watch has changed called with the ID of each volume that has a schedule: now, and whenever one begins or changes.
// It must not block.
func (sc *Schedules) Watch(changed func(id string)) {
	sc.onSchedule.Store(&changed)
	for _, v := range sc.volumes.Under(records.ScheduledVolumes) {
		changed(v.WholeID())
	}
}

func (p *parts) announceSchedule(v *liveVolume) {
	if changed := p.onSchedule.Load(); changed != nil && volume.ScheduleText(v.Record()) != "" {
		(*changed)(v.WholeID())
	}
}

// Of reports false for a volume that has no schedule, or is gone.
func (sc *Schedules) Of(id string) (Scheduled, bool) {
	v, err := sc.volumes.Find(id)
	if err != nil {
		return Scheduled{}, false
	}
	rec := v.Record()
	found := Scheduled{Name: rec.Name, Disk: rec.Disk, Plugin: rec.Plugin, Schedule: volume.ScheduleOf(rec), Warmup: volume.WarmupOf(rec)}
	for _, s := range sc.scheduledSnapshots(rec.ID) {
		found.Snapshots = append(found.Snapshots, volume.DescribeSnapshot(s.Record()))
	}
	return found, len(found.Schedule) > 0 && rec.Phase == state.Ready && !rec.IsStandby()
}

// scheduledSnapshots returns the ready snapshots that a volume's schedule has taken, the last first.
func (p *parts) scheduledSnapshots(volumeID string) []*liveSnapshot {
	list := slices.DeleteFunc(p.snapshots.Under(records.SnapshotsOf(volumeID)), func(s *liveSnapshot) bool {
		return s.Record().Maker != state.Schedule || s.Record().Phase != state.Ready || s.Record().Deleted != 0
	})
	slices.SortFunc(list, func(a, b *liveSnapshot) int { return cmp.Compare(b.Record().Serial, a.Record().Serial) })
	return list
}

// Take takes a scheduled snapshot of a volume. Only one caller at a time may do so for a volume. It returns
// context.Canceled if it has given way to a user's request, or to the caller's end.
func (sc *Schedules) Take(caller context.Context, id string) error {
	v, err := sc.volumes.Find(id)
	if err != nil {
		return err
	}
	name := timedName(v.Record().Name, "")
	err = sc.work.do(caller, sc.snapshots.NameLock(name), func(ctx context.Context) error {
		running := &lazily(&v.schedule).running
		ctx, end := beginBackground(ctx, running)
		defer end()
		defer context.AfterFunc(caller, running.Load().interrupt)()
		if err := sc.take(ctx, v, name); err != nil {
			return cmp.Or(ctx.Err(), err)
		}
		return nil
	})
	switch failure := &lazily(&v.schedule).failure; {
	case err == nil:
		failure.Store(nil)
	case !errors.Is(err, context.Canceled):
		failure.Store(&scheduleFailure{cmp.Or(failure.Load(), new(scheduleFailure)).inARow + 1, err})
	}
	return err
}

func (sc *Schedules) take(ctx context.Context, v *liveVolume, name string) error {
	src, err := sc.snapshotOps.sources.pinVolume(ctx, v.WholeID())
	if err != nil {
		return err
	}
	defer src.Close()
	// The disk may have been moved to a filesystem that cannot share blocks.
	if err := sc.checkSchedule(v.Record(), v.Record().Kind); err != nil {
		return err
	}
	c := &capture{Snapshots: sc.snapshotOps, source: src, serial: 1}
	if earlier := sc.scheduledSnapshots(v.Record().ID); len(earlier) > 0 {
		c.serial += earlier[0].Record().Serial
	}
	return c.keep(ctx, name, state.Schedule)
}

// giveUpOldest deletes the oldest scheduled snapshot of a capture's volume if that makes the room for the next, and
// reports whether it has. The newest always stays.
func (c *capture) giveUpOldest(ctx context.Context, space disk.Space) bool {
	all := slices.DeleteFunc(c.scheduledSnapshots(c.rec.VolumeID), func(s *liveSnapshot) bool { return !c.room.isIn(space, s.Record().Disk) })
	if len(all) < 2 {
		return false
	}
	oldest := all[len(all)-1]
	rec := oldest.Record()
	d := c.disks.Named(rec.Disk)
	blocks, err := c.room.sharingOf(ctx, d, d.SnapshotPath(rec.ID), rec.Kind)
	if err != nil || c.fits(ctx, space.Freeing(rec.Reserved, blocks.Own())) != nil {
		return false
	}
	unlock, err := promptly(oldest.Lock)(ctx)
	if err != nil {
		return false
	}
	defer unlock()
	// A user may have deleted the later ones meanwhile, and one that is being read stays.
	if all = c.scheduledSnapshots(rec.VolumeID); slices.Index(all, oldest) < 1 || c.delete(ctx, oldest) != nil {
		return false
	}
	c.room.byDisk[rec.Disk].snapshotsGivenUp.Add(1)
	if v := c.volumes.ByID(rec.VolumeID); v != nil {
		lazily(&v.schedule).givenUp.Store(new(time.Now()))
	}
	c.log.Warn("gave up a scheduled snapshot for the room of the next", "name", rec.Name, "id", oldest.WholeID(), "disk", rec.Disk)
	return true
}

// timedName returns a name for a snapshot that the driver takes of a volume now.
func timedName(volumeName, occasion string) string {
	return ident.Derive(volumeName, occasion+time.Now().UTC().Format("-20060102-150405"))
}

// checkSchedule refuses a schedule for storage whose every snapshot would freeze its workload for a whole copy.
func (p *parts) checkSchedule(rec *state.Volume, kind state.Kind) error {
	if kind == state.Directory || rec.Block || len(volume.ScheduleOf(rec)) == 0 {
		return nil
	}
	const fix = "use an image in a pool (--pool, and the parameter disk) or on an XFS or btrfs disk, or leave out " + volume.ScheduleKey
	if kind == state.Device {
		return volume.ErrInvalid.Errorf("each scheduled snapshot would freeze the workload while its plugin's whole device is copied: %s", fix)
	}
	d, err := p.disks.Usable(rec.Disk)
	if err == nil && !d.CanShare(d.Dir) {
		return volume.ErrInvalid.Errorf("disk %q cannot share blocks between files, so each scheduled snapshot would freeze the workload for a whole copy: %s", d.Name, fix)
	}
	return err
}

// scheduleProblems returns one for each thing that may be wrong with a volume's scheduled snapshots, or nil in its place.
func scheduleProblems(v *liveVolume) (failing, givenUp *volume.Problem) {
	schedule := v.schedule.Load()
	if schedule == nil {
		return nil, nil
	}
	if f := schedule.failure.Load(); f != nil && f.inARow >= failuresToReport && volume.ScheduleText(v.Record()) != "" {
		failing = volume.NewImpairment(volume.ScheduleFailing, "its last %d scheduled snapshots have failed: %v", f.inARow, f.last)
	}
	if at := schedule.givenUp.Load(); at != nil && time.Since(*at) < givenUpShown {
		givenUp = volume.NewImpairment(volume.SnapshotsGivenUp, "its oldest scheduled snapshot was given up for the next, last at %s, because disk %q was short of room: free some space, enlarge the pool, or keep fewer",
			at.UTC().Format(time.RFC3339), v.Record().Disk)
	}
	return failing, givenUp
}
