package membership

import (
	"context"

	"google.golang.org/grpc"

	"github.com/hostpath-csi/hostpath-csi/internal/cluster/transport"
)

// ReachOrAny is Reach, for the node that an ID has led to. Any node can answer for text that is no ID, and has no key.
func (d *Directory) ReachOrAny(ctx context.Context, key string) (grpc.ClientConnInterface, error) {
	if key != "" {
		return d.Reach(ctx, key)
	}
	if !d.self.GetGateway() {
		return nil, nil
	}
	// Every node gives the same answer, which a gateway thus need not know.
	keys, err := d.AnsweringNodes(ctx)
	if err != nil {
		return nil, err
	}
	return d.Reach(ctx, keys[0])
}

// Reach returns a connection to the peer port of a node, or nil if that is this one. Calls on the connection must be
// safe to repeat, and fail with UNAVAILABLE if the node cannot be reached. It needs no closing.
func (d *Directory) Reach(ctx context.Context, key string) (grpc.ClientConnInterface, error) {
	if !d.IsLocal(key) {
		return nodeConn{directory: d, key: key}, nil
	}
	_, err := d.locate(ctx, key) // Another node may have this one's ID.
	return nil, err
}

// ReachOnce is Reach for another node, whose calls make one attempt, and say nothing of whether it is forgotten.
func (d *Directory) ReachOnce(key string) grpc.ClientConnInterface {
	return nodeConn{directory: d, key: key, once: true}
}

// nodeConn carries calls to another node, at whichever address it has.
type nodeConn struct {
	directory *Directory
	key       string
	once      bool
}

// try makes a call at the node's address, which it looks up for each attempt.
func (n nodeConn) try(ctx context.Context, call func(address string) error) error {
	attempt := func() error {
		address, err := n.directory.locate(ctx, n.key)
		switch {
		case err == nil:
			return call(address)
		case n.once:
			return err
		}
		return n.directory.explainIfForgotten(ctx, n.key, err)
	}
	if n.once {
		return attempt()
	}
	return transport.Retry(ctx, attempt)
}

func (n nodeConn) Invoke(ctx context.Context, method string, req, reply any, opts ...grpc.CallOption) error {
	return n.try(ctx, func(address string) error {
		return n.explainFailure(address, n.directory.links.Invoke(transport.AddressTo(ctx, n.key), address, method, req, reply, opts...))
	})
}

// NewStream retries only the opening of a stream.
func (n nodeConn) NewStream(ctx context.Context, desc *grpc.StreamDesc, method string, opts ...grpc.CallOption) (stream grpc.ClientStream, err error) {
	err = n.try(ctx, func(address string) (err error) {
		stream, err = n.directory.links.NewStream(transport.AddressTo(ctx, n.key), address, desc, method, func(err error) error { return n.explainFailure(address, err) }, opts...)
		return err
	})
	return stream, err
}

// explainFailure puts the node's name on a failure to reach it, and has its address checked before the next call.
func (n nodeConn) explainFailure(address string, err error) error {
	if !transport.IsUnanswered(err) {
		return err
	}
	n.directory.markSilent(address, err)
	return unreachable(n.key, address, err)
}
