package engine

import (
	"fmt"
	"maps"
	"slices"
	"sync"

	"github.com/hostpath-csi/hostpath-csi/internal/linux/fspath"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/watchdog"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/disk"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// chores holds the failures of work that no caller waits for, and that no listed volume would show. Each is a problem
// of its disk until the work succeeds.
type chores struct {
	mu     sync.Mutex
	failed map[string]failedChore // by the ID of the record that the work is for
}

type failedChore struct {
	disk    string
	problem *volume.Problem
}

func (c *chores) fail(id, diskName string, problem *volume.Problem) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.failed == nil {
		c.failed = map[string]failedChore{}
	}
	c.failed[id] = failedChore{diskName, problem}
}

func (c *chores) succeed(id string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	delete(c.failed, id)
}

func (c *chores) hasFailed(id string) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.failed[id].problem != nil
}

// problemsOf returns one problem for each reason, since one cause often fails many chores.
func (c *chores) problemsOf(diskName string) (problems []volume.Problem) {
	c.mu.Lock()
	defer c.mu.Unlock()
	counts := map[volume.Reason]int{}
	for _, id := range slices.Sorted(maps.Keys(c.failed)) {
		if f := c.failed[id]; f.disk == diskName {
			if counts[f.problem.Reason]++; counts[f.problem.Reason] == 1 {
				problems = append(problems, *f.problem)
			}
		}
	}
	for i, p := range problems {
		if more := counts[p.Reason] - 1; more > 0 {
			problems[i].Message += fmt.Sprintf(" (and %d more like it)", more)
		}
	}
	return problems
}

// noteUnremoved reports a volume or a snapshot that the driver should have removed by itself. what describes it.
func (p *parts) noteUnremoved(what, name, id, diskName string, cause error) {
	p.log.Error(what+" could not be removed, which will be retried", "name", name, "id", id, "error", cause)
	p.chores.fail(id, diskName, volume.NewImpairment(volume.RemovalFailed, "%s, %q, could not be removed, and keeps its room (%v): remove the cause, and the driver tries again", what, name, cause))
}

// checkSnapshotData reports a ready snapshot whose data is missing. Otherwise that would show only when it is needed.
func (p *parts) checkSnapshotData(d *disk.Disk, s *liveSnapshot) {
	rec := s.Record()
	key := rec.ID + "/data"
	p.chores.succeed(key)
	// A delete changes the record before it removes the data.
	if rec.Phase == state.Ready && rec.Deleted == 0 && fspath.IsAbsent(d.SnapshotPath(rec.ID)) && d.Usable(watchdog.ShortWait) == nil {
		p.chores.fail(key, d.Name, volume.NewImpairment(volume.SnapshotGone, "the data of snapshot %q is gone from %s: bring it back, or delete the snapshot", rec.Name, d.SnapshotPath(rec.ID)))
	}
	if s.Record() != rec {
		p.chores.succeed(key)
	}
}
