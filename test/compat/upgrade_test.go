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
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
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
				// The release bound a plugin's own mount at the staging path, which the kubelet would never unstage.
				if v.Name == "tmpfs" || v.Name == "loopfs" {
					if shown := sandbox.Run(t, "ls", "-A", v.Staging()); shown != "" {
						t.Errorf("the stage of %s still shows %q", v.Name, shown)
					}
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

func TestAnUpgradeSurvivesAKillAtEveryStepOfItsMigration(t *testing.T) {
	for _, point := range []string{"migrate.keep.before", "migrate.keep.after", "durable.replace", "migrate.write.after"} {
		t.Run(point, func(t *testing.T) {
			t.Parallel()
			d := newNode(t, releasedBinary(t)).Start()
			volumes := []rig.Volume{fill(t, d.Create(kinds[0])), fill(t, d.Create(kinds[2]))}
			d.Stop()
			d.Binary = rig.Binary()
			if d.Arm(point, "kill"); d.TryStart() {
				t.Fatal("the driver was not killed")
			}
			d.Start()
			for _, v := range volumes {
				wantData(t, v, v.Name)
				remove(t, v)
			}
			if kept, err := state.Read(d.DataDir + "/state.db.format1"); err != nil || kept.Header.Format != 1 || len(kept.Volumes) != len(volumes) {
				t.Errorf("the file for going back holds %+v, %v", kept, err)
			}
		})
	}
}

// This is the way back that docs/operations.md gives.
func TestGoingBackToTheReleaseKeepsWhatWasDoneSince(t *testing.T) {
	t.Parallel()
	d := newNode(t, releasedBinary(t)).Start()
	kept, deleted := fill(t, d.Create(kinds[0])), fill(t, d.Create(kinds[2]))
	d.Stop()
	d.Binary = rig.Binary()
	d.Start()
	remove(t, deleted)
	added := fill(t, d.Create(rig.Spec{Name: "added"}))
	listed := d.List()
	d.Stop()

	if d.Binary = releasedBinary(t); d.TryStart() {
		t.Fatal("the release has opened a state of a newer format")
	}
	d.Run("state", "restore", d.DataDir+"/state.db.format1")
	for _, binary := range []string{releasedBinary(t), rig.Binary()} {
		d.Binary = binary
		if got := d.Start().List(); !slices.Equal(got, listed) {
			t.Fatalf("the volumes are %q, and were %q", got, listed)
		}
		wantData(t, kept, kept.Name)
		wantData(t, added, added.Name)
		d.Stop()
	}
}

func TestGoingBackToTheReleaseKeepsPoolsAndDeletedVolumes(t *testing.T) {
	t.Parallel()
	d := newNode(t, releasedBinary(t)).Start()
	d.Stop()
	d.Binary, d.Args = rig.Binary(), []string{"--keep-deleted", "1h"}
	pool := d.AddPool("pool", "400Mi")
	d.Start()
	pooled := fill(t, d.Create(rig.Spec{Name: "pooled", Bytes: 32 * rig.MiB, Params: rig.Params{"plugin": "image", "disk": "pool"}}))
	deleted := fill(t, d.Create(rig.Spec{Name: "deleted"}))
	pooled.Unmount()
	deleted.Unmount()
	rig.Check(t, deleted.Delete())
	d.Stop()

	d.Binary, d.Args = releasedBinary(t), []string{"--disk", "pool=" + pool}
	d.Run("state", "restore", d.DataDir+"/state.db.format1", "--disk", "pool="+pool)
	d.Start()
	wantData(t, pooled, "pooled")
	wantData(t, deleted, "deleted")
}
