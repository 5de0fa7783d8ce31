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
	node, gateway := f.prepare("n1").start(), f.prepareGateway().start()
	v := node.Create(named("v"))
	if resp, err := gateway.Identity.Probe(t.Context(), &csi.ProbeRequest{}); !resp.GetReady().GetValue() {
		t.Fatalf("the gateway is not ready: %v", err)
	}
	wantUnavailable(t, f.peersFile, gateway.tryList, gateway.via(v).Delete,
		func() error { return second(gateway.TryCreate(named("w"))) },
		func() error { return second(gateway.capacity(nil)) })()

	f.list()
	node.Create(named("w"))
	f.list(node.address)
	if ids := gateway.List(); len(ids) != 2 {
		t.Fatal(ids)
	}
}

func TestAGatewayHasNoStorageAndIsNoCandidate(t *testing.T) {
	f := newFleet(t)
	node, gateway := f.prepare("n1").start(), f.prepare("n1", "--gateway").start()
	f.list(addresses(node, gateway)...)
	for _, in := range []*instance{node, gateway} {
		wantOn(t, in.Create(named(in.address)), "n1")
	}
	rig.WantError(t, second(gateway.Node.NodeGetInfo(t.Context(), &csi.NodeGetInfoRequest{})), codes.Unimplemented)
	if _, err := os.Stat(gateway.DataDir); !os.IsNotExist(err) {
		t.Fatalf("the gateway made a data directory: %v", err)
	}
}

func TestAnUntidyPeersFileWorksAndItsBadLineIsNamed(t *testing.T) {
	f := newFleet(t)
	a, b := f.prepare("n1"), f.prepare("n2")
	listener, err := net.Listen("tcp", "[::1]:0")
	if err == nil { // a kernel may have no IPv6
		b.address = listener.Addr().String()
		rig.Check(t, listener.Close())
	}
	t.Log("n2 is at", b.address)
	f.list("# all of them\r", "\r", a.address+"\r", "oops\r", "  "+b.address+" # spare\r", b.address)
	a.start()
	b.start()
	sandbox.Await(t, "the bad line is logged", func() bool { return strings.Contains(a.Log(), "line 4") })
	a.createOn("n2", named("v"))
	b.createOn("n1", named("w"))
	if ids := a.List(); len(ids) != 2 {
		t.Fatal(ids)
	}
}

func TestANodeListedUnderTwoAddressesCountsOnce(t *testing.T) {
	f := newFleet(t)
	node, gateway := f.prepare("n1"), f.prepareGateway()
	sandbox.NeedMounts(t) // for the network namespace, in which listening on every address is safe
	_, port, _ := net.SplitHostPort(node.address)
	node.address, gateway.peers = "0.0.0.0:"+port, "127.2.0.1:"+port+",127.2.0.2:"+port
	node.start()
	gateway.start().Create(named("v"))
	if ids := gateway.List(); len(ids) != 1 {
		t.Fatal(ids)
	}
}

func TestPeersComeFromANameThatResolvesOnlyLater(t *testing.T) {
	f := newFleet(t)
	sandbox.NeedMounts(t)
	a, b, gateway := f.prepare("n1"), f.prepare("n2"), f.prepareGateway()
	a.address, b.address, gateway.peers = "127.3.0.1:7420", "127.3.0.2:7420", "dns:peers.test:7420"
	replace(t, filepath.Join(gateway.Dir, "hosts"), "127.0.0.1 localhost\n")
	replace(t, filepath.Join(gateway.Dir, "nsswitch.conf"), "hosts: files\n")
	gateway.Wrapper = []string{"unshare", "--mount", "sh", "-ec",
		`mount --bind "$0/hosts" /etc/hosts; mount --bind "$0/nsswitch.conf" /etc/nsswitch.conf; exec "$@"`, gateway.Dir}
	a.start().Create(named("a"))
	b.start().Create(named("b"))
	rig.WantError(t, gateway.start().tryList(), codes.Unavailable, "peers.test")

	rig.Write(t, filepath.Join(gateway.Dir, "hosts"), "127.3.0.1 peers.test\n127.3.0.2 peers.test\n")
	sandbox.Await(t, "the name resolves", func() bool { return gateway.tryList() == nil })
	if ids := gateway.List(); len(ids) != 2 {
		t.Fatal(ids)
	}
}

func TestBadPeerSettingsStopTheStartBeforeAnythingIsMade(t *testing.T) {
	f := newFleet(t)
	dir := sandbox.Dir(t)
	good, short := filepath.Join(dir, "good"), filepath.Join(dir, "short")
	replace(t, good, f.secret)
	replace(t, short, "hunter2")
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
