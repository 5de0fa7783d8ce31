package admin

import (
	"context"
	"fmt"

	"github.com/hostpath-csi/hostpath-csi/internal/api/admin/adminpb"
	"github.com/hostpath-csi/hostpath-csi/internal/api/wire"
	"github.com/hostpath-csi/hostpath-csi/internal/cluster/membership"
	"github.com/hostpath-csi/hostpath-csi/internal/cluster/transport"
)

func (s *Socket) ListNodes(ctx context.Context, _ *adminpb.ListNodesRequest) (*adminpb.ListNodesResponse, error) {
	list := &adminpb.ListNodesResponse{}
	for _, status := range s.cluster.Nodes(ctx) {
		list.Nodes = append(list.Nodes, DescribeNode(status))
	}
	return list, nil
}

func (s *Socket) ForgetNode(ctx context.Context, req *adminpb.ForgetNodeRequest) (*adminpb.ForgetNodeResponse, error) {
	f, err := s.cluster.Forget(ctx, req.GetKey())
	return &adminpb.ForgetNodeResponse{Known: f.Known, Told: f.Told, Untold: wire.Texts(f.Untold)}, err
}

// DescribeNode converts a node's status to a message.
func DescribeNode(n membership.NodeStatus) *adminpb.Node {
	node := &adminpb.Node{
		Key: n.Key, Address: wire.Text(n.Address), Error: wire.ErrorText(n.Err), Local: n.Local, Pool: wire.Text(n.Pool), Version: n.Version,
		Missing: n.Missing, OtherVersion: transport.IsOtherVersion(n.Err), Plugins: n.Plugins, Disks: n.Disks,
	}
	if n.Duplicate {
		node.Error = fmt.Sprintf("several nodes have the node ID %q, so none of them is used: give each its own --node-id", n.NodeID)
	}
	return node
}
