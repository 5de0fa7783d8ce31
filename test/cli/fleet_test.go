package cli_test

import (
	"strings"
	"testing"
	"time"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

// startFleet starts the nodes n1, n2 and so on, each on its kind of storage. Every one keeps deleted volumes.
func startFleet(t *testing.T, storage ...rig.Storage) (fleet *rig.Fleet, nodes []*node) {
	t.Helper()
	sandbox.NeedMounts(t)
	fleet = rig.NewFleet(t)
	for _, kind := range storage {
		address := freshAddress()
		nodes = append(nodes, &node{Driver: fleet.Add(kind, "--http-listen", address, "--keep-deleted", "1h").Driver, t: t, http: address})
	}
	return fleet.Start(), nodes
}

// withStandby are the flags of a small volume with one standby, which is synced only when a test says so.
func withStandby(node string) []string {
	return []string{"--plugin", "image", "--size", "16MiB", "--param", "standbys=1", "--param", "standby-nodes=" + node, "--param", "sync-interval=1h"}
}

type home struct {
	Node, Role, Error string
	AsOf              time.Time `json:"as_of"`
}

// housed is a volume with its homes.
type housed struct {
	volume
	Homes []home
}

func (n *node) housed(ref string) housed { return decode[housed](n, "volume", "inspect", ref) }

// wantHomes expects homes as in "n1:primary n2:standby".
func wantHomes(t *testing.T, homes []home, want string) {
	t.Helper()
	var got []string
	for _, h := range homes {
		got = append(got, h.Node+":"+h.Role)
	}
	if strings.Join(got, " ") != want {
		t.Errorf("the homes are %+v, want %s", homes, want)
	}
}

// switchOff kills a node, and takes it out of discovery as an orchestrator would. Calls for it then fail at once.
func switchOff(fleet *rig.Fleet, n *node) {
	n.Kill()
	var running []*rig.Node
	for _, other := range fleet.Nodes {
		if other.Running() {
			running = append(running, other)
		}
	}
	fleet.List(running...)
}

func switchOn(fleet *rig.Fleet) {
	fleet.List(fleet.Nodes...)
	fleet.Start()
}
