// Package schedule takes the snapshots that volumes' schedules ask for, and prunes them. It stores nothing: what is due,
// and what is kept, follows from the snapshots that exist. Backup schedules use the same rules, in plan.go.
//
// The only timer is the work queue that Start makes. The queue runs takeIfDue for each volume, which asks UntilDue, calls
// Node.Take, and then releases what Surplus returns. From snapshots.Snapshots.Take on, the path is that of a user's snapshot.
package schedule

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/hashicorp/go-hclog"

	"github.com/hostpath-csi/hostpath-csi/internal/schedule/queue"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

// takenAtOnce bounds the snapshots under way for one plugin on one disk, so that a start after an outage does not
// stall the workloads, and a disk that hangs delays no other.
const takenAtOnce = 2

// Volumes are the volumes of this node that have a snapshot schedule.
type Volumes interface {
	// Watch calls changed with the ID of each such volume: now, and whenever a schedule begins or changes.
	Watch(changed func(id string))
	// Of reports false for a volume that has no schedule, or is gone.
	Of(id string) (Scheduled, bool)
	// Take takes a scheduled snapshot. It returns context.Canceled if it was interrupted for a user's request.
	Take(ctx context.Context, id string) error
}

// Snapshots releases the schedule's hold on a snapshot. It refuses one that is in use with volume.ErrPrecondition.
type Snapshots interface {
	ReleaseScheduled(ctx context.Context, id string) error
}

// Config is what the schedules need of this node.
type Config struct {
	Volumes   Volumes
	Snapshots Snapshots
	Log       hclog.Logger
}

type scheduler struct {
	volumes   Volumes
	snapshots Snapshots
	log       hclog.Logger
}

// Start runs the schedules until ctx ends, which also interrupts the snapshots that are under way.
func Start(ctx context.Context, cfg Config) {
	s := scheduler{volumes: cfg.Volumes, snapshots: cfg.Snapshots, log: cfg.Log}
	work := queue.New(queue.Config[string]{
		Run: s.takeIfDue, MinBackoff: MinBackoff, MaxBackoff: MaxBackoff, OnFailure: s.logFailure,
		Limit: takenAtOnce, Group: s.storageOf,
	})
	work.Start(ctx)
	s.volumes.Watch(work.RunNow)
}

// takeIfDue returns when to check the volume again. It prunes only after a new snapshot has been taken.
func (s scheduler) takeIfDue(ctx context.Context, id string) (time.Duration, error) {
	v, isScheduled := s.volumes.Of(id)
	if !isScheduled {
		return queue.Never, nil
	}
	if len(v.Snapshots) > 0 {
		if wait := UntilDue(id, v.Schedule, v.Warmup, v.Snapshots[0].Created); wait > 0 {
			return min(wait, ClockCheckInterval), nil
		}
	}
	err := s.volumes.Take(ctx, id)
	v, isScheduled = s.volumes.Of(id)
	switch {
	case !isScheduled || errors.Is(err, context.Canceled):
		return 0, nil
	case err != nil:
		return v.Schedule.Shortest(), err
	}
	s.prune(ctx, v)
	return 0, nil
}

func (s scheduler) prune(ctx context.Context, v Scheduled) {
	for _, snapshot := range slices.Backward(Surplus(v.Schedule, v.Warmup.End, v.Snapshots, createdOf)) {
		// A snapshot that is being restored is refused, and is pruned after a later one.
		if err := s.snapshots.ReleaseScheduled(ctx, snapshot.ID); err != nil && ctx.Err() == nil && !errors.Is(err, volume.ErrPrecondition) {
			s.log.Warn("a scheduled snapshot could not be pruned, which will be retried", "name", snapshot.Name, "id", snapshot.ID, "error", err)
		}
	}
}

func createdOf(s volume.Snapshot) time.Time { return s.Created }

func (s scheduler) storageOf(id string) string {
	v, _ := s.volumes.Of(id)
	return v.Disk + "/" + v.Plugin
}

func (s scheduler) logFailure(id string, err error, retry time.Duration) {
	v, _ := s.volumes.Of(id)
	s.log.Warn("a scheduled snapshot failed", "name", v.Name, "id", id, "next_try", retry.String(), "error", err)
}
