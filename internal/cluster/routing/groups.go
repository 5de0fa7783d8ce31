package routing

import (
	"cmp"
	"context"

	"github.com/container-storage-interface/spec/lib/go/csi"

	"github.com/hostpath-csi/hostpath-csi/internal/cluster/membership"
	"github.com/hostpath-csi/hostpath-csi/internal/cluster/placement"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/internal/volume/ident"
)

// GroupRouter is the group controller service of the whole cluster. A group lives on the one node of its volumes.
type GroupRouter struct {
	csi.UnimplementedGroupControllerServer
	nodes  *Nodes
	placer *placement.Placer
}

// NewGroupRouter returns a GroupRouter.
func NewGroupRouter(nodes *Nodes) *GroupRouter {
	return &GroupRouter{nodes: nodes, placer: placement.New(nodes)}
}

func (r *GroupRouter) GroupControllerGetCapabilities(context.Context, *csi.GroupControllerGetCapabilitiesRequest) (*csi.GroupControllerGetCapabilitiesResponse, error) {
	return &csi.GroupControllerGetCapabilitiesResponse{Capabilities: r.nodes.local.GroupCapabilities}, nil
}

func (r *GroupRouter) CreateVolumeGroupSnapshot(ctx context.Context, req *csi.CreateVolumeGroupSnapshotRequest) (*csi.CreateVolumeGroupSnapshotResponse, error) {
	var owner string
	var owners []string
	for _, id := range req.GetSourceVolumeIds() {
		at, err := r.nodes.Locate(ctx, id)
		if err != nil {
			return nil, err
		}
		owner, owners = cmp.Or(owner, at.Node), append(owners, at.Node)
		if err := volume.CheckOneNode(owners); err != nil {
			return nil, volume.About("group snapshot", req.GetName(), err)
		}
	}
	if owner != "" && req.GetName() != "" {
		unlock, err := r.placer.LockGroupName(ctx, req.GetName(), owner)
		if err != nil {
			return nil, err
		}
		defer unlock()
	}
	return onNode(ctx, r.nodes, owner, req, services.CreateVolumeGroupSnapshot)
}

func (r *GroupRouter) DeleteVolumeGroupSnapshot(ctx context.Context, req *csi.DeleteVolumeGroupSnapshotRequest) (*csi.DeleteVolumeGroupSnapshotResponse, error) {
	return membership.IgnoreForgotten(onNode(ctx, r.nodes, ident.Node(req.GetGroupSnapshotId()), req, services.DeleteVolumeGroupSnapshot))
}

func (r *GroupRouter) GetVolumeGroupSnapshot(ctx context.Context, req *csi.GetVolumeGroupSnapshotRequest) (*csi.GetVolumeGroupSnapshotResponse, error) {
	return onNode(ctx, r.nodes, ident.Node(req.GetGroupSnapshotId()), req, services.GetVolumeGroupSnapshot)
}
