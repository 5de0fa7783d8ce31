package routing

import (
	"context"
	"errors"

	"github.com/container-storage-interface/spec/lib/go/csi"

	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

// peerController is the controller service of the peer port. It passes no call on, since the caller has already looked
// for the volume.
type peerController struct {
	csi.ControllerServer
	nodes *Nodes
}

// NewPeerController returns the controller service of the peer port.
func NewPeerController(nodes *Nodes) csi.ControllerServer {
	return peerController{nodes.local.Controller, nodes}
}

// DeleteVolume refuses a volume that has moved away since the caller looked for it. This node's own controller would
// report success, as for any volume that it does not have.
func (p peerController) DeleteVolume(ctx context.Context, req *csi.DeleteVolumeRequest) (*csi.DeleteVolumeResponse, error) {
	id := req.GetVolumeId()
	if p.nodes.local.Locate(id, false).Presence < volume.AsStandby {
		switch at, err := p.nodes.locateAnyHome(ctx, id); {
		case errors.Is(err, errDeleted):
			return &csi.DeleteVolumeResponse{}, nil
		case err != nil:
			return nil, err
		case at.Found && at.Replicated && at.Node != p.nodes.directory.Key():
			return nil, volume.ErrUnavailable.Errorf("volume %s has just moved to node %q: try again", id, at.Node)
		}
	}
	return p.ControllerServer.DeleteVolume(ctx, req)
}
