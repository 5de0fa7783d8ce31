package view

import (
	"cmp"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/api/admin/adminpb"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/display"
)

// Snapshot is a snapshot as --json gives it.
type Snapshot struct {
	ID          string       `json:"id"`
	Name        string       `json:"name"`
	Node        string       `json:"node"`  // the first of Nodes
	Nodes       []string     `json:"nodes"` // those that answer and have a copy
	VolumeID    string       `json:"volume_id"`
	VolumeName  string       `json:"volume_name"` // empty once the volume is deleted
	VolumeClaim string       `json:"volume_claim"`
	Bytes       display.Size `json:"bytes"`
	Created     time.Time    `json:"created"`
	MadeBy      string       `json:"made_by"` // user, schedule, revert or divergence
	Group       string       `json:"group"`   // the name of its group snapshot, if it is part of one
	GroupID     string       `json:"group_id"`
	Owner       string       `json:"owner"` // the Nomad namespace that a restore belongs to
	// BeforeConversion says that the volume cannot be reverted to it.
	BeforeConversion bool      `json:"before_conversion,omitempty"`
	Deleted          time.Time `json:"deleted,omitzero"`
	KeptUntil        time.Time `json:"kept_until,omitzero"`
}

// SnapshotOf converts a snapshot.
func SnapshotOf(s *adminpb.Snapshot) Snapshot {
	return Snapshot{
		ID: s.GetId(), Name: s.GetName(), Node: cmp.Or(s.GetNodes()...), Nodes: s.GetNodes(), VolumeID: s.GetVolumeId(), VolumeName: s.GetVolumeName(),
		VolumeClaim: s.GetVolumeClaim(), Bytes: display.Size(s.GetBytes()), Created: FromUnix(s.GetCreated()),
		MadeBy: cmp.Or(s.GetMaker(), "user"), Group: s.GetGroupName(), GroupID: s.GetGroupId(),
		Owner: s.GetOwner(), BeforeConversion: s.GetBeforeConversion(), Deleted: FromUnix(s.GetDeleted()), KeptUntil: FromUnix(s.GetKeptUntil()),
	}
}
