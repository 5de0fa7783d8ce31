package rig

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"sync/atomic"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"

	"github.com/hostpath-csi/hostpath-csi/internal/api/admin/adminpb"
	"github.com/hostpath-csi/hostpath-csi/internal/cluster/secret"
	"github.com/hostpath-csi/hostpath-csi/internal/volume/ident"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

// Storage is what a node of a fleet keeps its volumes on.
type Storage string

// The kinds of storage. All but OnPlain have instant snapshots, and need root.
const (
	OnPlain Storage = "plain" // the temporary directory
	OnPool  Storage = "pool"  // a pool in the temporary directory, which volumes ask for with disk=pool
	OnXFS   Storage = "xfs"   // an XFS of the node's own, which holds its state too
	OnBtrfs Storage = "btrfs" // likewise a btrfs, with quotas turned on
)

// Fleet is drivers that share a secret and a peers file. They are named n1, n2 and so on.
type Fleet struct {
	Nodes      []*Node
	PeersFile  string
	SecretFile string

	t testing.TB
}

// Node is a driver of a fleet.
type Node struct {
	*Driver
	Address string // of its peer port, on a loopback host of its own
	Disk    string // where its own filesystem is mounted, with OnXFS and OnBtrfs
	DiskDir string // holds volumes/, snapshots/ and moments/
}

// NewFleet returns a fleet without nodes.
func NewFleet(t testing.TB) *Fleet {
	t.Helper()
	dir := sandbox.Dir(t)
	f := &Fleet{PeersFile: filepath.Join(dir, "peers"), SecretFile: filepath.Join(dir, "secret"), t: t}
	Check(t, os.WriteFile(f.SecretFile, []byte(secret.Generate()), 0o600))
	return f
}

// StartFleet starts nodes that are all alike.
func StartFleet(t testing.TB, count int, storage Storage, args ...string) *Fleet {
	t.Helper()
	f := NewFleet(t)
	for range count {
		f.Add(storage, args...)
	}
	return f.Start()
}

// Add prepares one more node, and lists it in the peers file. Its own disk is a sparse file of 8 GiB, and its pool has 1 GiB.
func (f *Fleet) Add(storage Storage, args ...string) *Node {
	f.t.Helper()
	n := &Node{Address: FreeAddress(f.t)}
	// The disk is made first, so that it is taken away after the driver.
	switch storage {
	case OnXFS:
		n.Disk = sandbox.Disk(f.t, "xfs", 8*GiB)
	case OnBtrfs:
		n.Disk = sandbox.QuotaDisk(f.t, "btrfs", 8*GiB)
	case OnPlain, OnPool:
	}
	n.Driver = New(f.t, append([]string{"--peers", "file:" + f.PeersFile, "--peer-secret-file", f.SecretFile, "--peer-listen", n.Address}, args...)...)
	n.NodeID = fmt.Sprint("n", len(f.Nodes)+1)
	if n.Disk != "" {
		n.DataDir = filepath.Join(n.Disk, "data")
	}
	if n.DiskDir = n.DataDir; storage == OnPool {
		n.DiskDir = n.AddPool("pool", "1Gi")
	}
	f.Nodes = append(f.Nodes, n)
	f.List(f.Nodes...)
	return n
}

var hosts atomic.Uint32

// FreeAddress gives each listener a loopback host of its own, so that nothing else takes its port.
func FreeAddress(t testing.TB) string {
	t.Helper()
	n := hosts.Add(1)
	listener, err := net.Listen("tcp", fmt.Sprintf("127.4.%d.%d:0", n/250, n%250+1))
	Check(t, err)
	Check(t, listener.Close())
	return listener.Addr().String()
}

// List makes the peers file name these nodes and no others, in one step, as Nomad and the kubelet do.
func (f *Fleet) List(nodes ...*Node) {
	f.t.Helper()
	var text []byte
	for _, n := range nodes {
		text = fmt.Appendln(text, n.Address)
	}
	Check(f.t, os.WriteFile(f.PeersFile+".new", text, 0o600))
	Check(f.t, os.Rename(f.PeersFile+".new", f.PeersFile))
}

// Start starts the nodes that are not running, and waits until each has an answer from all.
func (f *Fleet) Start() *Fleet {
	f.t.Helper()
	for _, n := range f.Nodes {
		if !n.Running() {
			n.Start()
		}
	}
	for _, n := range f.Nodes {
		sandbox.Await(f.t, n.NodeID+" reaches all nodes", func() bool { return n.Reaches() == len(f.Nodes) })
	}
	return f
}

// Named returns the node with a key, or nil.
func (f *Fleet) Named(key string) *Node {
	for _, n := range f.Nodes {
		if n.NodeID == key {
			return n
		}
	}
	return nil
}

// Reaches counts the nodes that answer this one, itself included.
func (d *Driver) Reaches() (count int) {
	resp, _ := d.Admin().ListNodes(d.Context(), &adminpb.ListNodesRequest{})
	for _, node := range resp.GetNodes() {
		if node.GetKey() != "" && node.GetError() == "" {
			count++
		}
	}
	return count
}

// TryCreateOn makes a volume through this driver. The nodes are required, and the first is preferred.
func (d *Driver) TryCreateOn(spec Spec, keys ...string) (Volume, error) {
	var topologies []*csi.Topology
	for _, key := range keys {
		topologies = append(topologies, &csi.Topology{Segments: map[string]string{ident.TopologyKey: key}})
	}
	req := spec.Request()
	req.AccessibilityRequirements = &csi.TopologyRequirement{Requisite: topologies, Preferred: topologies[:1]}
	resp, err := d.Controller.CreateVolume(d.Context(), req)
	return Volume{Spec: spec, ID: resp.GetVolume().GetVolumeId(), Capacity: resp.GetVolume().GetCapacityBytes(), Driver: d}, err
}

// CreateOn is TryCreateOn, and ends the test at an error.
func (d *Driver) CreateOn(spec Spec, keys ...string) Volume {
	d.t.Helper()
	v, err := d.TryCreateOn(spec, keys...)
	Check(d.t, err)
	return v
}

// On returns the volume with its calls sent to a node, and its paths on that node.
func (v Volume) On(n *Node) Volume {
	v.Driver = n.Driver
	return v
}

// ChangeHomes runs Admin.ChangeHomes to its end, and returns its last message.
func (d *Driver) ChangeHomes(ctx context.Context, req *adminpb.ChangeHomesRequest) (*adminpb.HomesProgress, error) {
	stream, err := d.Admin().ChangeHomes(ctx, req)
	if err != nil {
		return nil, err
	}
	var last *adminpb.HomesProgress
	for {
		progress, err := stream.Recv()
		switch {
		case err == nil:
			last = progress
		case !errors.Is(err, io.EOF):
			return last, err
		case last.GetStep() != adminpb.HomesProgress_DONE:
			return last, fmt.Errorf("%s has ended well, but at step %s", req.GetAction(), last.GetStep())
		default:
			return last, nil
		}
	}
}

// ChangeHomes runs an action on the volume, for a node or for none, and returns the volume as its primary tells it.
func (v Volume) ChangeHomes(action adminpb.ChangeHomesRequest_Action, node string) (*adminpb.Volume, error) {
	last, err := v.Driver.ChangeHomes(v.Driver.Context(), &adminpb.ChangeHomesRequest{VolumeId: v.ID, Action: action, Node: node})
	return last.GetVolume(), err
}
