package admin

import (
	"context"

	"github.com/hostpath-csi/hostpath-csi/internal/admin/adminpb"
	"github.com/hostpath-csi/hostpath-csi/internal/ident"
	"github.com/hostpath-csi/hostpath-csi/internal/wire"
	"github.com/hostpath-csi/hostpath-csi/pkg/hostvol"
)

func (l *local) listDeleted(req *adminpb.ListRequest) *adminpb.ListVolumesResponse {
	page := &adminpb.ListVolumesResponse{}
	for _, v := range l.engine.Deleted().List(req.GetAfter()) {
		if !wanted(req, v.ID, v.Name, v.Claim) {
			continue
		}
		described := describeVolume(v.Volume)
		described.Deleted, described.KeptUntil = v.At.Unix(), v.KeptUntil.Unix()
		if v.Problem != nil {
			described.Problems = wire.EncodeProblems([]hostvol.Problem{*v.Problem})
		}
		if page.Volumes = append(page.Volumes, described); len(page.Volumes) == pageSize {
			page.Next = v.ID
			break
		}
	}
	return page
}

func (l *local) Revert(ctx context.Context, req *adminpb.RevertRequest) (*adminpb.RevertResponse, error) {
	replaced, err := l.engine.Reverts().Revert(ctx, req.GetVolumeId(), req.GetSnapshotId())
	l.logChange("Revert", req.GetVolumeId(), err, "snapshot", req.GetSnapshotId(), "replaced", replaced.ID)
	if err != nil || replaced.ID == "" {
		return &adminpb.RevertResponse{}, err
	}
	return &adminpb.RevertResponse{Replaced: l.describeSnapshot(replaced)}, nil
}

func (l *local) Undelete(ctx context.Context, req *adminpb.UndeleteRequest) (*adminpb.Volume, error) {
	v, err := l.engine.Deleted().Undelete(ctx, req.GetVolumeId(), req.GetName())
	l.logChange("Undelete", "", err, "name", v.Name, "id", req.GetVolumeId())
	return describeVolume(v), err
}

func (l *local) Purge(ctx context.Context, req *adminpb.PurgeRequest) (*adminpb.PurgeResponse, error) {
	err := l.engine.Deleted().Purge(ctx, req.GetVolumeId())
	l.logChange("Purge", "", err, "id", req.GetVolumeId())
	return &adminpb.PurgeResponse{}, err
}

func (s *socket) Revert(ctx context.Context, req *adminpb.RevertRequest) (*adminpb.RevertResponse, error) {
	return route(ctx, s, ident.Node(req.GetVolumeId()), req, s.local.Revert, adminpb.AdminClient.Revert)
}

func (s *socket) Undelete(ctx context.Context, req *adminpb.UndeleteRequest) (*adminpb.Volume, error) {
	return route(ctx, s, ident.Node(req.GetVolumeId()), req, s.local.Undelete, adminpb.AdminClient.Undelete)
}

func (s *socket) Purge(ctx context.Context, req *adminpb.PurgeRequest) (*adminpb.PurgeResponse, error) {
	return route(ctx, s, ident.Node(req.GetVolumeId()), req, s.local.Purge, adminpb.AdminClient.Purge)
}
