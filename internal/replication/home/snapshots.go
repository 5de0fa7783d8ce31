package home

import (
	"cmp"
	"context"
	"maps"
	"slices"

	"github.com/hostpath-csi/hostpath-csi/internal/engine/live"
	"github.com/hostpath-csi/hostpath-csi/internal/engine/snapshots"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/fspath"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/watchdog"
	"github.com/hostpath-csi/hostpath-csi/internal/records"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/disk"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/snapshotter"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/internal/volume/ident"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// Snapshots are this node's snapshots of volumes that have, or have had, other homes.
type Snapshots struct {
	store       *records.Store
	volumes     *live.Volumes
	snapshots   *live.Snapshots
	disks       *disk.Set
	layers      snapshotter.Layerer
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

// WithShared returns the IDs of the volumes that have snapshots here, and may have them on other nodes too.
func (ss *Snapshots) WithShared() []string {
	ids, seen := map[string]bool{}, map[string]bool{}
	for _, s := range ss.snapshots.All() {
		if local := s.Record().VolumeID; !seen[local] && !s.Record().IsMoment() && s.Record().Phase == state.Ready {
			seen[local] = true
			if rec := ss.volumes.RecordOf(local); ident.IsUUID(local) && (rec == nil || rec.Replica != nil) {
				ids[volume.DescribeSnapshot(s.Record()).VolumeID] = true
			}
		}
	}
	return slices.Collect(maps.Keys(ids))
}

// Records returns this node's whole snapshots of a volume, deleted ones too, the oldest first. It looks at no disk.
func (ss *Snapshots) Records(id string) (list []*state.Snapshot) {
	local, _, _ := ident.Split(id)
	for _, s := range ss.snapshots.Ready(local) {
		if rec := s.Record(); volume.DescribeSnapshot(rec).VolumeID == id {
			list = append(list, rec)
		}
	}
	slices.SortFunc(list, ByAge)
	return list
}

// ByAge orders snapshots in the same way on every node, the oldest first.
func ByAge(a, b *state.Snapshot) int {
	return cmp.Or(cmp.Compare(a.Created, b.Created), cmp.Compare(a.ID, b.ID))
}

// IsSound reports whether nothing is known to be wrong with the data of one of this node's snapshots.
func (ss *Snapshots) IsSound(rec *state.Snapshot) bool {
	d := ss.disks.Named(rec.Disk)
	if d == nil || d.Usable(watchdog.ShortWait) != nil || fspath.IsAbsent(d.PathOf(rec)) {
		return false
	}
	return !rec.Layered || ss.layers.Damage(d.PathOf(rec)) == nil
}

// RemovalOf tells whether this node has had the snapshot with a UUID, and why it has it no more.
func (ss *Snapshots) RemovalOf(id string) (why state.Removal, hasHad bool) {
	return ss.store.RemovalOf(id)
}

// Amend takes the name, the owner and the time of a delete from another node's record, if that is the later.
func (ss *Snapshots) Amend(ctx context.Context, theirs *state.Snapshot) error {
	return ss.snapshotOps.AmendCopy(ctx, theirs)
}

// Remove removes this node's copy of a snapshot.
func (ss *Snapshots) Remove(ctx context.Context, rec *state.Snapshot, why state.Removal) error {
	if why == state.Expired {
		return ss.snapshotOps.ReleaseScheduled(ctx, rec.WholeID())
	}
	return ss.snapshotOps.RemoveCopy(ctx, rec.ID, why)
}
