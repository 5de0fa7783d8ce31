package replication

import (
	"context"
	"errors"
	"fmt"

	"github.com/hostpath-csi/hostpath-csi/internal/engine"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// task is work on a volume that no caller waits for. Its failure is a problem of the volume until it succeeds.
type task int

const (
	takingOver task = iota
	settling
	beingFit
	growing
	pruning
	expiring
	taskCount
)

// noteFailure records how a task has ended. Giving way to another request is neither a failure nor a success.
func (f *follower) noteFailure(t task, err error) {
	for _, harmless := range []error{context.Canceled, context.DeadlineExceeded, engine.ErrInUse, volume.ErrPending, volume.ErrNotFound} {
		if errors.Is(err, harmless) {
			return
		}
	}
	f.state.Lock()
	defer f.state.Unlock()
	if err != nil && f.failures[t] == nil && f.lifetime.Err() == nil {
		f.log.Warn("work for a volume's homes has failed, and will be retried", "id", f.id, "error", err)
	}
	f.failures[t] = err
}

func (f *follower) failure(t task) error {
	f.state.Lock()
	defer f.state.Unlock()
	return f.failures[t]
}

// taskProblem returns the gravest failure that still matters in the volume's present role, or nil.
func (f *follower) taskProblem(rec *state.Volume) *volume.Problem {
	for _, p := range []struct {
		task    task
		matters bool
		reason  volume.Reason
		what    string
	}{
		{takingOver, rec.Replica.IsGranted(), volume.StandbyUnfit, "it has been handed to this node, which has failed to take it over"},
		{settling, rec.IsStandby(), volume.StandbyUnfit, "this node has failed to put away what it had as the primary"},
		{beingFit, rec.IsStandby(), volume.StandbyUnfit, "this standby could not take it over"},
		{growing, !rec.IsStandby(), volume.GrowthFailed, "an expansion that a promotion had missed has failed"},
		{pruning, true, volume.DeleteFailed, "old clones for its syncs could not be removed"},
		{expiring, true, volume.DeleteFailed, "a scheduled snapshot whose time is up could not be removed"},
	} {
		if err := f.failure(p.task); err != nil && p.matters {
			return volume.NewImpairment(p.reason, "%s, which is tried again: %v", p.what, err)
		}
	}
	return nil
}

// growTo has the primary expand a volume that another node knows to be larger. That is the case if this node was
// promoted after it had missed an expansion.
func (f *follower) growTo(theirs *state.Volume) {
	rec, err := f.primaryRecord()
	if err != nil || rec.Deleted != 0 {
		return
	}
	f.state.Lock()
	defer f.state.Unlock()
	if f.promised = max(f.promised, theirs.Bytes); rec.Bytes >= f.promised {
		f.failures[growing] = nil
		return
	}
	if f.growing {
		return
	}
	f.growing = true
	go f.grow(f.promised)
}

func (f *follower) grow(bytes int64) {
	expand := f.store.Volumes.Expand // The next mount grows the filesystem.
	if f.store.Mounts.IsMounted(f.id) {
		expand = f.store.Volumes.ExpandFilesystem
	}
	_, err := expand(f.lifetime, f.id, volume.Range{Min: bytes})
	if err != nil {
		err = fmt.Errorf("it is to have %s: %w", volume.Human(bytes), err)
	}
	f.noteFailure(growing, err)
	pause(f.lifetime, keenAsking) // An expansion that fails starts a sync, which would start the next one at once.
	f.state.Lock()
	defer f.state.Unlock()
	f.growing = false
}
