package admin

import (
	"context"

	"github.com/hostpath-csi/hostpath-csi/internal/api/admin/adminpb"
	"github.com/hostpath-csi/hostpath-csi/internal/api/wire"
)

// describeTenancy returns nil unless the driver is a Nomad task.
func (l *local) describeTenancy(ctx context.Context) *adminpb.Tenancy {
	status := l.Tenants.Check(ctx)
	if !status.IsNomadTask {
		return nil
	}
	described := &adminpb.Tenancy{SeveralNamespaces: status.SeveralNamespaces}
	if status.ListError != nil {
		described.ListError = wire.Text("Nomad's list of volumes cannot be read, so another namespace's delete may be kept for an undelete rather than refused; " + status.ListError.Error())
	}
	return described
}

func (l *local) Give(ctx context.Context, req *adminpb.GiveRequest) (*adminpb.GiveResponse, error) {
	err := l.Tenants.Give(ctx, req.GetVolumeId(), req.GetOwner())
	l.logChange("Give", req.GetVolumeId(), err, "owner", req.GetOwner())
	return &adminpb.GiveResponse{}, err
}

func (l *local) UndeleteSnapshot(ctx context.Context, req *adminpb.UndeleteSnapshotRequest) (*adminpb.Snapshot, error) {
	s, err := l.Engine.DeletedSnapshots().Undelete(ctx, req.GetSnapshotId(), req.GetName())
	l.logChange("UndeleteSnapshot", "", err, "name", s.Name, "id", req.GetSnapshotId())
	return l.describeSnapshot(s), err
}

func (l *local) PurgeSnapshot(ctx context.Context, req *adminpb.PurgeSnapshotRequest) (*adminpb.PurgeResponse, error) {
	err := l.Engine.DeletedSnapshots().Purge(ctx, req.GetSnapshotId())
	l.logChange("PurgeSnapshot", "", err, "id", req.GetSnapshotId())
	return &adminpb.PurgeResponse{}, err
}
