package disk

import (
	"github.com/hostpath-csi/hostpath-csi/internal/linux/watchdog"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/pool"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

// PoolSizeDiffers is the problem of a pool that works, but has another size than its flag gives.
const PoolSizeDiffers volume.Reason = "PoolSizeDiffers"

// problems returns what is wrong with a pool that can be used.
func (p *pooled) problems() (problems []volume.Problem) {
	if holes, err := watchdog.Ask(p.disk.probes.guard, watchdog.ShortWait, p.Holes); err == nil && holes > 0 {
		problems = append(problems, *volume.NewImpairment(volume.Unallocated,
			"%s of pool %q are not allocated in %s, so the pool fails if disk %q fills up: make that much room there, and restart the driver",
			pool.Size(holes), p.Name, p.File(), p.host.Name))
	}
	if problem := p.sizeProblem.Load(); problem != nil {
		problems = append(problems, *problem)
	}
	return problems
}

// grow brings a mounted pool to its configured size if it can, and otherwise returns why the sizes differ.
func (p *pooled) grow(found pool.Found, takes int64) *volume.Problem {
	var problem *volume.Problem
	has, wants := pool.Size(found.Length), pool.Size(p.want.Bytes)
	switch {
	case found.Length > p.want.Bytes:
		problem = volume.NewImpairment(PoolSizeDiffers, "pool %q keeps its %s, since a pool cannot shrink to %s: give it a size of %[2]s or more", p.Name, has, wants)
	case takes > p.granted:
		takes = 0
		problem = volume.NewImpairment(PoolSizeDiffers, "pool %q keeps its %s, and has not grown to %s: %v", p.Name, has, wants, p.whyNotGranted())
	}
	// Even without new bytes, this finishes or takes back a growth that was interrupted.
	if err := p.Grow(found, takes); err != nil {
		return volume.NewImpairment(volume.GrowthFailed, "pool %q could not grow to %s (%v): remove the cause, and restart the driver", p.Name, pool.Size(found.Length+takes), err)
	}
	return problem
}
