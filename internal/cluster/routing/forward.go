package routing

import (
	"context"
	"errors"
	"slices"

	"github.com/container-storage-interface/spec/lib/go/csi"

	"github.com/hostpath-csi/hostpath-csi/internal/cluster/transport"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

// Forwarder is the controller service of the peer port. A node of the first release sends each call to where its
// volume was born, so such a call is passed on if the volume has left. Later releases have looked for it themselves.
type Forwarder struct {
	csi.ControllerServer
	router *Router
}

// NewForwarder returns a Forwarder.
func NewForwarder(nodes *Nodes) *Forwarder {
	return &Forwarder{nodes.local.Controller, NewRouter(nodes)}
}

// IsToForward reports whether a peer's call for a volume is to go on to another node.
func (n *Nodes) IsToForward(ctx context.Context, id string) bool {
	return n.local.Locate != nil && !transport.IsRouted(ctx) && n.local.Locate(id, false).Presence != volume.AsPrimary
}

func (f *Forwarder) of(ctx context.Context, id string) csi.ControllerServer {
	if f.router.nodes.IsToForward(ctx, id) {
		return f.router
	}
	return f.ControllerServer
}

func (f *Forwarder) DeleteVolume(ctx context.Context, req *csi.DeleteVolumeRequest) (*csi.DeleteVolumeResponse, error) {
	id, locate := req.GetVolumeId(), f.router.nodes.local.Locate
	// It may have left since the caller looked for it, and the answer here would be that it is gone.
	if locate != nil && transport.IsRouted(ctx) && locate(id, false).Presence < volume.AsStandby {
		switch at, err := f.router.nodes.locateAnyHome(ctx, id); {
		case errors.Is(err, errDeleted):
			return &csi.DeleteVolumeResponse{}, nil
		case err != nil:
			return nil, err
		case at.Found && at.Travels && at.Node != f.router.nodes.directory.Key():
			return nil, volume.ErrUnavailable.Errorf("volume %s has just moved to node %q: try again", id, at.Node)
		}
	}
	return f.of(ctx, id).DeleteVolume(ctx, req)
}

func (f *Forwarder) ValidateVolumeCapabilities(ctx context.Context, req *csi.ValidateVolumeCapabilitiesRequest) (*csi.ValidateVolumeCapabilitiesResponse, error) {
	return f.of(ctx, req.GetVolumeId()).ValidateVolumeCapabilities(ctx, req)
}

func (f *Forwarder) ControllerExpandVolume(ctx context.Context, req *csi.ControllerExpandVolumeRequest) (*csi.ControllerExpandVolumeResponse, error) {
	return f.of(ctx, req.GetVolumeId()).ControllerExpandVolume(ctx, req)
}

func (f *Forwarder) ControllerGetVolume(ctx context.Context, req *csi.ControllerGetVolumeRequest) (*csi.ControllerGetVolumeResponse, error) {
	return f.of(ctx, req.GetVolumeId()).ControllerGetVolume(ctx, req)
}

func (f *Forwarder) ControllerGetVolumeHealth(ctx context.Context, req *csi.ControllerGetVolumeHealthRequest) (*csi.ControllerGetVolumeHealthResponse, error) {
	return f.of(ctx, req.GetVolumeId()).ControllerGetVolumeHealth(ctx, req)
}

func (f *Forwarder) CreateSnapshot(ctx context.Context, req *csi.CreateSnapshotRequest) (*csi.CreateSnapshotResponse, error) {
	return f.of(ctx, req.GetSourceVolumeId()).CreateSnapshot(ctx, req)
}

// ListVolumes leaves out standbys for a node of the first release, which would list their volumes twice.
func (f *Forwarder) ListVolumes(ctx context.Context, req *csi.ListVolumesRequest) (*csi.ListVolumesResponse, error) {
	resp, err := f.ControllerServer.ListVolumes(ctx, req)
	if err == nil {
		resp.Entries = slices.DeleteFunc(resp.Entries, func(e *csi.ListVolumesResponse_Entry) bool {
			return f.router.nodes.IsToForward(ctx, e.GetVolume().GetVolumeId())
		})
	}
	return resp, err
}

// ControllerListVolumeHealth is as ListVolumes.
func (f *Forwarder) ControllerListVolumeHealth(ctx context.Context, req *csi.ControllerListVolumeHealthRequest) (*csi.ControllerListVolumeHealthResponse, error) {
	resp, err := f.ControllerServer.ControllerListVolumeHealth(ctx, req)
	if err == nil {
		resp.Entries = slices.DeleteFunc(resp.Entries, func(e *csi.VolumeHealth) bool { return f.router.nodes.IsToForward(ctx, e.GetVolumeId()) })
	}
	return resp, err
}
