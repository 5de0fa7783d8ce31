package routing

import (
	"context"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc"

	"github.com/hostpath-csi/hostpath-csi/internal/volume/ident"
)

// method is one controller call, in its local and its remote form.
type method[Req, Resp any] struct {
	local  func(csi.ControllerServer, context.Context, Req) (Resp, error)
	remote func(csi.ControllerClient, context.Context, Req, ...grpc.CallOption) (Resp, error)
}

func call[Req, Resp any](
	local func(csi.ControllerServer, context.Context, Req) (Resp, error),
	remote func(csi.ControllerClient, context.Context, Req, ...grpc.CallOption) (Resp, error),
) method[Req, Resp] {
	return method[Req, Resp]{local, remote}
}

// onOwner makes the call on the node that the ID of a snapshot names.
func (m method[Req, Resp]) onOwner(ctx context.Context, n *Nodes, id string, req Req) (resp Resp, err error) {
	conn, err := n.directory.ReachOrAny(ctx, ident.Node(id))
	if err != nil {
		return resp, err
	}
	return m.over(ctx, n, conn, req)
}

// onNode makes the call on the node with a key.
func (m method[Req, Resp]) onNode(ctx context.Context, n *Nodes, key string, req Req) (resp Resp, err error) {
	conn, err := n.directory.Reach(ctx, key)
	if err != nil {
		return resp, err
	}
	return m.over(ctx, n, conn, req)
}

func (m method[Req, Resp]) over(ctx context.Context, n *Nodes, conn grpc.ClientConnInterface, req Req) (Resp, error) {
	if conn == nil {
		return m.local(n.local.Controller, ctx, req)
	}
	return m.remote(csi.NewControllerClient(conn), ctx, req)
}

type (
	here  = csi.ControllerServer
	there = csi.ControllerClient
)
