package rig

import (
	"slices"

	"github.com/container-storage-interface/spec/lib/go/csi"

	"github.com/hostpath-csi/hostpath-csi/internal/api/admin/adminpb"
)

// Admin returns a client for the calls that the command line makes beyond CSI.
func (d *Driver) Admin() adminpb.AdminClient { return adminpb.NewAdminClient(d.Conn) }

// Groups returns a client for group snapshots.
func (d *Driver) Groups() csi.GroupControllerClient { return csi.NewGroupControllerClient(d.Conn) }

// Group takes a group snapshot.
func (d *Driver) Group(name string, volumes ...Volume) (*csi.VolumeGroupSnapshot, error) {
	req := &csi.CreateVolumeGroupSnapshotRequest{Name: name}
	for _, v := range volumes {
		req.SourceVolumeIds = append(req.SourceVolumeIds, v.ID)
	}
	resp, err := d.Groups().CreateVolumeGroupSnapshot(d.Context(), req)
	return resp.GetGroupSnapshot(), err
}

// DeleteGroup removes a group snapshot.
func (d *Driver) DeleteGroup(id string) error {
	_, err := d.Groups().DeleteVolumeGroupSnapshot(d.Context(), &csi.DeleteVolumeGroupSnapshotRequest{GroupSnapshotId: id})
	return err
}

// MemberOf returns the ID of the volume's snapshot in a group, or "" if it has none.
func (v Volume) MemberOf(group *csi.VolumeGroupSnapshot) string {
	for _, s := range group.GetSnapshots() {
		if s.GetSourceVolumeId() == v.ID {
			return s.GetSnapshotId()
		}
	}
	return ""
}

// Modify changes the volume's mutable parameters.
func (v Volume) Modify(mutable Params) error {
	_, err := v.Driver.Controller.ControllerModifyVolume(v.Driver.Context(), &csi.ControllerModifyVolumeRequest{VolumeId: v.ID, MutableParameters: mutable})
	return err
}

// Schedule gives the volume a snapshot schedule.
func (v Volume) Schedule(text string) error {
	return v.Modify(Params{"hostpath.csi.local/snapshot-schedule": text})
}

// TrySnapshots returns the IDs of the volume's snapshots, oldest first.
func (v Volume) TrySnapshots() (ids []string, err error) {
	resp, err := v.Driver.Controller.ListSnapshots(v.Driver.Context(), &csi.ListSnapshotsRequest{SourceVolumeId: v.ID})
	entries := resp.GetEntries()
	slices.SortFunc(entries, func(a, b *csi.ListSnapshotsResponse_Entry) int {
		return a.GetSnapshot().GetCreationTime().AsTime().Compare(b.GetSnapshot().GetCreationTime().AsTime())
	})
	for _, entry := range entries {
		ids = append(ids, entry.GetSnapshot().GetSnapshotId())
	}
	return ids, err
}

// Snapshots is TrySnapshots, and ends the test at an error.
func (v Volume) Snapshots() []string {
	v.Driver.t.Helper()
	ids, err := v.TrySnapshots()
	Check(v.Driver.t, err)
	return ids
}

// Revert restores the volume to a snapshot. It returns the ID of a new snapshot that holds the replaced content.
func (v Volume) Revert(snapshotID string) (string, error) {
	resp, err := v.Driver.Admin().Revert(v.Driver.Context(), &adminpb.RevertRequest{VolumeId: v.ID, SnapshotId: snapshotID})
	return resp.GetReplaced().GetId(), err
}

// RevertDiscarding is Revert, but does not keep the replaced content.
func (v Volume) RevertDiscarding(snapshotID string) error {
	_, err := v.Driver.Admin().Revert(v.Driver.Context(), &adminpb.RevertRequest{VolumeId: v.ID, SnapshotId: snapshotID, DiscardCurrent: true})
	return err
}

// Undelete brings the volume back, under a new name, or under its old one if name is empty.
func (v Volume) Undelete(name string) error {
	_, err := v.Driver.Admin().Undelete(v.Driver.Context(), &adminpb.UndeleteRequest{VolumeId: v.ID, Name: name})
	return err
}

// Purge removes the deleted volume for good.
func (v Volume) Purge() error {
	_, err := v.Driver.Admin().Purge(v.Driver.Context(), &adminpb.PurgeRequest{VolumeId: v.ID})
	return err
}

// Deleted returns the names of the volumes that can be undeleted, in order.
func (d *Driver) Deleted() (names []string) {
	d.t.Helper()
	resp, err := d.Admin().ListVolumes(d.Context(), &adminpb.ListRequest{Deleted: true})
	Check(d.t, err)
	for _, v := range resp.GetVolumes() {
		names = append(names, v.GetName())
	}
	slices.Sort(names)
	return names
}
