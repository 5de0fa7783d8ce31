package cluster

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/cluster/peerpb"
	"github.com/hostpath-csi/hostpath-csi/pkg/hostvol"
)

// NodeStatus describes a storage node, present or missing, or a discovered address that does not answer.
type NodeStatus struct {
	Address   string // empty for the local node, unless discovery lists it
	NodeID    string // like Key, Pool and Version, the last one known if Err is set
	Key       string
	Pool      string
	Version   string
	Local     bool
	Missing   bool // it holds something, and discovery no longer lists it
	Duplicate bool // another node has the same key, so neither is used
	Plugins   []hostvol.PluginStatus
	Disks     []hostvol.DiskStatus
	Err       error
}

// Nodes asks every node for its status, and returns them sorted by key. Gateways are left out. If
// discovery fails, there is also an entry with that error and the --peers setting as its address.
func (c *Cluster) Nodes(ctx context.Context) []NodeStatus {
	var nodes []*NodeStatus
	byInstance := map[string]*NodeStatus{}
	if !c.self.GetGateway() {
		local := describe(entry{node: c.self})
		local.Local, local.Plugins, local.Disks = true, c.local.Volumes.Plugins(), c.local.Volumes.Disks()
		nodes, byInstance[c.self.GetInstance()] = append(nodes, local), local
	}
	var r roll
	if c.directory != nil {
		r = c.directory.callRoll(ctx, func(entry) bool { return true }, fully)
		c.directory.members.refresh(ctx, r, time.Now())
		for _, known := range c.directory.members.missing(r) {
			nodes = append(nodes, &NodeStatus{Key: known.Key, Address: known.Address, Missing: true, Err: errMissing})
		}
	}
	if r.found.Err != nil {
		nodes = append(nodes, &NodeStatus{Address: c.peers, Err: r.found.Err})
	}
	var group sync.WaitGroup
	for _, e := range r.entries {
		switch same := byInstance[e.node.GetInstance()]; {
		case e.node.GetGateway(), e.err != nil && c.directory.excuses(r, e):
		case e.err != nil:
			node := describe(e)
			node.Key, nodes = c.directory.members.keyOf(e), append(nodes, node)
		case same != nil:
			same.Address = cmp.Or(same.Address, e.address)
		default:
			node := describe(e)
			nodes, byInstance[e.node.GetInstance()] = append(nodes, node), node
			group.Go(func() { node.Plugins, node.Disks, node.Err = c.status(ctx, e) })
		}
	}
	group.Wait()

	claims := map[string]int{}
	for _, node := range byInstance {
		claims[node.Key]++
	}
	all := make([]NodeStatus, len(nodes))
	for i, node := range nodes {
		node.Duplicate = claims[node.Key] > 1
		all[i] = *node
	}
	slices.SortFunc(all, func(a, b NodeStatus) int { return cmp.Or(cmp.Compare(a.Key, b.Key), cmp.Compare(a.Address, b.Address)) })
	return all
}

// Peers counts the other nodes that answered when last called, and the nodes that are silent or missing. It
// calls only the silent, so that watching an idle cluster keeps no connections open.
func (c *Cluster) Peers(ctx context.Context) (answering, silent int) {
	if c.directory == nil {
		return 0, 0
	}
	r := c.directory.callRoll(ctx, func(e entry) bool { return e.err != nil && stale(e) }, briefly)
	silent = len(r.missing) + len(c.directory.members.missing(r))
	return len(slices.DeleteFunc(r.keys, c.isLocal)), silent
}

func describe(e entry) *NodeStatus {
	return &NodeStatus{
		Address: e.address, Err: e.err,
		NodeID: e.node.GetNodeId(), Key: e.node.GetNodeKey(), Pool: e.node.GetNodePool(), Version: e.node.GetVersion(),
	}
}

// status goes by address and not by key, so that it reaches each of two nodes with one ID.
func (c *Cluster) status(ctx context.Context, e entry) (plugins []hostvol.PluginStatus, disks []hostvol.DiskStatus, err error) {
	ctx, cancel := context.WithTimeout(addressTo(ctx, e.node.GetNodeKey()), probeTimeout)
	defer cancel()
	resp := &peerpb.StatusResponse{}
	if err := c.links.invoke(ctx, e.address, peerpb.Peer_Status_FullMethodName, &peerpb.StatusRequest{}, resp); err != nil {
		return nil, nil, errors.New(plain(err))
	}
	for _, p := range resp.GetPlugins() {
		plugins = append(plugins, hostvol.PluginStatus{Name: p.GetName(), Version: p.GetVersion(), Builtin: p.GetBuiltin(), Err: decodeError(p.GetFailure())})
	}
	for _, d := range resp.GetDisks() {
		disk := hostvol.DiskStatus{
			Name: d.GetName(), Dir: d.GetDir(), TotalBytes: d.GetTotalBytes(), FreeBytes: d.GetFreeBytes(),
			ReservedBytes: d.GetReservedBytes(), AvailableBytes: d.GetAvailableBytes(),
		}
		for _, p := range d.GetProblems() {
			disk.Problems = append(disk.Problems, hostvol.Problem{Reason: hostvol.Reason(p.GetReason()), Message: p.GetMessage(), Unusable: p.GetUnusable()})
		}
		disks = append(disks, disk)
	}
	return plugins, disks, nil
}

func encodeStatus(plugins []hostvol.PluginStatus, disks []hostvol.DiskStatus) *peerpb.StatusResponse {
	resp := &peerpb.StatusResponse{}
	for _, p := range plugins {
		resp.Plugins = append(resp.Plugins, &peerpb.Plugin{Name: wireText(p.Name), Version: wireText(p.Version), Builtin: p.Builtin, Failure: encodeError(p.Err)})
	}
	for _, d := range disks {
		disk := &peerpb.Disk{
			Name: wireText(d.Name), Dir: wireText(d.Dir), TotalBytes: d.TotalBytes, FreeBytes: d.FreeBytes,
			ReservedBytes: d.ReservedBytes, AvailableBytes: d.AvailableBytes,
		}
		for _, p := range d.Problems {
			disk.Problems = append(disk.Problems, &peerpb.Problem{Reason: string(p.Reason), Message: wireText(p.Message), Unusable: p.Unusable})
		}
		resp.Disks = append(resp.Disks, disk)
	}
	return resp
}
