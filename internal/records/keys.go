package records

import (
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// Key selects some of a table's records, for Table.Under to find without looking at the others.
type Key struct{ index, value string }

// The keys of volumes, and of snapshots, that take no value.
var (
	DeletedVolumes     = Key{index: "deleted"}
	InlineVolumes      = Key{index: "inline"}
	ReplicatedVolumes  = Key{index: "replicated"} // those that have, or have had, other homes
	BackedUpVolumes    = Key{index: "backed up"}  // those with a schedule for backups
	ScheduledVolumes   = Key{index: "scheduled"}
	PromisedVolumes    = Key{index: "promised"} // those that hold room on their disks
	ScheduledSnapshots = Key{index: "scheduled"}
	DeletedSnapshots   = Key{index: "deleted"}
)

// FormerlyNamed selects the volumes that their plugins know by a name which they no longer hold.
func FormerlyNamed(name string) Key { return Key{"former name", name} }

// SnapshotsOf selects the snapshots of the volume with a UUID or a static name, but for its moments.
func SnapshotsOf(volumeID string) Key { return Key{"volume", volumeID} }

// MomentsOf selects the moments of the volume with a UUID.
func MomentsOf(volumeID string) Key { return Key{"moments", volumeID} }

// GroupWithID selects the members of a group snapshot by its UUID.
func GroupWithID(id string) Key { return Key{"group", id} }

// GroupNamed selects the members of a group snapshot by its name.
func GroupNamed(name string) Key { return Key{"group name", name} }

func volumeKeys(v *state.Volume) (keys []Key) {
	if Reservation(v) > 0 {
		keys = append(keys, PromisedVolumes)
	}
	switch {
	case v.IsStandby(): // Its primary takes the snapshots, and says when it goes.
	case v.Deleted != 0:
		keys = append(keys, DeletedVolumes)
	case volume.ScheduleText(v) != "":
		keys = append(keys, ScheduledVolumes)
	}
	if len(volume.BackupScheduleOf(v)) > 0 && !v.IsStandby() && v.Deleted == 0 {
		keys = append(keys, BackedUpVolumes)
	}
	if v.Replica != nil {
		keys = append(keys, ReplicatedVolumes)
	}
	if known := volume.NameForPlugin(v); known != v.HeldName() {
		keys = append(keys, FormerlyNamed(known))
	}
	if v.Maker == state.Pod {
		keys = append(keys, InlineVolumes)
	}
	return keys
}

func snapshotKeys(s *state.Snapshot) []Key {
	if s.IsMoment() {
		return []Key{MomentsOf(s.VolumeID)}
	}
	keys := []Key{SnapshotsOf(s.VolumeID)}
	if s.HasHold(state.ScheduleHold) {
		keys = append(keys, ScheduledSnapshots)
	}
	if s.Group.ID != "" {
		keys = append(keys, GroupWithID(s.Group.ID), GroupNamed(s.Group.Name))
	}
	if s.Deleted != 0 {
		keys = append(keys, DeletedSnapshots)
	}
	return keys
}
