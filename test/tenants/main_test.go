// Package tenants sends the real binary the calls that Nomad sends for its namespaces. A stand-in answers for the Task API.
package tenants

import (
	"encoding/json"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

func TestMain(m *testing.M) { rig.Main(m) }

// access is what the driver's job may learn from Nomad.
type access int

const (
	withPolicy access = iota
	withoutPolicy
	withoutIdentity // as under the job file of the last release
)

type registration struct {
	Namespace, ID, ExternalID string
	CreateIndex               int
}

// nomad keeps the registrations of volumes, and serves their list.
type nomad struct {
	t   *testing.T
	env []string

	mu         sync.Mutex
	registered []registration
	index      int
}

func newNomad(t *testing.T, job access) *nomad {
	sandbox.NeedMounts(t)
	t.Parallel()
	secrets := sandbox.Dir(t)
	n := &nomad{t: t, env: []string{"NOMAD_ALLOC_ID=driver", "NOMAD_SECRETS_DIR=" + secrets}}
	if job != withoutIdentity {
		rig.Write(t, filepath.Join(secrets, "nomad_token"), "token")
	}
	listener, err := net.Listen("unix", filepath.Join(secrets, "api.sock"))
	rig.Check(t, err)
	server := &httptest.Server{Listener: listener, Config: &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		n.mu.Lock()
		defer n.mu.Unlock()
		isAllowed := job == withPolicy && r.Header.Get("Authorization") == "Bearer token"
		switch forAll := r.URL.Query().Get("namespace") == "*"; {
		case isAllowed && forAll:
			_ = json.NewEncoder(w).Encode(n.registered)
		case isAllowed || forAll: // A list of all namespaces may be filtered by the token's rights.
			_, _ = w.Write([]byte("[]"))
		default:
			w.WriteHeader(http.StatusForbidden)
		}
	})}}
	server.Start()
	t.Cleanup(server.Close)
	return n
}

// start runs drivers as Nomad's tasks.
func (n *nomad) start(count int, storage rig.Storage, args ...string) []*rig.Node {
	fleet := rig.NewFleet(n.t)
	for range count {
		fleet.Add(storage, args...).Env = n.env
	}
	return fleet.Start().Nodes
}

// claim is a volume as one namespace has registered it.
type claim struct {
	rig.Volume
	nomad         *nomad
	namespace, id string
}

func (n *nomad) record(namespace, id string, v rig.Volume) claim {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.index++
	n.registered = append(n.registered, registration{namespace, id, v.ID, n.index})
	return claim{v, n, namespace, id}
}

// create makes a volume on a node, and registers it under its name.
func (n *nomad) create(namespace string, on *rig.Node, spec rig.Spec) claim {
	n.t.Helper()
	return n.record(namespace, spec.Name, on.CreateOn(spec, on.NodeID))
}

func (n *nomad) register(namespace, id string, v rig.Volume) claim {
	n.t.Helper()
	_, err := v.Driver.Controller.ValidateVolumeCapabilities(v.Driver.Context(), &csi.ValidateVolumeCapabilitiesRequest{
		VolumeId: v.ID, VolumeCapabilities: []*csi.VolumeCapability{v.Capability()},
	})
	rig.Check(n.t, err)
	return n.record(namespace, id, v)
}

func (c claim) on(node *rig.Node) claim {
	c.Volume = c.On(node)
	return c
}

func (c claim) deregister() {
	c.nomad.mu.Lock()
	defer c.nomad.mu.Unlock()
	c.nomad.registered = slices.DeleteFunc(c.nomad.registered, func(r registration) bool { return r.Namespace == c.namespace && r.ID == c.id })
}

func (c claim) delete() error {
	err := c.Delete()
	if err == nil {
		c.deregister()
	}
	return err
}

const mode = "rw-file-system-single-node-writer"

func (c claim) staging() string {
	return filepath.Join(c.Driver.Dir, "csi/staging", c.namespace, c.id, mode)
}

func (c claim) target() string {
	return filepath.Join(c.Driver.Dir, "csi/per-alloc", "allocation-of-"+c.namespace, c.id, mode)
}

func (c claim) stage() error {
	rig.Check(c.nomad.t, os.MkdirAll(c.staging(), 0o700))
	_, err := c.Driver.Node.NodeStageVolume(c.Driver.Context(), &csi.NodeStageVolumeRequest{VolumeId: c.ID, StagingTargetPath: c.staging(), VolumeCapability: c.Capability()})
	return err
}

func (c claim) publish() error {
	rig.Check(c.nomad.t, os.MkdirAll(filepath.Dir(c.target()), 0o700))
	_, err := c.Driver.Node.NodePublishVolume(c.Driver.Context(), &csi.NodePublishVolumeRequest{
		VolumeId: c.ID, StagingTargetPath: c.staging(), TargetPath: c.target(), VolumeCapability: c.Capability(),
	})
	return err
}

// use mounts the volume, and calls a function with the path of a file in it.
func (c claim) use(do func(file string)) {
	t := c.nomad.t
	t.Helper()
	rig.Check(t, c.stage())
	rig.Check(t, c.publish())
	do(filepath.Join(c.target(), "file"))
	rig.Check(t, c.Unpublish(c.target()))
	_, err := c.Driver.Node.NodeUnstageVolume(c.Driver.Context(), &csi.NodeUnstageVolumeRequest{VolumeId: c.ID, StagingTargetPath: c.staging()})
	rig.Check(t, err)
}

func (c claim) write() claim {
	c.nomad.t.Helper()
	c.use(func(file string) { rig.Write(c.nomad.t, file, "orders") })
	return c
}

func (c claim) wantData() {
	c.nomad.t.Helper()
	c.use(func(file string) { rig.WantFile(c.nomad.t, file, "orders") })
}

func (c claim) wantNoMount() {
	c.nomad.t.Helper()
	rig.WantError(c.nomad.t, c.stage(), codes.FailedPrecondition, "another Nomad namespace", "volume give")
	rig.WantError(c.nomad.t, c.publish(), codes.FailedPrecondition, "another Nomad namespace")
}

func (c claim) awaitPurged() {
	c.nomad.t.Helper()
	sandbox.Await(c.nomad.t, "the volume's data is gone", func() bool {
		_, err := os.Stat(c.Path())
		return os.IsNotExist(err)
	})
}

var data = rig.Spec{Name: "data", Bytes: 16 * rig.MiB}
