package cluster

import (
	"context"
	"errors"

	"google.golang.org/grpc"

	"github.com/hostpath-csi/hostpath-csi/internal/cluster/transport"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/internal/volume/ident"
)

// ReachOnce returns a connection to another node's peer port, on which each call makes one attempt.
func (c *Cluster) ReachOnce(node string) (grpc.ClientConnInterface, error) {
	if c.directory == nil {
		return nil, transport.NoAnswerForLong("node %q cannot be reached, since node %q has no --peers", node, c.self.GetNodeKey())
	}
	return c.directory.ReachOnce(node), nil
}

// Answering returns the sorted keys of the other nodes that answer promptly.
func (c *Cluster) Answering(ctx context.Context) []string {
	if c.directory == nil {
		return nil
	}
	return c.directory.OtherNodes(ctx)
}

// IsForgotten reports whether a node is known to have been forgotten.
func (c *Cluster) IsForgotten(node string) bool {
	return c.directory != nil && c.directory.IsForgotten(node)
}

// OtherVersion returns an error if one of the nodes was last found to speak another version of the protocol.
func (c *Cluster) OtherVersion(nodes ...string) error {
	if c.directory == nil {
		return nil
	}
	return c.directory.OtherVersion(nodes...)
}

// PoolNodes is Answering for the wanted nodes of this node's pool. It rides out a restart if they are fewer than enough.
func (c *Cluster) PoolNodes(ctx context.Context, enough int, unwanted func(node string) bool) []string {
	if c.directory == nil {
		return nil
	}
	return c.directory.PoolNodes(ctx, enough, unwanted)
}

// Locate returns the key of the node that answers for a volume, or nothing for text that is no ID.
func (c *Cluster) Locate(ctx context.Context, id string) (string, error) {
	if c.nodes != nil {
		at, err := c.nodes.Locate(ctx, id)
		return at.Node, err
	}
	if c.local.Locate(id, false).Presence >= volume.OldCopy {
		return c.self.GetNodeKey(), nil
	}
	return ident.Node(id), nil
}

// Holder returns another node that has a copy of a volume, or nothing, and whether that is its primary.
func (c *Cluster) Holder(ctx context.Context, id string) (node string, isPrimary bool, _ error) {
	if c.nodes == nil {
		return "", false, nil
	}
	at, err := c.nodes.LocateOnce(ctx, id)
	if err == nil && at.Found && !c.directory.IsLocal(at.Node) {
		return at.Node, at.IsPrimary, nil
	}
	if errors.Is(err, volume.ErrNotFound) {
		err = nil
	}
	return "", false, err
}

// Holders returns the nodes that can hold volumes: those that answer, and those that are silent and not forgotten.
func (c *Cluster) Holders(ctx context.Context) (answering, silent []string) {
	if c.directory == nil {
		return nil, nil
	}
	return c.directory.Holders(ctx)
}
