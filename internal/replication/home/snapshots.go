package home

import (
	"context"
	"maps"
	"slices"

	"github.com/hostpath-csi/hostpath-csi/internal/engine/live"
	"github.com/hostpath-csi/hostpath-csi/internal/engine/snapshots"
	"github.com/hostpath-csi/hostpath-csi/internal/records"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/internal/volume/ident"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// Snapshots are this node's snapshots of volumes that may live on other nodes by now. A snapshot stays on the node that
// took it.
type Snapshots struct {
	volumes     *live.Volumes
	snapshots   *live.Snapshots
	snapshotOps *snapshots.Snapshots
}

// Divergence names a snapshot with writes that are not part of its volume's history.
type Divergence struct {
	ID   string `json:"id"`
	Name string `json:"name"`
}

// Divergences returns this node's divergence snapshots of a volume, which it need not have any more.
func (ss *Snapshots) Divergences(id string) []Divergence {
	local, _, _ := ident.Split(id)
	return divergences(ss.snapshots, local)
}

func divergences(table *live.Snapshots, volumeID string) (found []Divergence) {
	for _, s := range table.Under(records.SnapshotsOf(volumeID)) {
		if rec := s.Record(); rec.Maker == state.Divergence && rec.Phase == state.Ready && rec.Deleted == 0 {
			found = append(found, Divergence{s.WholeID(), rec.Name})
		}
	}
	return found
}

// WithScatteredSnapshots returns the IDs of the volumes that have scheduled snapshots here, and may have some on other nodes.
func (ss *Snapshots) WithScatteredSnapshots() []string {
	ids, seen := map[string]bool{}, map[string]bool{}
	for _, s := range ss.snapshots.Under(records.ScheduledSnapshots) {
		if local := s.Record().VolumeID; !seen[local] {
			seen[local] = true
			if rec := ss.volumes.RecordOf(local); ident.IsUUID(local) && (rec == nil || rec.Replica != nil) {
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
func (ss *Snapshots) ScheduledSnapshots(id string) (list []ScheduledSnapshot) {
	local, _, _ := ident.Split(id)
	for _, s := range ss.snapshots.Scheduled(local) {
		list = append(list, ScheduledSnapshot{s.WholeID(), s.Record().Created})
	}
	return list
}

// ReleaseScheduled takes the schedule's hold off a snapshot of this node.
func (ss *Snapshots) ReleaseScheduled(ctx context.Context, id string) error {
	return ss.snapshotOps.ReleaseScheduled(ctx, id)
}
