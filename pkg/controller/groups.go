package controller

import (
	"context"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/hostpath-csi/hostpath-csi/internal/api/rpcerror"
	"github.com/hostpath-csi/hostpath-csi/internal/engine"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/hostvol"
	"github.com/hostpath-csi/hostpath-csi/pkg/internal/translate"
)

// GroupServer implements csi.GroupControllerServer.
type GroupServer struct {
	csi.UnimplementedGroupControllerServer
	engine *engine.Engine
}

// NewGroupServer returns the service for group snapshots of a node's volumes.
func NewGroupServer(volumes *hostvol.Manager) *GroupServer {
	return &GroupServer{engine: (*engine.Engine)(volumes)}
}

// GroupCapabilities returns what a GroupServer can do.
func GroupCapabilities() []*csi.GroupControllerServiceCapability {
	return []*csi.GroupControllerServiceCapability{{Type: &csi.GroupControllerServiceCapability_Rpc{
		Rpc: &csi.GroupControllerServiceCapability_RPC{Type: csi.GroupControllerServiceCapability_RPC_CREATE_DELETE_GET_VOLUME_GROUP_SNAPSHOT},
	}}}
}

// GroupControllerGetCapabilities returns GroupCapabilities.
func (*GroupServer) GroupControllerGetCapabilities(context.Context, *csi.GroupControllerGetCapabilitiesRequest) (*csi.GroupControllerGetCapabilitiesResponse, error) {
	return &csi.GroupControllerGetCapabilitiesResponse{Capabilities: GroupCapabilities()}, nil
}

func groupSnapshot(g volume.Group) *csi.VolumeGroupSnapshot {
	out := &csi.VolumeGroupSnapshot{GroupSnapshotId: g.ID, CreationTime: timestamppb.New(g.Created), ReadyToUse: true}
	for _, member := range g.Snapshots {
		out.Snapshots = append(out.Snapshots, snapshot(member))
	}
	return out
}

// CreateVolumeGroupSnapshot snapshots volumes at one instant.
func (s *GroupServer) CreateVolumeGroupSnapshot(ctx context.Context, req *csi.CreateVolumeGroupSnapshotRequest) (_ *csi.CreateVolumeGroupSnapshotResponse, err error) {
	defer rpcerror.Convert(req, &err)
	made, err := s.engine.Groups().Create(ctx, req.GetName(), req.GetSourceVolumeIds(), translate.OwnParameters(req.GetParameters()))
	return &csi.CreateVolumeGroupSnapshotResponse{GroupSnapshot: groupSnapshot(made)}, err
}

// DeleteVolumeGroupSnapshot removes a group, with all of its snapshots.
func (s *GroupServer) DeleteVolumeGroupSnapshot(ctx context.Context, req *csi.DeleteVolumeGroupSnapshotRequest) (_ *csi.DeleteVolumeGroupSnapshotResponse, err error) {
	defer rpcerror.Convert(req, &err)
	if req.GetGroupSnapshotId() == "" {
		return nil, translate.Missing("group_snapshot_id")
	}
	return &csi.DeleteVolumeGroupSnapshotResponse{}, s.engine.Groups().Delete(ctx, req.GetGroupSnapshotId(), req.GetSnapshotIds())
}

// GetVolumeGroupSnapshot returns a group.
func (s *GroupServer) GetVolumeGroupSnapshot(_ context.Context, req *csi.GetVolumeGroupSnapshotRequest) (_ *csi.GetVolumeGroupSnapshotResponse, err error) {
	defer rpcerror.Convert(req, &err)
	if req.GetGroupSnapshotId() == "" {
		return nil, translate.Missing("group_snapshot_id")
	}
	found, err := s.engine.Groups().Get(req.GetGroupSnapshotId(), req.GetSnapshotIds())
	return &csi.GetVolumeGroupSnapshotResponse{GroupSnapshot: groupSnapshot(found)}, err
}
