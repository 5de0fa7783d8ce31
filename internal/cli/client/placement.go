package client

import (
	"context"

	"github.com/container-storage-interface/spec/lib/go/csi"

	"github.com/hostpath-csi/hostpath-csi/internal/api/admin/adminpb"
	"github.com/hostpath-csi/hostpath-csi/internal/volume/ident"
)

// AvoidSilentNodes confines a create to the nodes that answer, and reports whether that leaves any out.
func (c *Client) AvoidSilentNodes(ctx context.Context, req *csi.CreateVolumeRequest) bool {
	nodes, _ := c.Nodes(ctx)
	answering, silence := GatherFrom(ctx, nodes, func(_ context.Context, key string, _ Query) ([]*csi.Topology, error) {
		return topology(key), nil
	}, Query{})
	if len(answering) == 0 || silence == nil {
		return false
	}
	req.AccessibilityRequirements = &csi.TopologyRequirement{Requisite: answering, Preferred: req.GetAccessibilityRequirements().GetPreferred()}
	return c.warnOfSilentNodes(silence, req.GetName()) == nil
}

func topology(key string) []*csi.Topology {
	return []*csi.Topology{{Segments: map[string]string{ident.TopologyKey: key}}}
}

// Placement confines a new volume to the node in scope. Without one, preferOwn prefers the driver's own node, so
// that "volume mount" can follow.
func Placement(ctx context.Context, c *Client, preferOwn bool) (*csi.TopologyRequirement, error) {
	if c.Scope != "" {
		// A mistyped node deserves a better answer than that there is no room.
		_, err := c.Admin.GetInventory(ctx, &adminpb.GetInventoryRequest{Node: c.Scope})
		return &csi.TopologyRequirement{Requisite: topology(c.Scope)}, err
	}
	key, err := c.LocalKey(ctx)
	if key == "" || !preferOwn {
		return nil, err
	}
	return &csi.TopologyRequirement{Preferred: topology(key)}, nil
}
