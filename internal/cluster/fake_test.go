package cluster

import (
	"cmp"
	"context"
	"maps"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/google/uuid"

	"github.com/hostpath-csi/hostpath-csi/internal/cluster/routing"
	"github.com/hostpath-csi/hostpath-csi/internal/cluster/secret"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/internal/volume/ident"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

func TestMain(m *testing.M) { sandbox.Main(m) }

// fakeNode is a node whose refusals and timing a test sets. test/cluster has the real ones.
type fakeNode struct {
	csi.UnimplementedControllerServer
	routing.Volumes
	key string

	mu          sync.Mutex
	ids         map[string]string // by name
	refusal     error             // of Room
	failure     error             // of CreateVolume
	lateRefusal error             // of Room, once a create has failed
	stuck       bool              // a failed create keeps its name
	pageLimit   int               // cuts a page short
}

func (n *fakeNode) set(change func()) {
	n.mu.Lock()
	defer n.mu.Unlock()
	change()
}

func (n *fakeNode) Holds(name string) (held bool) {
	n.set(func() { held = n.ids[name] != "" })
	return held
}

func (n *fakeNode) Room(volume.Spec) (err error) {
	n.set(func() { err = n.refusal })
	return err
}

func (n *fakeNode) CreateVolume(_ context.Context, req *csi.CreateVolumeRequest) (*csi.CreateVolumeResponse, error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.failure != nil {
		n.refusal = n.lateRefusal
		if n.stuck {
			n.ids[req.GetName()] = "abandoned"
		}
		return nil, n.failure
	}
	n.ids[req.GetName()] = cmp.Or(n.ids[req.GetName()], ident.Join(uuid.NewString(), n.key))
	return &csi.CreateVolumeResponse{Volume: &csi.Volume{VolumeId: n.ids[req.GetName()]}}, nil
}

func (n *fakeNode) ListVolumes(_ context.Context, req *csi.ListVolumesRequest) (*csi.ListVolumesResponse, error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	after, _ := ident.ParseToken(req.GetStartingToken())
	ids := slices.DeleteFunc(slices.Sorted(maps.Values(n.ids)), func(id string) bool { return id <= after })
	resp := &csi.ListVolumesResponse{}
	if limit := cmp.Or(n.pageLimit, int(req.GetMaxEntries())); limit > 0 && len(ids) > limit {
		ids, resp.NextToken = ids[:limit], ident.Token(ids[limit-1])
	}
	for _, id := range ids {
		resp.Entries = append(resp.Entries, &csi.ListVolumesResponse_Entry{Volume: &csi.Volume{VolumeId: id}})
	}
	return resp, nil
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// startInstances starts an instance for each key, with the local part that a function gives it.
func startInstances(t *testing.T, local func(key string) routing.Local, keys ...string) (instances []*Cluster) {
	t.Helper()
	secretFile := filepath.Join(t.TempDir(), "secret")
	must(t, os.WriteFile(secretFile, []byte(secret.Generate()), 0o600))
	var listeners []net.Listener
	var addresses []string
	for range keys {
		listener, err := net.Listen("tcp", "127.0.0.1:0")
		must(t, err)
		listeners, addresses = append(listeners, listener), append(addresses, listener.Addr().String())
	}
	for i, key := range keys {
		c, err := New(Config{NodeID: key, Peers: strings.Join(addresses, ","), SecretFile: secretFile})
		must(t, err)
		t.Cleanup(c.Close)
		c.Bind(local(key))
		server, err := c.NewServer()
		must(t, err)
		t.Cleanup(server.Stop)
		go func() { _ = server.Serve(listeners[i]) }()
		instances = append(instances, c)
	}
	return instances
}

// fakeCluster starts a node for each key, and returns them with the controller of the first.
func fakeCluster(t *testing.T, keys ...string) (csi.ControllerServer, map[string]*fakeNode) {
	t.Helper()
	nodes := map[string]*fakeNode{}
	instances := startInstances(t, func(key string) routing.Local {
		nodes[key] = &fakeNode{key: key, ids: map[string]string{}}
		return routing.Local{Volumes: nodes[key], Controller: nodes[key], Spec: func(req *csi.CreateVolumeRequest) (volume.Spec, error) {
			return volume.Spec{Name: req.GetName()}, nil
		}}
	}, keys...)
	return instances[0].Controller(), nodes
}
