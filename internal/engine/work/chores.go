package work

import (
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/hashicorp/go-hclog"

	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

// RetryInterval is how soon work that no caller waits for is tried again.
const RetryInterval = 30 * time.Second

// Chores holds the failures of work that no caller waits for, and that no listed volume would show. Each is a problem
// of its disk until the work succeeds.
type Chores struct {
	log    hclog.Logger
	mu     sync.Mutex
	failed map[string]failedChore // by the ID of the record that the work is for
}

type failedChore struct {
	disk    string
	problem *volume.Problem
}

// NewChores returns a set without failures.
func NewChores(log hclog.Logger) *Chores { return &Chores{log: log, failed: map[string]failedChore{}} }

// Fail records the problem of a chore.
func (c *Chores) Fail(id, diskName string, problem *volume.Problem) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.failed[id] = failedChore{diskName, problem}
}

// Succeed drops the problem of a chore, if it has one.
func (c *Chores) Succeed(id string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	delete(c.failed, id)
}

// HasFailed reports whether a chore has a problem.
func (c *Chores) HasFailed(id string) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.failed[id].problem != nil
}

// ProblemsOf returns one problem for each reason, since one cause often fails many chores.
func (c *Chores) ProblemsOf(diskName string) (problems []volume.Problem) {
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

// NoteUnremoved reports a volume or a snapshot that the driver should have removed by itself. what describes it.
func (c *Chores) NoteUnremoved(what, name, id, diskName string, cause error) {
	c.log.Error(what+" could not be removed, which will be retried", "name", name, "id", id, "error", cause)
	c.Fail(id, diskName, volume.NewImpairment(volume.RemovalFailed, "%s, %q, could not be removed, and keeps its room (%v): remove the cause, and the driver tries again", what, name, cause))
}
