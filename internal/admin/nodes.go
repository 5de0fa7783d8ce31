package admin

import (
	"context"
	"fmt"

	"github.com/hostpath-csi/hostpath-csi/internal/admin/adminpb"
	"github.com/hostpath-csi/hostpath-csi/internal/cluster"
)

func (s *socket) ListNodes(ctx context.Context, _ *adminpb.ListNodesRequest) (*adminpb.ListNodesResponse, error) {
	list := &adminpb.ListNodesResponse{}
	for _, status := range s.cluster.Nodes(ctx) {
		list.Nodes = append(list.Nodes, DescribeNode(status))
	}
	return list, nil
}

func (s *socket) ForgetNode(ctx context.Context, req *adminpb.ForgetNodeRequest) (*adminpb.ForgetNodeResponse, error) {
	f, err := s.cluster.Forget(ctx, req.GetKey())
	return &adminpb.ForgetNodeResponse{Known: f.Known, Told: f.Told, Untold: wireTexts(f.Untold)}, err
}

// DescribeNode puts a node's status into the protocol's terms.
func DescribeNode(n cluster.NodeStatus) *adminpb.Node {
	node := &adminpb.Node{
		Key: n.Key, Address: wireText(n.Address), Error: errorText(n.Err), Local: n.Local, Pool: wireText(n.Pool), Version: n.Version,
		Missing: n.Missing,
	}
	if n.Duplicate {
		node.Error = fmt.Sprintf("several nodes have the node ID %q, so none of them is used: give each its own --node-id", n.NodeID)
	}
	for _, p := range n.Plugins {
		node.Plugins = append(node.Plugins, &adminpb.Plugin{
			Name: wireText(p.Name), Version: wireText(p.Version), Builtin: p.Builtin, Error: errorText(p.Err),
		})
	}
	for _, d := range n.Disks {
		node.Disks = append(node.Disks, &adminpb.Disk{
			Name: wireText(d.Name), Dir: wireText(d.Dir), TotalBytes: d.TotalBytes, FreeBytes: d.FreeBytes,
			ReservedBytes: d.ReservedBytes, AvailableBytes: d.AvailableBytes, Problems: describeProblems(d.Problems),
		})
	}
	return node
}

func errorText(err error) string {
	if err == nil {
		return ""
	}
	return wireText(err.Error())
}
