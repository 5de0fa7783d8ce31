// Package schedule takes the snapshots that volumes' schedules ask for, and prunes them. It stores nothing: what is
// due, and what is kept, follows from the snapshots that there are.
package schedule

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/hashicorp/go-hclog"
	"golang.org/x/sync/semaphore"

	"github.com/hostpath-csi/hostpath-csi/internal/engine"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

const (
	// takenAtOnce bounds the snapshots under way for one plugin on one disk, so that a start after an outage does not
	// stall the workloads, and a disk that hangs delays no other.
	takenAtOnce = 2
	// LongestSleep is how late a jump of the clock may be noticed.
	LongestSleep = 5 * time.Minute
)

// scheduler has a goroutine for each volume with a schedule, which sleeps until that is due.
type scheduler struct {
	engine *engine.Engine
	log    hclog.Logger

	mu     sync.Mutex
	wakers map[string]chan struct{} // by the ID of each volume that is being followed
	lanes  map[lane]*semaphore.Weighted
}

type lane struct{ disk, plugin string }

// Start follows the schedules of an engine that has been started, until that closes. A snapshot that is under way
// then is interrupted.
func Start(e *engine.Engine) {
	s := &scheduler{engine: e, log: e.Log(), wakers: map[string]chan struct{}{}, lanes: map[lane]*semaphore.Weighted{}}
	e.Schedules().Watch(func(id string) { s.wake(e.Lifetime(), id) })
}

// wake has a volume's schedule read again.
func (s *scheduler) wake(ctx context.Context, id string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if waker, isFollowed := s.wakers[id]; isFollowed {
		select {
		case waker <- struct{}{}:
		default:
		}
	} else {
		waker := make(chan struct{}, 1)
		s.wakers[id] = waker
		go s.follow(ctx, id, waker)
	}
}

// leave reports whether a follower may end. It may not if its volume has got a schedule again meanwhile.
func (s *scheduler) leave(id string) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if _, isScheduled := s.engine.Schedules().Of(id); isScheduled {
		return false
	}
	delete(s.wakers, id)
	return true
}

func (s *scheduler) follow(ctx context.Context, id string, woken <-chan struct{}) {
	var pause time.Duration // after the last failure
	for ctx.Err() == nil {
		v, isScheduled := s.engine.Schedules().Of(id)
		if !isScheduled {
			if s.leave(id) {
				return
			}
			continue
		}
		sleep := min(untilDue(id, v), LongestSleep)
		if sleep <= 0 {
			err := s.take(ctx, id, v)
			if _, isScheduled := s.engine.Schedules().Of(id); err == nil || !isScheduled || errors.Is(err, context.Canceled) {
				pause = 0
				continue
			}
			pause = NextPause(pause, v.Schedule)
			s.log.Warn("a scheduled snapshot failed", "name", v.Name, "id", id, "next_try", pause.String(), "error", err)
			sleep = pause
		}
		select {
		case <-ctx.Done():
		case <-woken:
		case <-time.After(sleep):
		}
	}
}

func untilDue(id string, v engine.Scheduled) time.Duration {
	if len(v.Snapshots) == 0 {
		return 0
	}
	return UntilDue(id, v.Schedule, v.Warmup, v.Snapshots[0].Created)
}

func createdOf(s volume.Snapshot) time.Time { return s.Created }

// take takes a snapshot when it is its turn, and prunes only if that has succeeded.
func (s *scheduler) take(ctx context.Context, id string, v engine.Scheduled) error {
	turn := s.lane(lane{v.Disk, v.Plugin})
	if err := turn.Acquire(ctx, 1); err != nil {
		return err
	}
	defer turn.Release(1)
	if _, isScheduled := s.engine.Schedules().Of(id); !isScheduled {
		return nil
	}
	if err := s.engine.Schedules().Take(ctx, id); err != nil {
		return err
	}
	v, isScheduled := s.engine.Schedules().Of(id)
	if !isScheduled {
		return nil
	}
	for _, snapshot := range slices.Backward(Surplus(v.Schedule, v.Warmup.Settled, v.Snapshots, createdOf)) {
		// One that is being restored is refused, and goes after a later snapshot.
		if err := s.engine.Snapshots().Delete(ctx, snapshot.ID); err != nil && ctx.Err() == nil && !errors.Is(err, volume.ErrPrecondition) {
			s.log.Warn("a scheduled snapshot could not be pruned, which will be retried", "name", snapshot.Name, "id", snapshot.ID, "error", err)
		}
	}
	return nil
}

func (s *scheduler) lane(l lane) *semaphore.Weighted {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.lanes[l] == nil {
		s.lanes[l] = semaphore.NewWeighted(takenAtOnce)
	}
	return s.lanes[l]
}
