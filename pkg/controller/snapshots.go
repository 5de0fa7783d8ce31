package controller

import (
	"context"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/hostpath-csi/hostpath-csi/pkg/hostvol"
	"github.com/hostpath-csi/hostpath-csi/pkg/internal/translate"
)

func snapshot(s hostvol.Snapshot) *csi.Snapshot {
	return &csi.Snapshot{SnapshotId: s.ID, SourceVolumeId: s.VolumeID, SizeBytes: s.Bytes, CreationTime: timestamppb.New(s.Created), ReadyToUse: true}
}

// CreateSnapshot snapshots a volume.
func (s *Server) CreateSnapshot(ctx context.Context, req *csi.CreateSnapshotRequest) (*csi.CreateSnapshotResponse, error) {
	if req.GetSourceVolumeId() == "" {
		return nil, translate.Missing("source_volume_id")
	}
	made, err := s.volumes.CreateSnapshot(ctx, req.GetName(), req.GetSourceVolumeId(), ownParameters(req.GetParameters()))
	return &csi.CreateSnapshotResponse{Snapshot: snapshot(made)}, err
}

// DeleteSnapshot removes a snapshot.
func (s *Server) DeleteSnapshot(ctx context.Context, req *csi.DeleteSnapshotRequest) (*csi.DeleteSnapshotResponse, error) {
	if req.GetSnapshotId() == "" {
		return nil, translate.Missing("snapshot_id")
	}
	return &csi.DeleteSnapshotResponse{}, s.volumes.DeleteSnapshot(ctx, req.GetSnapshotId())
}

// GetSnapshot returns a snapshot.
func (s *Server) GetSnapshot(_ context.Context, req *csi.GetSnapshotRequest) (*csi.GetSnapshotResponse, error) {
	if req.GetSnapshotId() == "" {
		return nil, translate.Missing("snapshot_id")
	}
	found, err := s.volumes.GetSnapshot(req.GetSnapshotId())
	return &csi.GetSnapshotResponse{Snapshot: snapshot(found)}, err
}
