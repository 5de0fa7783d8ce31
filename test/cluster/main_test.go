// Package cluster_test runs several instances of the real binary on loopback addresses.
package cluster_test

import (
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"

	"github.com/hostpath-csi/hostpath-csi/internal/cluster/secret"
	"github.com/hostpath-csi/hostpath-csi/internal/volume/ident"
	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/rig/sanity"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

func TestMain(m *testing.M) {
	// These tests mostly wait for the driver's time-outs. Ginkgo refuses the flag, but csi-sanity's
	// process is started without arguments.
	if len(os.Args) > 1 {
		_ = flag.Set("test.parallel", "8")
	}
	sanity.Main(m)
}

// fleet is instances with one secret and one peers file.
type fleet struct {
	t         testing.TB
	secret    string
	peersFile string
}

// instance is a driver and its peer address, which may be changed while it is not running.
type instance struct {
	*rig.Driver
	t          testing.TB
	address    string
	peers      string
	secretFile string
	flags      []string
}

func newFleet(t testing.TB) *fleet {
	if test, ok := t.(*testing.T); ok {
		test.Parallel()
	}
	return &fleet{t: t, secret: secret.Generate(), peersFile: filepath.Join(sandbox.Dir(t), "peers")}
}

// replace changes a file in one step, as Nomad and the kubelet do.
func replace(t testing.TB, path string, lines ...string) {
	t.Helper()
	rig.Check(t, os.WriteFile(path+".new", []byte(strings.Join(lines, "\n")), 0o600))
	rig.Check(t, os.Rename(path+".new", path))
}

func (f *fleet) prepare(nodeID string, flags ...string) *instance {
	in := &instance{Driver: rig.New(f.t), t: f.t, address: rig.FreeAddress(f.t), peers: "file:" + f.peersFile, flags: flags}
	in.NodeID, in.secretFile = nodeID, filepath.Join(in.Dir, "secret")
	replace(f.t, in.secretFile, f.secret)
	return in
}

func (in *instance) start() *instance {
	in.t.Helper()
	in.Args = append([]string{"--peers", in.peers, "--peer-secret-file", in.secretFile}, in.flags...)
	if in.address != "" {
		in.Args = append(in.Args, "--peer-listen", in.address)
	}
	in.Start()
	return in
}

// nodes starts and lists the nodes n1, n2 and so on.
func (f *fleet) nodes(count int, flags ...string) []*instance {
	nodes := make([]*instance, count)
	for i := range nodes {
		nodes[i] = f.prepare(fmt.Sprint("n", i+1), flags...).start()
	}
	f.list(addresses(nodes...)...)
	return nodes
}

func (f *fleet) prepareGateway() *instance {
	gateway := f.prepare("gateway", "--gateway")
	gateway.address = ""
	return gateway
}

func (f *fleet) list(lines ...string) { replace(f.t, f.peersFile, lines...) }

func addresses(nodes ...*instance) (all []string) {
	for _, node := range nodes {
		all = append(all, node.address)
	}
	return all
}

func on(keys ...string) (topologies []*csi.Topology) {
	for _, key := range keys {
		topologies = append(topologies, &csi.Topology{Segments: map[string]string{ident.TopologyKey: key}})
	}
	return topologies
}

func (in *instance) tryPlace(spec rig.Spec, topology *csi.TopologyRequirement) (rig.Volume, error) {
	req := spec.Request()
	req.AccessibilityRequirements = topology
	resp, err := in.Controller.CreateVolume(in.Context(), req)
	return rig.Volume{Spec: spec, ID: resp.GetVolume().GetVolumeId(), Driver: in.Driver}, err
}

func (in *instance) tryCreateOn(spec rig.Spec, keys ...string) (rig.Volume, error) {
	return in.tryPlace(spec, &csi.TopologyRequirement{Requisite: on(keys...)})
}

// createOn makes a volume on a node through this instance, which its controller calls also go to.
func (in *instance) createOn(key string, spec rig.Spec) rig.Volume {
	in.t.Helper()
	v, err := in.tryCreateOn(spec, key)
	rig.Check(in.t, err)
	wantOn(in.t, v, key)
	return v
}

// via returns the volume with its calls sent to this instance.
func (in *instance) via(v rig.Volume) rig.Volume {
	v.Driver = in.Driver
	return v
}

func (in *instance) get(v rig.Volume) error {
	_, err := in.Controller.ControllerGetVolume(in.Context(), &csi.ControllerGetVolumeRequest{VolumeId: v.ID})
	return err
}

func (in *instance) tryList() error {
	_, err := in.Controller.ListVolumes(in.Context(), &csi.ListVolumesRequest{})
	return err
}

func nodeOf(v rig.Volume) string {
	_, key, _ := ident.Split(v.ID)
	return key
}

func wantOn(t testing.TB, v rig.Volume, key string) {
	t.Helper()
	if nodeOf(v) != key {
		t.Fatalf("volume %q is %s, want it on %s", v.Name, v.ID, key)
	}
}

func named(name string) rig.Spec { return rig.Spec{Name: name, Bytes: rig.MiB} }
