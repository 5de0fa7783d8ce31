package engine

import (
	"context"
	"maps"
	"slices"

	"github.com/hostpath-csi/hostpath-csi/internal/records"
	"github.com/hostpath-csi/hostpath-csi/internal/replication/ownership"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/internal/volume/ident"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// A scheduled snapshot stays on the node that took it, also when its volume goes elsewhere.

// takesSnapshotsAlong reports whether the scheduled snapshots of a volume go with the removal of its record. They stay
// if only this node's copy goes, and if the volume's data is gone, since they may then be all that is left of it.
func (p *parts) takesSnapshotsAlong(rec *state.Volume) bool {
	switch home := rec.Replica; {
	case home != nil && !home.View.HasHome(home.Node):
		return false
	case home != nil && home.Role == ownership.Former:
		return home.Erased != 0
	case rec.IsStandby():
		return !p.lacksData(rec)
	}
	return p.backings.Missing(rec) == nil
}

// WithScatteredSnapshots returns the IDs of the volumes that have scheduled snapshots here, and may have some on other nodes.
func (r *Replicas) WithScatteredSnapshots() []string {
	ids, seen := map[string]bool{}, map[string]bool{}
	for _, s := range r.snapshots.Under(records.ScheduledSnapshots) {
		if local := s.Record().VolumeID; !seen[local] {
			seen[local] = true
			if rec := r.volumeRecord(local); ident.IsUUID(local) && (rec == nil || rec.Replica != nil) {
				ids[volume.DescribeSnapshot(s.Record()).VolumeID] = true
			}
		}
	}
	return slices.Collect(maps.Keys(ids))
}

// ScheduledSnapshot is a snapshot as a volume's retention needs to know it.
type ScheduledSnapshot struct {
	ID      string `json:"id"`
	Created int64  `json:"created"` // Unix nanoseconds
}

// ScheduledSnapshots returns this node's scheduled snapshots of a volume, the last first.
func (r *Replicas) ScheduledSnapshots(id string) (list []ScheduledSnapshot) {
	local, _, _ := ident.Split(id)
	for _, s := range r.scheduledSnapshots(local) {
		list = append(list, ScheduledSnapshot{s.WholeID(), s.Record().Created})
	}
	return list
}

// DeleteSnapshot removes a snapshot of this node for good.
func (r *Replicas) DeleteSnapshot(ctx context.Context, id string) error {
	return r.volumeOps.snapshotOps.Delete(ctx, id)
}
