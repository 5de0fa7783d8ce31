// Package routing sends each controller call to the node that it is for, and merges the answers of several.
package routing

import (
	"cmp"
	"context"
	"errors"

	"github.com/container-storage-interface/spec/lib/go/csi"

	"github.com/hostpath-csi/hostpath-csi/internal/cluster/membership"
	"github.com/hostpath-csi/hostpath-csi/internal/cluster/placement"
	"github.com/hostpath-csi/hostpath-csi/internal/cluster/transport"
	"github.com/hostpath-csi/hostpath-csi/internal/volume/ident"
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
	at, err := r.nodes.Locate(ctx, req.GetSourceVolumeId())
	if err != nil {
		return nil, err
	}
	if at.Node != "" && req.GetName() != "" {
		if at.Travels {
			// An earlier try may have made it where the volume was then. That node tells whether it is of this volume.
			at.Node = cmp.Or(r.placer.OtherSnapshotHolder(ctx, req.GetName(), at.Node), at.Node)
		}
		unlock, err := r.placer.LockSnapshotName(ctx, req.GetName(), at.Node)
		if err != nil {
			return nil, err
		}
		defer unlock()
	}
	return call(here.CreateSnapshot, there.CreateSnapshot).at(ctx, r.nodes, at, req)
}

func (r *Router) ControllerGetCapabilities(context.Context, *csi.ControllerGetCapabilitiesRequest) (*csi.ControllerGetCapabilitiesResponse, error) {
	return &csi.ControllerGetCapabilitiesResponse{Capabilities: r.nodes.local.Capabilities}, nil
}

func (r *Router) DeleteVolume(ctx context.Context, req *csi.DeleteVolumeRequest) (*csi.DeleteVolumeResponse, error) {
	resp, err := call(here.DeleteVolume, there.DeleteVolume).onVolume(ctx, r.nodes, req.GetVolumeId(), req)
	if errors.Is(err, errDeleted) {
		return &csi.DeleteVolumeResponse{}, nil
	}
	return membership.IgnoreForgotten(resp, err)
}

func (r *Router) ValidateVolumeCapabilities(ctx context.Context, req *csi.ValidateVolumeCapabilitiesRequest) (*csi.ValidateVolumeCapabilitiesResponse, error) {
	return call(here.ValidateVolumeCapabilities, there.ValidateVolumeCapabilities).onVolume(ctx, r.nodes, req.GetVolumeId(), req)
}

func (r *Router) ControllerExpandVolume(ctx context.Context, req *csi.ControllerExpandVolumeRequest) (*csi.ControllerExpandVolumeResponse, error) {
	return call(here.ControllerExpandVolume, there.ControllerExpandVolume).onVolume(ctx, r.nodes, req.GetVolumeId(), req)
}

func (r *Router) ControllerModifyVolume(ctx context.Context, req *csi.ControllerModifyVolumeRequest) (*csi.ControllerModifyVolumeResponse, error) {
	resp, err := call(here.ControllerModifyVolume, there.ControllerModifyVolume).onVolume(ctx, r.nodes, req.GetVolumeId(), req)
	return resp, transport.ExplainUnimplemented(ident.Node(req.GetVolumeId()), err)
}

func (r *Router) ControllerGetVolume(ctx context.Context, req *csi.ControllerGetVolumeRequest) (*csi.ControllerGetVolumeResponse, error) {
	return call(here.ControllerGetVolume, there.ControllerGetVolume).onVolume(ctx, r.nodes, req.GetVolumeId(), req)
}

func (r *Router) ControllerGetVolumeHealth(ctx context.Context, req *csi.ControllerGetVolumeHealthRequest) (*csi.ControllerGetVolumeHealthResponse, error) {
	return call(here.ControllerGetVolumeHealth, there.ControllerGetVolumeHealth).onVolume(ctx, r.nodes, req.GetVolumeId(), req)
}

func (r *Router) DeleteSnapshot(ctx context.Context, req *csi.DeleteSnapshotRequest) (*csi.DeleteSnapshotResponse, error) {
	return membership.IgnoreForgotten(call(here.DeleteSnapshot, there.DeleteSnapshot).onOwner(ctx, r.nodes, req.GetSnapshotId(), req))
}

func (r *Router) GetSnapshot(ctx context.Context, req *csi.GetSnapshotRequest) (*csi.GetSnapshotResponse, error) {
	return call(here.GetSnapshot, there.GetSnapshot).onOwner(ctx, r.nodes, req.GetSnapshotId(), req)
}
