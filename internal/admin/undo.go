package admin

import (
	"context"
	"slices"

	"github.com/hostpath-csi/hostpath-csi/internal/admin/adminpb"
	"github.com/hostpath-csi/hostpath-csi/internal/ident"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/internal/wire"
	"github.com/hostpath-csi/hostpath-csi/pkg/hostvol"
)

func (l *local) listDeleted(req *adminpb.ListRequest) *adminpb.ListVolumesResponse {
	page := &adminpb.ListVolumesResponse{}
	list := l.engine.Deleted().List
	if req.GetStandbys() {
		list = l.engine.Deleted().ListWithStandbys
	}
	for _, v := range list(req.GetAfter()) {
		if !wanted(req, v.ID, v.Name, v.Claim, v.NomadID()) {
			continue
		}
		described := l.addHomes(describeVolume(v.Volume))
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
	if s, err := l.engine.Snapshots().Get(req.GetSnapshotId()); err == nil && s.VolumeID == req.GetVolumeId() {
		if err := l.replicas.Acquire(ctx, req.GetVolumeId()); err != nil {
			return nil, err
		}
	}
	var replaced volume.Snapshot
	err := l.mounts.WhileUnmounted(ctx, req.GetVolumeId(), func() (err error) {
		replaced, err = l.engine.Reverts().Revert(ctx, req.GetVolumeId(), req.GetSnapshotId(), req.GetDiscardCurrent())
		return err
	})
	l.logChange("Revert", req.GetVolumeId(), err, "snapshot", req.GetSnapshotId(), "replaced", replaced.ID)
	if err != nil || replaced.ID == "" {
		return &adminpb.RevertResponse{}, err
	}
	return &adminpb.RevertResponse{Replaced: l.describeSnapshot(replaced)}, nil
}

func (l *local) Undelete(ctx context.Context, req *adminpb.UndeleteRequest) (*adminpb.Volume, error) {
	v, err := l.engine.Deleted().Undelete(ctx, req.GetVolumeId(), req.GetName())
	l.logChange("Undelete", "", err, "name", v.Name, "id", req.GetVolumeId())
	return l.addHomes(describeVolume(v)), err
}

func (l *local) Purge(ctx context.Context, req *adminpb.PurgeRequest) (*adminpb.PurgeResponse, error) {
	err := l.engine.Deleted().Purge(ctx, req.GetVolumeId())
	l.logChange("Purge", "", err, "id", req.GetVolumeId())
	return &adminpb.PurgeResponse{}, err
}

func (s *socket) Revert(ctx context.Context, req *adminpb.RevertRequest) (*adminpb.RevertResponse, error) {
	key, err := s.cluster.Locate(ctx, req.GetVolumeId())
	if err != nil {
		return nil, err
	}
	// A snapshot stays where it was taken. If that is a standby now, the idle volume goes there.
	if at := ident.Node(req.GetSnapshotId()); at != "" && at != key {
		page, err := s.ListVolumes(ctx, &adminpb.ListRequest{Node: key, Match: req.GetVolumeId(), Standbys: true, MountsOnly: true})
		if err != nil {
			return nil, err
		}
		for _, v := range page.GetVolumes() {
			isStandby := slices.ContainsFunc(v.GetHomes(), func(h *adminpb.Home) bool { return h.GetNode() == at && h.GetRole() == string(volume.StandbyHome) })
			if isStandby && len(v.GetMounts()) > 0 {
				return nil, hostvol.ErrPrecondition.Errorf("volume %q: it is still mounted at %q: stop the workload, then revert it again", v.GetName(), v.GetMounts()[0])
			} else if isStandby {
				key = at
			}
		}
	}
	return route(ctx, s, key, req, s.local.Revert, adminpb.AdminClient.Revert)
}

func (s *socket) Undelete(ctx context.Context, req *adminpb.UndeleteRequest) (*adminpb.Volume, error) {
	return routeToVolume(ctx, s, req, s.local.Undelete, adminpb.AdminClient.Undelete)
}

func (s *socket) Purge(ctx context.Context, req *adminpb.PurgeRequest) (*adminpb.PurgeResponse, error) {
	if req.GetNode() != "" {
		return route(ctx, s, req.GetNode(), req, s.local.Purge, adminpb.AdminClient.Purge)
	}
	return routeToVolume(ctx, s, req, s.local.Purge, adminpb.AdminClient.Purge)
}
