package membership

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/api/wire"
	"github.com/hostpath-csi/hostpath-csi/internal/cluster/peerpb"
	"github.com/hostpath-csi/hostpath-csi/internal/cluster/transport"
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
	Plugins   []*wire.Plugin
	Disks     []*wire.Disk
	Err       error
}

// LocalStatus describes this instance's own node.
func LocalStatus(self *peerpb.Identity, status *peerpb.StatusResponse) NodeStatus {
	local := describe(entry{node: self})
	local.Local, local.Plugins, local.Disks = true, status.GetPlugins(), status.GetDisks()
	return *local
}

// Nodes asks every other node for its status, and returns them with the local one, which a gateway lacks, sorted by
// key. Gateways are left out. If discovery fails, there is also an entry with that error and the setting as its address.
func (d *Directory) Nodes(ctx context.Context, local *NodeStatus, setting string) []NodeStatus {
	var nodes []*NodeStatus
	byInstance := map[string]*NodeStatus{}
	if local != nil {
		nodes, byInstance[d.self.GetInstance()] = append(nodes, local), local
	}
	r := d.probeAll(ctx, everyEntry, fullWait)
	d.refreshRoster(ctx, r, time.Now())
	for _, known := range d.missingNodes(r) {
		nodes = append(nodes, &NodeStatus{Key: known.Key, Address: known.Address, Missing: true, Err: errMissing})
	}
	if r.found.Err != nil {
		nodes = append(nodes, &NodeStatus{Address: setting, Err: r.found.Err})
	}
	var group sync.WaitGroup
	for _, e := range r.entries {
		switch same := byInstance[e.node.GetInstance()]; {
		case e.node.GetGateway(), e.err != nil && d.hidesNoNode(r, e):
		case e.err != nil:
			node := describe(e)
			node.Key, nodes = d.keyOf(e), append(nodes, node)
		case same != nil:
			same.Address = cmp.Or(same.Address, e.address)
		default:
			node := describe(e)
			nodes, byInstance[e.node.GetInstance()] = append(nodes, node), node
			group.Go(func() { node.Plugins, node.Disks, node.Err = d.status(ctx, e) })
		}
	}
	group.Wait()

	instances := map[string]int{}
	for _, node := range byInstance {
		instances[node.Key]++
	}
	all := make([]NodeStatus, len(nodes))
	for i, node := range nodes {
		node.Duplicate = instances[node.Key] > 1
		all[i] = *node
	}
	slices.SortFunc(all, func(a, b NodeStatus) int { return cmp.Or(cmp.Compare(a.Key, b.Key), cmp.Compare(a.Address, b.Address)) })
	return all
}

// Peers counts the other nodes that answered when last called, and the nodes that are silent or missing. It
// calls only the silent, so that watching an idle cluster keeps no connections open.
func (d *Directory) Peers(ctx context.Context) (answering, silent int) {
	r := d.probeAll(ctx, failedAndStale, shortWait)
	silent = len(r.missing) + len(d.missingNodes(r))
	return len(slices.DeleteFunc(r.keys, d.IsLocal)), silent
}

func describe(e entry) *NodeStatus {
	return &NodeStatus{
		Address: e.address, Err: e.err,
		NodeID: e.node.GetNodeId(), Key: e.node.GetNodeKey(), Pool: e.node.GetNodePool(), Version: e.node.GetVersion(),
	}
}

// status goes by address and not by key, so that it reaches each of two nodes with one ID.
func (d *Directory) status(ctx context.Context, e entry) ([]*wire.Plugin, []*wire.Disk, error) {
	ctx, cancel := context.WithTimeout(transport.AddressTo(ctx, e.node.GetNodeKey()), probeTimeout)
	defer cancel()
	resp := &peerpb.StatusResponse{}
	if err := d.links.Invoke(ctx, e.address, peerpb.Peer_Status_FullMethodName, &peerpb.StatusRequest{}, resp); err != nil {
		return nil, nil, errors.New(transport.Message(err))
	}
	return resp.GetPlugins(), resp.GetDisks(), nil
}
