package attach

import (
	"sync"

	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

// failedCleanups holds, for each volume, a clean-up that has failed where no caller could be left to repeat it: a thaw,
// or the release of a raw image's loop device. It is repeated at each health check, and is a problem until it succeeds.
type failedCleanups struct {
	byVolume sync.Map // of *cleanup
}

type cleanup struct {
	mu  sync.Mutex
	run func() *volume.Problem
}

func (f *failedCleanups) add(id string, run func() *volume.Problem) {
	f.byVolume.Store(id, &cleanup{run: run})
}

// retry repeats a volume's failed clean-up, if it has one, and returns the problem if it fails again.
func (f *failedCleanups) retry(id string) *volume.Problem {
	stored, found := f.byVolume.Load(id)
	if !found {
		return nil
	}
	c := stored.(*cleanup)
	c.mu.Lock()
	defer c.mu.Unlock()
	if now, _ := f.byVolume.Load(id); now != stored {
		return nil // Another caller has just finished it.
	}
	problem := c.run()
	if problem == nil {
		f.byVolume.CompareAndDelete(id, stored)
	}
	return problem
}
