package routing

import (
	"cmp"
	"context"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc"

	"github.com/hostpath-csi/hostpath-csi/internal/cluster/membership"
	"github.com/hostpath-csi/hostpath-csi/internal/cluster/placement"
	"github.com/hostpath-csi/hostpath-csi/internal/cluster/transport"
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

// onGroupOwner makes a call on a node, or with no key on any.
func onGroupOwner[Req, Resp any](ctx context.Context, n *Nodes, key string, req Req,
	local func(csi.GroupControllerServer, context.Context, Req) (Resp, error),
	remote func(csi.GroupControllerClient, context.Context, Req, ...grpc.CallOption) (Resp, error),
) (resp Resp, err error) {
	conn, err := n.directory.ReachOrAny(ctx, key)
	switch {
	case err != nil:
		return resp, err
	case conn == nil:
		return local(n.local.Groups, ctx, req)
	}
	resp, err = remote(csi.NewGroupControllerClient(conn), ctx, req)
	return resp, transport.ExplainUnimplemented(key, err)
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
	return onGroupOwner(ctx, r.nodes, owner, req, csi.GroupControllerServer.CreateVolumeGroupSnapshot, csi.GroupControllerClient.CreateVolumeGroupSnapshot)
}

func (r *GroupRouter) DeleteVolumeGroupSnapshot(ctx context.Context, req *csi.DeleteVolumeGroupSnapshotRequest) (*csi.DeleteVolumeGroupSnapshotResponse, error) {
	return membership.IgnoreForgotten(onGroupOwner(ctx, r.nodes, ident.Node(req.GetGroupSnapshotId()), req,
		csi.GroupControllerServer.DeleteVolumeGroupSnapshot, csi.GroupControllerClient.DeleteVolumeGroupSnapshot))
}

func (r *GroupRouter) GetVolumeGroupSnapshot(ctx context.Context, req *csi.GetVolumeGroupSnapshotRequest) (*csi.GetVolumeGroupSnapshotResponse, error) {
	return onGroupOwner(ctx, r.nodes, ident.Node(req.GetGroupSnapshotId()), req, csi.GroupControllerServer.GetVolumeGroupSnapshot, csi.GroupControllerClient.GetVolumeGroupSnapshot)
}
