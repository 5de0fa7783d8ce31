package kubelet_test

import (
	"context"
	"errors"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/hashicorp/go-hclog"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	registration "k8s.io/kubelet/pkg/apis/pluginregistration/v1"

	"github.com/hostpath-csi/hostpath-csi/internal/server/kubelet"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

func TestMain(m *testing.M) { sandbox.Main(m) }

type node struct {
	dir, socket, log string
	problem          *atomic.Pointer[volume.Problem]
}

func newNode(t *testing.T) node {
	dir := sandbox.Dir(t)
	registry := filepath.Join(dir, "plugins_registry")
	must(t, os.Mkdir(registry, 0o750))
	return node{dir: dir, socket: filepath.Join(registry, "test.csi-reg.sock"), log: filepath.Join(dir, "log"), problem: new(atomic.Pointer[volume.Problem])}
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func (n node) register(t *testing.T) (stop func()) {
	log, err := os.Create(n.log)
	must(t, err)
	ctx, cancel := context.WithCancel(t.Context())
	done := make(chan error)
	go func() {
		done <- kubelet.Register(ctx, kubelet.Config{
			Dir: n.dir, DriverName: "test.csi", Socket: "/plugins/csi.sock", Log: hclog.New(&hclog.LoggerOptions{Output: log}),
			Report: n.problem.Store,
		})
	}()
	stop = sync.OnceFunc(func() {
		cancel()
		must(t, errors.Join(<-done, log.Close()))
	})
	t.Cleanup(stop)
	return stop
}

// discover plays a kubelet that has just started or seen the socket appear.
func (n node) discover(t *testing.T) registration.RegistrationClient {
	t.Helper()
	sandbox.Await(t, "the registration socket listens", func() bool {
		conn, err := net.Dial("unix", n.socket)
		return err == nil && conn.Close() == nil
	})
	conn, err := grpc.NewClient("unix://"+n.socket, grpc.WithTransportCredentials(insecure.NewCredentials()))
	must(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	client := registration.NewRegistrationClient(conn)
	info, err := client.GetInfo(t.Context(), &registration.InfoRequest{})
	must(t, err)
	if info.GetType() != "CSIPlugin" || info.GetName() != "test.csi" || info.GetEndpoint() != "/plugins/csi.sock" ||
		!slices.Contains(info.GetSupportedVersions(), "1.0.0") {
		t.Fatalf("the kubelet was told %v", info)
	}
	return client
}

func TestTheSocketOfAKilledDriverIsReplaced(t *testing.T) {
	n := newNode(t)
	stale, err := net.ListenUnix("unix", &net.UnixAddr{Net: "unix", Name: n.socket})
	must(t, err)
	stale.SetUnlinkOnClose(false)
	must(t, stale.Close())
	n.register(t)
	n.discover(t)
}

func TestARemovedSocketComesBack(t *testing.T) {
	n := newNode(t)
	n.register(t)
	n.discover(t)
	must(t, os.Remove(n.socket))
	n.discover(t)
}

func TestStoppingWithdrawsTheDriver(t *testing.T) {
	n := newNode(t)
	stop := n.register(t)
	n.discover(t)
	stop()
	if _, err := os.Lstat(n.socket); !errors.Is(err, fs.ErrNotExist) {
		t.Fatalf("the socket is still there: %v", err)
	}
}

func TestARefusalIsReportedAndTheKubeletCanTryAgain(t *testing.T) {
	n := newNode(t)
	n.register(t)
	_, err := n.discover(t).NotifyRegistrationStatus(t.Context(), &registration.RegistrationStatus{Error: "topology value collision"})
	must(t, err)
	log, err := os.ReadFile(n.log)
	must(t, err)
	if !strings.Contains(string(log), "topology value collision") {
		t.Errorf("the log lacks the kubelet's reason:\n%s", log)
	}
	if p := n.problem.Load(); p == nil || !strings.Contains(p.Message, "topology value collision") {
		t.Errorf("the problem is %v", p)
	}
	_, err = n.discover(t).NotifyRegistrationStatus(t.Context(), &registration.RegistrationStatus{PluginRegistered: true})
	if must(t, err); n.problem.Load() != nil {
		t.Error("the problem has outlasted a registration")
	}
}

func TestAWrongDirectoryNamesTheFlag(t *testing.T) {
	err := kubelet.Register(t.Context(), kubelet.Config{Dir: sandbox.Dir(t), DriverName: "test.csi", Log: hclog.NewNullLogger()})
	if err == nil || !strings.Contains(err.Error(), "--kubelet-dir") || !strings.Contains(err.Error(), "plugins_registry") {
		t.Fatalf("got %v", err)
	}
}
