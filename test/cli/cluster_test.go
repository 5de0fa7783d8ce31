package cli_test

import (
	"fmt"
	"net/http"
	"regexp"
	"strings"
	"testing"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

// startCluster starts the nodes a and b, which both have the plugin "plain", and a gateway.
func startCluster(t *testing.T) (a, b, gateway *node) {
	t.Helper()
	sandbox.NeedMounts(t)
	fleet := rig.NewFleet(t)
	first, second := fleet.Prepare("a"), fleet.Prepare("b")
	first.Plugin("plain", rig.Script("", ""))
	second.Plugin("plain", rig.Script("", ""))
	start := func(n *rig.Node) *node {
		address := freshAddress()
		n.Peers, n.Args = first.Address+","+second.Address, append(n.Args, "--http-listen", address)
		return &node{Driver: n.Start().Driver, t: t, http: address}
	}
	return start(first), start(second), start(fleet.PrepareGateway())
}

func TestAnyInstanceWorksOnAnyNodesVolumes(t *testing.T) {
	a, b, gateway := startCluster(t)
	if made := b.fill("notes", "hello"); made.Node != "b" {
		t.Errorf("a volume made on b went to %s", made.Node)
	}
	a.fails(exitInvalid, "is on node b", "volume", "mount", "notes", "mnt")
	gateway.fails(exitInvalid, "is on node b", "volume", "mount", "notes", "mnt")
	gateway.ok("snapshot", "create", "notes", "first")
	gateway.create("restored", "--from", "first", "--node", "a")
	gateway.fails(exitInvalid, "gateway", "volume", "import", "lost", "/dev/null")
	gateway.shell(`hostpath-csi volume export notes | hostpath-csi volume import moved --node a`)
	a.holds("restored", "hello")
	a.holds("moved", "hello")

	gateway.shell(`hostpath-csi volume export notes notes.tar; truncate -s -1024 notes.tar`)
	gateway.fails(exitInvalid, "archive", "volume", "import", "cut", "notes.tar", "--node", "b")
	if listed := gateway.volumes(); len(listed) != 3 {
		t.Errorf("listed %+v", listed)
	}
}

func TestNameIsRefusedWhileItCouldMeanAnotherVolume(t *testing.T) {
	a, b, _ := startCluster(t)
	onB := b.create("db")
	b.Stop()
	onA := a.create("db", "--node", "a")
	a.fails(exitUnavailable, "--node", "volume", "delete", "db")
	if result := a.run("volume", "list"); result.code != exitUnavailable || !strings.Contains(result.stdout, onA.ID) {
		t.Errorf("a list with one node down: %+v", result)
	}
	a.ok("volume", "mount", "db", "mnt")

	b.Start()
	sandbox.Await(t, "b answers again", func() bool { return a.run("volume", "list").code == 0 })
	contains(t, a.fails(exitConflict, "more than one", "volume", "delete", "db"), onA.ID, onB.ID)
	a.ok("volume", "delete", "db", "--node", "b")
	if left := a.volumes(); len(left) != 1 || left[0].ID != onA.ID {
		t.Errorf("left %+v", left)
	}
}

func TestCountsFollowPluginsAndNodes(t *testing.T) {
	a, b, gateway := startCluster(t)
	counts := func(healthy, expected int) {
		t.Helper()
		row := regexp.MustCompile(fmt.Sprintf(`plain +executable +1\.0\.0 +%d +%d\n`, healthy, expected))
		sandbox.Await(t, "the list has "+row.String(), func() bool { return row.MatchString(gateway.ok("plugin", "list")) })
	}
	counts(2, 2)
	b.breakPlugin("plain")
	counts(1, 2)
	contains(t, a.ok("plugin", "list", "--json"), "the pool is offline")
	contains(t, gateway.ok("doctor"), "gateway", "that answer: 2")
	contains(t, gateway.get("/metrics", http.StatusOK), `hostpath_csi_peers{state="answering"} 2`)

	b.Stop()
	counts(1, 1)
	if nodes := gateway.ok("node", "list"); !regexp.MustCompile(`\na .* ok\nb .* unavailable\n`).MatchString(nodes) {
		t.Errorf("nodes:\n%s", nodes)
	}
	contains(t, gateway.get("/metrics", http.StatusOK), `hostpath_csi_peers{state="silent"} 1`)
	gateway.get("/healthz", http.StatusOK)
	contains(t, gateway.run("doctor").stdout, "FAIL", "--peer-listen")
}

func TestNamesWorkWithAWarningWhileANodeIsDown(t *testing.T) {
	a, b, _ := startCluster(t)
	a.fill("notes", "hello")
	b.create("far")
	b.Stop()
	for _, args := range [][]string{
		{"volume", "export", "notes", "notes.tar"}, {"volume", "import", "imported", "notes.tar"}, {"volume", "inspect", "notes"},
		{"snapshot", "create", "notes", "first"}, {"snapshot", "export", "first", "first.tar"}, {"volume", "create", "new"},
	} {
		if r := a.run(args...); r.code != 0 || !strings.Contains(r.stderr, "may have the name") {
			t.Errorf("%q: %+v", args, r)
		}
	}
	a.holds("imported", "hello")
	a.fails(exitUnavailable, "silent", "volume", "inspect", "far")
	a.fails(exitUnavailable, "silent", "snapshot", "delete", "first")
}
