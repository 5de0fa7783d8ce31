package cluster_test

import (
	"fmt"
	"net/netip"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

// connections counts the established connections to the nodes' peer ports.
func connections(t *testing.T, nodes []*rig.Node) (count int) {
	table, err := os.ReadFile("/proc/net/tcp")
	rig.Check(t, err)
	var ports []string
	for _, node := range nodes {
		address := netip.MustParseAddrPort(node.Address)
		ip := address.Addr().As4()
		ports = append(ports, fmt.Sprintf("%02X%02X%02X%02X:%04X", ip[3], ip[2], ip[1], ip[0], address.Port()))
	}
	for line := range strings.Lines(string(table)) {
		const remote, state, established = 2, 3, "01"
		if fields := strings.Fields(line); fields[state] == established && slices.Contains(ports, fields[remote]) {
			count++
		}
	}
	return count
}

func TestAmongFiftyInstancesACallIsOneHopAndTheIdleHoldNoConnections(t *testing.T) {
	nodes := newFleet(t).StartIdle(50)
	if n := connections(t, nodes); n != 0 {
		t.Fatalf("%d connections before any call", n)
	}
	front, owner := nodes[0], nodes[36]
	v := front.CreateOn(named("v"), owner.NodeID)
	snapshot, err := v.Snapshot("s", nil)
	rig.Check(t, err)
	if ids := front.List(); len(ids) != 1 || connections(t, nodes) == 0 {
		t.Fatalf("listed %q over %d connections", ids, connections(t, nodes))
	}
	sandbox.Await(t, "idle connections are closed", func() bool { return connections(t, nodes) == 0 })

	traces := map[*rig.Node]func() []string{}
	for _, node := range nodes {
		traces[node] = node.Trace()
	}
	calls := append(callsWithID(front, v, snapshot), func() error { return second(front.TryCreateAmong(named("w"), owner.NodeID)) })
	for _, call := range calls {
		rig.Check(t, call())
	}
	if n := connections(t, nodes); n != 1 {
		t.Errorf("calls for one node opened %d connections", n)
	}
	for node, trace := range traces {
		got, want := len(slices.DeleteFunc(trace(), func(point string) bool { return point != "call" })), 0
		if node == front || node == owner {
			want = len(calls)
		}
		// A call that takes over a second also makes the front ask the owner for a sign of life.
		if got < want || got > want && (node != owner || got >= 2*want) {
			t.Errorf("%s served %d calls, want %d", node.NodeID, got, want)
		}
	}
}
