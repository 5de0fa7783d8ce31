package engine

import (
	"os"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/disk"
	"github.com/hostpath-csi/hostpath-csi/internal/records"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

const (
	// paceWindow is about how long it takes to give a snapshot up on a busy disk. A pace counts this one and the last.
	paceWindow = time.Second
	// paceMemory is how long a burst of writes is expected to come again.
	paceMemory = time.Hour
)

// pace learns how much room a disk's images take at once by overwriting what their snapshots share. On a small pool
// that can be more than the reserve, which would then be gone before a snapshot had been given up.
type pace struct {
	free             int64 // at the last look
	window           time.Time
	taken, takenLast int64 // in the window that began then, and in the one before

	burst     int64
	burstSeen time.Time
}

// observe notes a disk's free bytes, and returns how many to keep free. Others take room too, so a burst counts only
// as far as the images that are being written could have caused it. mostOverwritten tells that, and may be slow.
func (p *pace) observe(now time.Time, free, reserve int64, mostOverwritten func() int64) int64 {
	if now.Sub(p.window) >= paceWindow {
		p.window, p.taken, p.takenLast = now, 0, p.taken
	}
	fall := p.free - free
	if p.free = free; now.Sub(p.burstSeen) > paceMemory {
		p.burst = 0
	}
	if p.taken += max(fall, 0); fall > 0 && p.taken+p.takenLast > reserve {
		if burst := min(p.taken+p.takenLast, fastestWrites, mostOverwritten()); burst > 0 && burst >= p.burst {
			p.burst, p.burstSeen = burst, now
		}
	}
	return p.burst
}

// mostOverwritten returns the size of the scheduled images on a disk that have just been written to.
func (k *roomKeeper) mostOverwritten(d *disk.Disk) (bytes int64) {
	for _, v := range k.volumes.Under(records.ScheduledVolumes) {
		if rec := v.Record(); rec.Disk == d.Name && rec.Kind == state.Image && k.isMounted(rec) {
			if info, err := os.Stat(k.backings.Path(rec)); err == nil && time.Since(info.ModTime()) < 2*paceWindow {
				bytes += rec.Bytes
			}
		}
	}
	return bytes
}
