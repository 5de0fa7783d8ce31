package rig

import (
	"fmt"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/hostpath-csi/hostpath-csi/internal/api/admin/adminpb"
	"github.com/hostpath-csi/hostpath-csi/internal/cluster/secret"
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

// Fleet is a cluster of drivers that share a secret and a peers file.
type Fleet struct {
	Nodes     []*Node // those that Add has made, named n1, n2 and so on
	PeersFile string
	Secret    string

	t        testing.TB
	dir      string
	prepared int
}

// Node is a driver of a fleet. Address, Peers and SecretFile may be changed whenever it is not running.
type Node struct {
	*Driver
	Address    string // --peer-listen, on a loopback host of its own; empty for a node without a peer port
	Peers      string // --peers, which is the fleet's peers file by default
	SecretFile string // --peer-secret-file, which is the node's own copy of the fleet's secret
	Disk       string // where its own filesystem is mounted, with OnXFS and OnBtrfs
	DiskDir    string // holds volumes/, snapshots/ and moments/; set by Add
}

// NewFleet returns a fleet without nodes. Its peers file does not exist until nodes are listed.
func NewFleet(t testing.TB) *Fleet {
	t.Helper()
	dir := sandbox.Dir(t)
	return &Fleet{PeersFile: filepath.Join(dir, "peers"), Secret: secret.Generate(), t: t, dir: dir}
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

// Prepare returns a node that has the fleet's secret, but is not started, not listed in the peers file and not in Nodes.
// It is for tests of discovery and membership. Other tests use Add.
func (f *Fleet) Prepare(nodeID string, args ...string) *Node {
	f.t.Helper()
	f.prepared++
	n := &Node{
		Driver: New(f.t, slices.Clone(args)...), Address: FreeAddress(f.t), Peers: "file:" + f.PeersFile,
		SecretFile: filepath.Join(f.dir, fmt.Sprint("secret-", f.prepared)),
	}
	n.NodeID, n.peerFlags = nodeID, n.flags
	Replace(f.t, n.SecretFile, f.Secret)
	return n
}

// PrepareGateway is Prepare for a gateway, which has no storage and no peer port.
func (f *Fleet) PrepareGateway(args ...string) *Node {
	f.t.Helper()
	n := f.Prepare("gateway", append([]string{"--gateway"}, args...)...)
	n.Address = ""
	return n
}

func (n *Node) flags() []string {
	flags := []string{"--peers", n.Peers, "--peer-secret-file", n.SecretFile}
	if n.Address != "" {
		flags = append(flags, "--peer-listen", n.Address)
	}
	return flags
}

// Start is Driver.Start, but returns the node.
func (n *Node) Start() *Node {
	n.t.Helper()
	n.Driver.Start()
	return n
}

// Add prepares one more node, and lists it in the peers file. Its own disk is a sparse file of 8 GiB, and its pool has 1 GiB.
func (f *Fleet) Add(storage Storage, args ...string) *Node {
	f.t.Helper()
	// Cleanups run in reverse order, so a disk that is made before the driver outlives it.
	var disk string
	switch storage {
	case OnXFS:
		disk = sandbox.Disk(f.t, "xfs", 8*GiB)
	case OnBtrfs:
		disk = sandbox.QuotaDisk(f.t, "btrfs", 8*GiB)
	case OnPlain, OnPool:
	}
	n := f.Prepare(fmt.Sprint("n", len(f.Nodes)+1), args...)
	if disk != "" {
		n.Disk, n.DataDir = disk, filepath.Join(disk, "data")
	}
	n.DiskDir = n.DataDir
	if storage == OnPool {
		n.DiskDir = n.AddPool("pool", "1Gi")
	}
	f.Nodes = append(f.Nodes, n)
	f.List(f.Nodes...)
	return n
}

// StartIdle starts the plain nodes n1, n2 and so on, and only then lists them. Unlike Start, it makes no call
// between them, so the test's first call finds nodes that have never met.
func (f *Fleet) StartIdle(count int, args ...string) []*Node {
	f.t.Helper()
	for range count {
		n := f.Prepare(fmt.Sprint("n", len(f.Nodes)+1), args...).Start()
		n.DiskDir = n.DataDir
		f.Nodes = append(f.Nodes, n)
	}
	f.List(f.Nodes...)
	return slices.Clone(f.Nodes)
}

var hosts atomic.Uint32

// FreeAddress returns an unused address. Each is on a loopback host of its own, so that nothing else takes its port.
func FreeAddress(t testing.TB) string {
	t.Helper()
	n := hosts.Add(1)
	listener, err := net.Listen("tcp", fmt.Sprintf("127.4.%d.%d:0", n/250, n%250+1))
	Check(t, err)
	Check(t, listener.Close())
	return listener.Addr().String()
}

// List makes the peers file name these nodes and no others.
func (f *Fleet) List(nodes ...*Node) {
	f.t.Helper()
	Replace(f.t, f.PeersFile, append(Addresses(nodes...), "")...)
}

// Addresses returns the addresses of the nodes' peer ports.
func Addresses(nodes ...*Node) (all []string) {
	for _, n := range nodes {
		all = append(all, n.Address)
	}
	return all
}

// Replace gives a file new lines by a rename, as Nomad and the kubelet do. It adds no newline after the last.
func Replace(t testing.TB, path string, lines ...string) {
	t.Helper()
	Check(t, os.WriteFile(path+".new", []byte(strings.Join(lines, "\n")), 0o600))
	Check(t, os.Rename(path+".new", path))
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

// Named returns the node with the given ID, or nil.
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
