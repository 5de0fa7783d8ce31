package routing

import (
	"context"
	"errors"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/protobuf/proto"

	"github.com/hostpath-csi/hostpath-csi/internal/api/forward"
	"github.com/hostpath-csi/hostpath-csi/internal/api/rpcerror"
	"github.com/hostpath-csi/hostpath-csi/internal/cluster/transport"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

// services are this node's own controller services.
type services struct {
	csi.ControllerServer
	csi.GroupControllerServer
}

// handler is one of their methods, such as services.DeleteVolume. It answers a call that turns out to be for this node.
type handler[Req proto.Message, Resp any] = func(services, context.Context, Req) (Resp, error)

// onNode makes a call on the node with a key. Any node answers for an empty key, which is that of text that is no ID.
func onNode[Req proto.Message, Resp any](ctx context.Context, n *Nodes, key string, req Req, local handler[Req, Resp]) (none Resp, _ error) {
	conn, err := n.directory.ReachOrAny(ctx, key)
	if err != nil {
		return none, err
	}
	return forward.Call(ctx, conn, forward.MethodOf(req), req, func(ctx context.Context, req Req) (Resp, error) {
		return local(services{n.local.Controller, n.local.Groups}, ctx, req)
	})
}

// onVolume makes a call on the node that answers for a volume.
func onVolume[Req proto.Message, Resp any](ctx context.Context, n *Nodes, id string, req Req, local handler[Req, Resp]) (none Resp, _ error) {
	at, err := n.locateAnyHome(ctx, id)
	if err != nil {
		return none, err
	}
	resp, err := onNode(ctx, n, at.Node, req, local)
	if at.Replicated && mayHaveMissedPrimary(req, err) {
		if now, unlocated := n.Locate(ctx, id); unlocated == nil && now.IsPrimary && now.Node != at.Node {
			return onNode(ctx, n, now.Node, req, local)
		}
	}
	return resp, err
}

// mayHaveMissedPrimary reports whether a call's outcome is one that a node gives when it is not the volume's primary. A
// node that the volume has left answers as for a volume that does not exist, and a standby refuses.
func mayHaveMissedPrimary(req proto.Message, outcome error) bool {
	_, isDelete := req.(*csi.DeleteVolumeRequest)
	code := rpcerror.Cause(outcome)
	return code == codes.NotFound || code == codes.Unavailable && !transport.IsUnanswered(outcome) || isDelete && outcome == nil
}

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
