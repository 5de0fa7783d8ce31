package hostvol

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"time"

	"golang.org/x/sync/singleflight"

	"github.com/hostpath-csi/hostpath-csi/internal/filesystem"
)

// statePatience is how long the state's disk may take to answer before it counts as failed. Probes have deadlines.
const statePatience = 3 * time.Second

// stateWatch looks after the state file of a running driver.
type stateWatch struct {
	opened fs.FileInfo
	checks singleflight.Group // so that a disk that hangs holds one thread, however often it is asked about
}

// StateProblem returns why changes cannot be recorded, or nil if they can. Teardown records none, and goes on.
func (m *Manager) StateProblem() *Problem {
	var err error
	select {
	case result := <-m.stateWatch.checks.DoChan("", func() (any, error) { return nil, m.checkState() }):
		err = result.Err
	case <-time.After(statePatience):
		err = fmt.Errorf("the disk of %s does not answer", m.cfg.DataDir)
	}
	if err == nil {
		return nil
	}
	return &Problem{StateFailed, fmt.Sprintf("no change can be recorded, since %v: volumes can still be unmounted; look for the cause in the kernel's log, repair the disk, then restart the driver", err), true}
}

func (m *Manager) checkState() error {
	if err := filesystem.Check(m.cfg.DataDir); err != nil {
		return fmt.Errorf("the filesystem of %s %w", m.cfg.DataDir, err)
	}
	// Commits would go on succeeding, into a file that the next start cannot find.
	if now, err := os.Stat(m.cfg.statePath()); errors.Is(err, fs.ErrNotExist) || err == nil && !os.SameFile(now, m.stateWatch.opened) {
		return fmt.Errorf("state file %s has been removed, replaced or unmounted", m.cfg.statePath())
	}
	// A full disk is a problem of its own, and deletes must still reach this node to fix it.
	if err := m.store.LastFailure(); err == nil || isFull(err) {
		return nil
	}
	if err := m.store.TryWriting(); err != nil && !isFull(err) {
		return fmt.Errorf("the driver could not %w", err)
	}
	return nil
}
