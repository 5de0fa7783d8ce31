package health

import (
	"github.com/hostpath-csi/hostpath-csi/internal/linux/watchdog"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// Traffic returns the reads and writes of a volume that is in use on devices of its own, and nothing for any other.
func (h *Health) Traffic(id string) []volume.Traffic {
	v, err := h.volumes.Find(id)
	if err != nil {
		return nil
	}
	rec := v.Record()
	if rec.Kind == state.Directory && !volume.IsExternal(rec) {
		return nil
	}
	if ofDisk := h.diskProblem(rec); ofDisk != nil && ofDisk.Reason == volume.DiskHung {
		return nil
	}
	traffic, _ := watchdog.Ask(v.Looks(), watchdog.ShortWait, func() []volume.Traffic {
		traffic := h.attacher.Traffic(rec.ID)
		if len(traffic) > 0 && rec.Kind == state.Directory && !usageOf(v).isWholeFilesystem(h.backings.Path(rec)) {
			return nil
		}
		return traffic
	})
	return traffic
}
