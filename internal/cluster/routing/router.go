// Package routing sends each controller call to the node that it is for, and merges the answers of several.
package routing

import (
	"context"

	"github.com/container-storage-interface/spec/lib/go/csi"

	"github.com/hostpath-csi/hostpath-csi/internal/cluster/membership"
	"github.com/hostpath-csi/hostpath-csi/internal/cluster/placement"
	"github.com/hostpath-csi/hostpath-csi/internal/cluster/transport"
	"github.com/hostpath-csi/hostpath-csi/internal/ident"
)

// Router is the controller service of the whole cluster.
type Router struct {
	csi.UnimplementedControllerServer
	nodes  *Nodes
	placer *placement.Placer
}

// NewRouter returns a Router.
func NewRouter(nodes *Nodes) *Router { return &Router{nodes: nodes, placer: placement.New(nodes)} }

func (r *Router) CreateVolume(ctx context.Context, req *csi.CreateVolumeRequest) (*csi.CreateVolumeResponse, error) {
	spec, err := r.nodes.local.Spec(req)
	if err != nil {
		return nil, err
	}
	return r.placer.CreateVolume(ctx, req, spec)
}

func (r *Router) CreateSnapshot(ctx context.Context, req *csi.CreateSnapshotRequest) (*csi.CreateSnapshotResponse, error) {
	if owner := ident.Node(req.GetSourceVolumeId()); owner != "" && req.GetName() != "" {
		unlock, err := r.placer.LockSnapshotName(ctx, req.GetName(), owner)
		if err != nil {
			return nil, err
		}
		defer unlock()
	}
	return call(here.CreateSnapshot, there.CreateSnapshot).onOwner(ctx, r.nodes, req.GetSourceVolumeId(), req)
}

func (r *Router) ControllerGetCapabilities(context.Context, *csi.ControllerGetCapabilitiesRequest) (*csi.ControllerGetCapabilitiesResponse, error) {
	return &csi.ControllerGetCapabilitiesResponse{Capabilities: r.nodes.local.Capabilities}, nil
}

func (r *Router) DeleteVolume(ctx context.Context, req *csi.DeleteVolumeRequest) (*csi.DeleteVolumeResponse, error) {
	return membership.IgnoreForgotten(call(here.DeleteVolume, there.DeleteVolume).onOwner(ctx, r.nodes, req.GetVolumeId(), req))
}

func (r *Router) ValidateVolumeCapabilities(ctx context.Context, req *csi.ValidateVolumeCapabilitiesRequest) (*csi.ValidateVolumeCapabilitiesResponse, error) {
	return call(here.ValidateVolumeCapabilities, there.ValidateVolumeCapabilities).onOwner(ctx, r.nodes, req.GetVolumeId(), req)
}

func (r *Router) ControllerExpandVolume(ctx context.Context, req *csi.ControllerExpandVolumeRequest) (*csi.ControllerExpandVolumeResponse, error) {
	return call(here.ControllerExpandVolume, there.ControllerExpandVolume).onOwner(ctx, r.nodes, req.GetVolumeId(), req)
}

func (r *Router) ControllerModifyVolume(ctx context.Context, req *csi.ControllerModifyVolumeRequest) (*csi.ControllerModifyVolumeResponse, error) {
	resp, err := call(here.ControllerModifyVolume, there.ControllerModifyVolume).onOwner(ctx, r.nodes, req.GetVolumeId(), req)
	return resp, transport.ExplainUnimplemented(ident.Node(req.GetVolumeId()), err)
}

func (r *Router) ControllerGetVolume(ctx context.Context, req *csi.ControllerGetVolumeRequest) (*csi.ControllerGetVolumeResponse, error) {
	return call(here.ControllerGetVolume, there.ControllerGetVolume).onOwner(ctx, r.nodes, req.GetVolumeId(), req)
}

func (r *Router) ControllerGetVolumeHealth(ctx context.Context, req *csi.ControllerGetVolumeHealthRequest) (*csi.ControllerGetVolumeHealthResponse, error) {
	return call(here.ControllerGetVolumeHealth, there.ControllerGetVolumeHealth).onOwner(ctx, r.nodes, req.GetVolumeId(), req)
}

func (r *Router) DeleteSnapshot(ctx context.Context, req *csi.DeleteSnapshotRequest) (*csi.DeleteSnapshotResponse, error) {
	return membership.IgnoreForgotten(call(here.DeleteSnapshot, there.DeleteSnapshot).onOwner(ctx, r.nodes, req.GetSnapshotId(), req))
}

func (r *Router) GetSnapshot(ctx context.Context, req *csi.GetSnapshotRequest) (*csi.GetSnapshotResponse, error) {
	return call(here.GetSnapshot, there.GetSnapshot).onOwner(ctx, r.nodes, req.GetSnapshotId(), req)
}
