package backing

import (
	"github.com/hostpath-csi/hostpath-csi/internal/linux/fspath"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/watchdog"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/moments"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// LacksData reports whether a home is certain to have no copy: its disk is there, without the volume and its last moment.
func (n *Node) LacksData(rec *state.Volume) bool {
	d := n.cfg.Disks.Named(rec.Disk)
	return rec.Managed && d != nil && d.Usable(watchdog.ShortWait) == nil &&
		fspath.IsAbsent(d.VolumePath(rec.ID)) && !moments.Of(d, rec.ID).Has(rec.Replica.History.Last())
}

// Unallocated returns how much of a thick image has no blocks on its disk. An image gets holes if the data
// directory is copied sparsely, and from fstrim before Linux 5.19.
func (n *Node) Unallocated(rec *state.Volume) int64 {
	if !rec.Managed || !volume.IsThickImage(rec) || rec.Phase != state.Ready || rec.Unconfirmed || rec.IsStandby() {
		return 0
	}
	return fspath.Holes(n.Path(rec))
}

// PlanExisting asks a plugin what it would do for a volume that has been made elsewhere, and so is not held to the
// rules for a new request.
func (n *Node) PlanExisting(plugin volume.Plugin, rec *state.Volume) (volume.Plan, error) {
	existing := *rec
	existing.Phase = state.Ready
	plan, err := n.Plan(plugin, &existing, rec.Asked)
	plan.Root = volume.Root{} // The root stays as the workload has left it.
	return plan, err
}
