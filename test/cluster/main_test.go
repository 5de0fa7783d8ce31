// Package cluster_test runs several instances of the real binary on loopback addresses.
package cluster_test

import (
	"flag"
	"os"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"

	"github.com/hostpath-csi/hostpath-csi/internal/volume/ident"
	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/rig/sanity"
)

func TestMain(m *testing.M) {
	// These tests mostly wait for the driver's time-outs. Ginkgo refuses the flag, but csi-sanity's
	// process is started without arguments.
	if len(os.Args) > 1 {
		_ = flag.Set("test.parallel", "8")
	}
	sanity.Main(m)
}

// newFleet makes the test parallel, and returns a fleet without nodes.
func newFleet(t *testing.T) *rig.Fleet {
	t.Parallel()
	return rig.NewFleet(t)
}

func get(in *rig.Node, v rig.Volume) error {
	_, err := in.Controller.ControllerGetVolume(in.Context(), &csi.ControllerGetVolumeRequest{VolumeId: v.ID})
	return err
}

func tryList(in *rig.Node) error {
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
