//go:build e2e

package compat

import (
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"

	"github.com/hostpath-csi/hostpath-csi/internal/sandbox"
	"github.com/hostpath-csi/hostpath-csi/test/rig"
)

func TestWhatTheReleaseStoredOpensWhole(t *testing.T) {
	loseState := func(t *testing.T, d *rig.Driver) { rig.Check(t, os.Remove(filepath.Join(d.DataDir, "state.db"))) }
	for name, whileStopped := range map[string]func(*testing.T, *rig.Driver){
		"upgrade": func(*testing.T, *rig.Driver) {},
		"rebuild": func(t *testing.T, d *rig.Driver) {
			loseState(t, d)
			d.Run("state", "rebuild")
		},
		"restore": func(t *testing.T, d *rig.Driver) {
			loseState(t, d)
			d.Run("state", "restore", d.Dir+"/backup")
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			d := newNode(t, releasedBinary(t))
			volumes, snapshots := useEveryKind(t, d)
			d.Run("state", "backup", d.Dir+"/backup")
			volumes = append(volumes, fill(t, d.Create(rig.Spec{Name: "after-the-backup"})))
			listed := d.List()
			d.Stop()

			d.Binary = rig.Binary()
			whileStopped(t, d)
			d.Start()
			if got := d.List(); !slices.Equal(got, listed) {
				t.Fatalf("the volumes are %q, and were %q", got, listed)
			}
			d.AwaitReplay()
			for _, v := range volumes {
				// The release staged directories by a mount, which the kubelet would never take off some of them.
				if isDirectory := !v.Block && v.Filesystem == ""; isDirectory != (len(sandbox.Mounts(v.Staging())) == 0) {
					t.Errorf("the stage of %s has the mounts %q", v.Name, sandbox.Mounts(v.Staging()))
				}
				rig.WantError(t, v.Delete(), codes.FailedPrecondition)
				wantData(t, v, v.Name)
				v.Unmount()
				wantData(t, v, v.Name)
			}
			for i, id := range snapshots {
				spec := kinds[i]
				spec.Name, spec.FromSnapshot = "restored", id
				restored := d.Create(spec)
				wantData(t, restored, kinds[i].Name)
				remove(t, restored)
				rig.Check(t, d.DeleteSnapshot(id))
			}
			for _, v := range volumes {
				if v.Unmount(); v.Name != "static" {
					rig.Check(t, v.Delete())
				}
			}
			if left := slices.Concat(d.Entries("volumes"), d.Entries("snapshots")); len(left) > 0 {
				t.Errorf("the deletes left %q", left)
			}
			rig.WantFile(t, d.Dir+"/borrowed/registered/file", "registered")
		})
	}
}

// useEveryKind starts a driver, and leaves a volume of every kind mounted. The snapshots are in the order of kinds.
func useEveryKind(t *testing.T, d *rig.Driver) (volumes []rig.Volume, snapshots []string) {
	t.Helper()
	borrowed := d.Dir + "/borrowed"
	for _, name := range []string{"registered", "static"} {
		rig.Check(t, os.MkdirAll(filepath.Join(borrowed, name), 0o755))
	}
	d.Args = []string{"--allow-path", borrowed, "--static", "static=" + borrowed + "/static"}
	d.Start()
	for _, spec := range kinds {
		v := fill(t, d.Create(spec))
		volumes, snapshots = append(volumes, v), append(snapshots, snapshot(t, v))
	}
	static := rig.Volume{ID: "static@" + d.NodeID, Driver: d, Spec: rig.Spec{Name: "static", Mode: csi.VolumeCapability_AccessMode_MULTI_NODE_MULTI_WRITER}}
	registered := d.Create(rig.Spec{Name: "registered", Params: rig.Params{"path": borrowed + "/registered"}})
	return append(volumes, fill(t, static), fill(t, registered)), snapshots
}
