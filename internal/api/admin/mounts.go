package admin

import (
	"context"

	"github.com/hostpath-csi/hostpath-csi/internal/api/admin/adminpb"
	"github.com/hostpath-csi/hostpath-csi/internal/server/persist"
)

func (s *Socket) Persist(ctx context.Context, req *adminpb.PersistRequest) (*adminpb.PersistResponse, error) {
	err := s.Mounts.Add(ctx, persist.Mount{Volume: req.GetVolumeId(), Target: req.GetTarget(), ReadOnly: req.GetReadOnly()})
	s.logChange("Persist", req.GetVolumeId(), err, "target", req.GetTarget())
	return &adminpb.PersistResponse{}, err
}

func (s *Socket) Unmount(ctx context.Context, req *adminpb.UnmountRequest) (*adminpb.UnmountResponse, error) {
	err := s.Mounts.Unmount(ctx, req.GetVolumeId(), req.GetTarget())
	if err == nil {
		s.Replicas.AwaitFinalSync(ctx, req.GetVolumeId())
	}
	s.logChange("Unmount", req.GetVolumeId(), err, "target", req.GetTarget())
	return &adminpb.UnmountResponse{}, err
}
