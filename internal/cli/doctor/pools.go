package doctor

import (
	"github.com/hostpath-csi/hostpath-csi/internal/records/recovery"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/disk"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/pool"
)

// poolDevice describes a pool for which the running driver reports no problem.
func (r *Report) poolDevice(p pool.Pool) {
	r.addf(OK, "pool "+p.Name, "%s, fully allocated in %s", pool.Size(p.Look().Length), p.File())
	if isCached(p.File()) {
		r.addf(Note, "direct I/O", "pool %s has none, so its data is cached twice: the data is safe; for direct I/O, keep pools on ext4 or XFS", p.Name)
	}
}

// idlePools reports the pools of a stopped driver.
func (r *Report) idlePools(pools []recovery.Pool) {
	for _, p := range pools {
		switch check := "pool " + p.Name; p.State {
		case disk.PoolAbsent:
			r.addf(Fail, check, "%v", p.Problem)
		case disk.PoolUnmade:
			r.addf(Note, check, "not made yet: the next start makes it, if its disk has the room")
		case disk.PoolUnmounted:
			r.addf(Note, check, "its file is in order, but is not mounted, so the data of its volumes was not looked at: the next start mounts it")
		case disk.PoolMounted:
			r.addf(OK, check, "mounted at %s", p.Dir)
		}
	}
}
