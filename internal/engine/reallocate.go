package engine

import (
	"context"

	"github.com/hostpath-csi/hostpath-csi/internal/linux/fspath"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// A thick image gets holes if the data directory is copied sparsely, and from fstrim before Linux 5.19.

func isThick(rec *state.Volume) bool { return rec.Kind == state.Image && !rec.Thin }

// unallocated returns how much of a thick image has no blocks on its disk.
func (p *parts) unallocated(rec *state.Volume) int64 {
	if !rec.Managed || !isThick(rec) || rec.Phase != state.Ready || rec.Unconfirmed || rec.IsStandby() {
		return 0
	}
	return fspath.Holes(p.backings.Path(rec))
}

// reallocate fills the holes of a thick image if its disk has the room, and measures the headroom of any volume. That changes no data, so the volume may be
// in use; but a copy would take it for a write. The volume's lock is held.
func (vs *Volumes) reallocate(ctx context.Context, v *liveVolume) {
	defer vs.room.measure(ctx, v)
	rec := v.Record()
	holes := vs.unallocated(rec)
	if holes == 0 || v.CheckUnpinned() != nil {
		return
	}
	plugin, _ := pluginOf(v)
	refiller, refills := plugin.(volume.Refiller)
	if !refills {
		return
	}
	// If there is no room, the volume's health says so.
	_ = vs.disks.Named(rec.Disk).FillHoles(rec.ID, holes, func() error {
		if err := refiller.Refill(ctx, vs.backings.Request(rec, rec.Asked)); err != nil {
			vs.log.Warn("a thick image has holes, which could not be allocated", "name", rec.Name, "id", rec.ID, "error", err)
		} else {
			vs.log.Info("allocated the holes of a thick image", "name", rec.Name, "id", rec.ID, "bytes", holes)
		}
		return nil
	})
}
