package cluster_test

import (
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

func TestInstancesStartBeforeThePeersFileExists(t *testing.T) {
	f := newFleet(t)
	node, gateway := f.Prepare("n1").Start(), f.PrepareGateway().Start()
	v := node.Create(named("v"))
	if resp, err := gateway.Identity.Probe(t.Context(), &csi.ProbeRequest{}); !resp.GetReady().GetValue() {
		t.Fatalf("the gateway is not ready: %v", err)
	}
	wantUnavailable(t, f.PeersFile, func() error { return tryList(gateway) }, v.On(gateway).Delete,
		func() error { return second(gateway.TryCreate(named("w"))) },
		func() error { return second(capacity(gateway, nil)) })()

	f.List()
	node.Create(named("w"))
	f.List(node)
	if ids := gateway.List(); len(ids) != 2 {
		t.Fatal(ids)
	}
}

func TestAGatewayHasNoStorageAndIsNoCandidate(t *testing.T) {
	f := newFleet(t)
	node, gateway := f.Prepare("n1").Start(), f.Prepare("n1", "--gateway").Start()
	f.List(node, gateway)
	for _, in := range []*rig.Node{node, gateway} {
		wantOn(t, in.Create(named(in.Address)), "n1")
	}
	rig.WantError(t, second(gateway.Node.NodeGetInfo(t.Context(), &csi.NodeGetInfoRequest{})), codes.Unimplemented)
	if _, err := os.Stat(gateway.DataDir); !os.IsNotExist(err) {
		t.Fatalf("the gateway made a data directory: %v", err)
	}
}

func TestAnUntidyPeersFileWorksAndItsBadLineIsNamed(t *testing.T) {
	f := newFleet(t)
	a, b := f.Prepare("n1"), f.Prepare("n2")
	listener, err := net.Listen("tcp", "[::1]:0")
	if err == nil { // a kernel may have no IPv6
		b.Address = listener.Addr().String()
		rig.Check(t, listener.Close())
	}
	t.Log("n2 is at", b.Address)
	rig.Replace(t, f.PeersFile, "# all of them\r", "\r", a.Address+"\r", "oops\r", "  "+b.Address+" # spare\r", b.Address)
	a.Start()
	b.Start()
	sandbox.Await(t, "the bad line is logged", func() bool { return strings.Contains(a.Log(), "line 4") })
	a.CreateOn(named("v"), "n2")
	b.CreateOn(named("w"), "n1")
	if ids := a.List(); len(ids) != 2 {
		t.Fatal(ids)
	}
}

func TestANodeListedUnderTwoAddressesCountsOnce(t *testing.T) {
	f := newFleet(t)
	node, gateway := f.Prepare("n1"), f.PrepareGateway()
	sandbox.NeedMounts(t) // for the network namespace, in which listening on every address is safe
	_, port, _ := net.SplitHostPort(node.Address)
	node.Address, gateway.Peers = "0.0.0.0:"+port, "127.2.0.1:"+port+",127.2.0.2:"+port
	node.Start()
	gateway.Start().Create(named("v"))
	if ids := gateway.List(); len(ids) != 1 {
		t.Fatal(ids)
	}
}

func TestPeersComeFromANameThatResolvesOnlyLater(t *testing.T) {
	f := newFleet(t)
	sandbox.NeedMounts(t)
	a, b, gateway := f.Prepare("n1"), f.Prepare("n2"), f.PrepareGateway()
	a.Address, b.Address, gateway.Peers = "127.3.0.1:7420", "127.3.0.2:7420", "dns:peers.test:7420"
	rig.Replace(t, filepath.Join(gateway.Dir, "hosts"), "127.0.0.1 localhost\n")
	rig.Replace(t, filepath.Join(gateway.Dir, "nsswitch.conf"), "hosts: files\n")
	gateway.Wrapper = []string{"unshare", "--mount", "sh", "-ec",
		`mount --bind "$0/hosts" /etc/hosts; mount --bind "$0/nsswitch.conf" /etc/nsswitch.conf; exec "$@"`, gateway.Dir}
	a.Start().Create(named("a"))
	b.Start().Create(named("b"))
	rig.WantError(t, tryList(gateway.Start()), codes.Unavailable, "peers.test")

	rig.Write(t, filepath.Join(gateway.Dir, "hosts"), "127.3.0.1 peers.test\n127.3.0.2 peers.test\n")
	sandbox.Await(t, "the name resolves", func() bool { return tryList(gateway) == nil })
	if ids := gateway.List(); len(ids) != 2 {
		t.Fatal(ids)
	}
}

func TestBadPeerSettingsStopTheStartBeforeAnythingIsMade(t *testing.T) {
	f := newFleet(t)
	dir := sandbox.Dir(t)
	good, short := filepath.Join(dir, "good"), filepath.Join(dir, "short")
	rig.Replace(t, good, f.Secret)
	rig.Replace(t, short, "hunter2")
	for want, flags := range map[string][]string{
		"too short":                              {"--peer-listen", "127.0.0.1:0", "--peer-secret-file", short},
		"no such file":                           {"--peer-listen", "127.0.0.1:0", "--peer-secret-file", good + "x"},
		"--peer-listen needs --peer-secret-file": {"--peer-listen", "127.0.0.1:0"},
		"--peers needs --peer-secret-file":       {"--peers", "127.0.0.1:1"},
		"give --peers":                           {"--gateway"},
		"HOST:PORT":                              {"--peers", "127.0.0.1", "--peer-secret-file", good},
		"--peer-listen is":                       {"--peer-listen", "7420", "--peer-secret-file", good},
	} {
		d := rig.New(t, flags...)
		if d.TryStart() || d.Wait() == 0 || !strings.Contains(d.Log(), want) || strings.Contains(d.Log(), "hunter2") {
			t.Errorf("%q gave %q, want a refusal with %q", flags, d.Log(), want)
		}
		if _, err := os.Stat(d.DataDir); !os.IsNotExist(err) {
			t.Errorf("%q made a data directory", flags)
		}
	}
}
