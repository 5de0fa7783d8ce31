package cluster

import (
	"context"
	"errors"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/status"

	"github.com/hostpath-csi/hostpath-csi/internal/cluster/peerpb"
)

const (
	// nodeHeader carries the key of the node that a call is meant for.
	nodeHeader = "hostpath-csi-node"
	// answeredTrailer marks an error as that node's own answer. Any other error means that the call may
	// not have reached it.
	answeredTrailer = "hostpath-csi-answered"

	handshakeTimeout = 10 * time.Second
)

// NewServer returns the server for the peer port, on which more services may be registered. The
// interceptors among the options must be chained ones; they see only calls that were admitted.
// The server has the local controller and not the router, so a forwarded call is never forwarded again.
func (c *Cluster) NewServer(opts ...grpc.ServerOption) (*grpc.Server, error) {
	if c.secrets == nil {
		return nil, errors.New("--peer-listen needs --peer-secret-file: make a secret with `hostpath-csi secret`")
	}
	server := grpc.NewServer(append([]grpc.ServerOption{
		grpc.Creds(credentials.NewTLS(c.secrets.ServerConfig())),
		grpc.ConnectionTimeout(handshakeTimeout),
		// A receiver that vanishes must not pin the source of its copy for ever.
		grpc.KeepaliveParams(keepalive.ServerParameters{Time: 15 * time.Second, Timeout: 15 * time.Second}),
		grpc.ChainUnaryInterceptor(c.guardCall),
		grpc.ChainStreamInterceptor(c.guardStream),
		grpc.UnknownServiceHandler(func(any, grpc.ServerStream) error {
			return status.Errorf(codes.Unimplemented, "node %q (%s) has no such call on its peer port", c.self.GetNodeKey(), c.self.GetVersion())
		}),
	}, opts...)...)
	peerpb.RegisterPeerServer(server, service{Cluster: c})
	if !c.self.GetGateway() {
		csi.RegisterControllerServer(server, c.local.Controller)
	}
	return server, nil
}

var answered = metadata.Pairs(answeredTrailer, "1")

func (c *Cluster) guardCall(ctx context.Context, req any, info *grpc.UnaryServerInfo, next grpc.UnaryHandler) (any, error) {
	if err := c.admit(ctx, info.FullMethod); err != nil {
		return nil, err
	}
	reply, err := next(ctx, req)
	if err != nil {
		_ = grpc.SetTrailer(ctx, answered) // fails only if the caller has gone
	}
	return reply, err
}

func (c *Cluster) guardStream(server any, stream grpc.ServerStream, info *grpc.StreamServerInfo, next grpc.StreamHandler) error {
	if err := c.admit(stream.Context(), info.FullMethod); err != nil {
		return err
	}
	stream.SetTrailer(answered)
	return next(server, stream)
}

// admit refuses a call whose secret has been withdrawn since the handshake, or that is meant for a node
// that used to have this address.
func (c *Cluster) admit(ctx context.Context, method string) error {
	var secured credentials.TLSInfo
	if caller, ok := peer.FromContext(ctx); ok {
		secured, _ = caller.AuthInfo.(credentials.TLSInfo)
	}
	if !c.secrets.Trusts(secured.State) {
		return status.Error(codes.Unauthenticated, "the secret of this connection has been withdrawn")
	}
	if method == peerpb.Peer_Identify_FullMethodName {
		return nil
	}
	if c.self.GetGateway() {
		return status.Error(codes.Unavailable, "the address belongs to a gateway")
	}
	if meant := metadata.ValueFromIncomingContext(ctx, nodeHeader); len(meant) != 1 || !c.isLocal(meant[0]) {
		return status.Errorf(codes.Unavailable, "the address belongs to node %q", c.self.GetNodeKey())
	}
	return nil
}
