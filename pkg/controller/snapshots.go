package controller

import (
	"context"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/hostpath-csi/hostpath-csi/internal/api/rpcerror"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/internal/volume/ident"
	"github.com/hostpath-csi/hostpath-csi/pkg/internal/translate"
)

func snapshot(s volume.Snapshot) *csi.Snapshot {
	return &csi.Snapshot{
		SnapshotId: s.ID, SourceVolumeId: s.VolumeID, SizeBytes: s.Bytes, CreationTime: timestamppb.New(s.Created), ReadyToUse: true,
		GroupSnapshotId: s.GroupID,
	}
}

// CreateSnapshot snapshots a volume.
func (s *Server) CreateSnapshot(ctx context.Context, req *csi.CreateSnapshotRequest) (_ *csi.CreateSnapshotResponse, err error) {
	defer rpcerror.Convert(req, &err)
	if req.GetSourceVolumeId() == "" {
		return nil, translate.Missing("source_volume_id")
	}
	made, err := s.engine.Snapshots().Create(ctx, req.GetName(), req.GetSourceVolumeId(), translate.OwnParameters(req.GetParameters()))
	return &csi.CreateSnapshotResponse{Snapshot: snapshot(made)}, err
}

// DeleteSnapshot removes a snapshot.
func (s *Server) DeleteSnapshot(ctx context.Context, req *csi.DeleteSnapshotRequest) (_ *csi.DeleteSnapshotResponse, err error) {
	defer rpcerror.Convert(req, &err)
	if req.GetSnapshotId() == "" {
		return nil, translate.Missing("snapshot_id")
	}
	return &csi.DeleteSnapshotResponse{}, s.engine.Snapshots().Delete(ctx, req.GetSnapshotId())
}

// GetSnapshot returns a snapshot.
func (s *Server) GetSnapshot(ctx context.Context, req *csi.GetSnapshotRequest) (_ *csi.GetSnapshotResponse, err error) {
	defer rpcerror.Convert(req, &err)
	if req.GetSnapshotId() == "" {
		return nil, translate.Missing("snapshot_id")
	}
	found, err := s.findSnapshot(ctx, req.GetSnapshotId())
	return &csi.GetSnapshotResponse{Snapshot: snapshot(found)}, err
}

// findSnapshot also finds a backup, which an orchestrator takes for a snapshot. No list has one, and no delete removes it.
func (s *Server) findSnapshot(ctx context.Context, id string) (volume.Snapshot, error) {
	if ident.IsBackupID(id) {
		found, err := s.engine.Sources().FindBackup(ctx, id)
		return found.AsSnapshot(), err
	}
	return s.engine.Snapshots().Get(id)
}
