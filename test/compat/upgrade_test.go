//go:build e2e

package compat

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"

	"github.com/hostpath-csi/hostpath-csi/pkg/state"
	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

func TestWhatAReleaseStoredOpensWhole(t *testing.T) { eachFormat(t, testStoredOpensWhole) }

func testStoredOpensWhole(t *testing.T, _ int, binary string) {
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
			d := newNode(t, binary)
			volumes, snapshots := useEveryKind(t, d, func() { d.Start() })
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
				// The first release bound a plugin's own mount at the staging path, which the kubelet would never unstage.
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
			wantEveryKindRestorable(t, d, snapshots)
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
func useEveryKind(t *testing.T, d *rig.Driver, start func()) (volumes []rig.Volume, snapshots []string) {
	t.Helper()
	borrowed := d.Dir + "/borrowed"
	for _, name := range []string{"registered", "static"} {
		rig.Check(t, os.MkdirAll(filepath.Join(borrowed, name), 0o755))
	}
	d.Args = append(d.Args, "--allow-path", borrowed, "--static", "static="+borrowed+"/static")
	start()
	for _, spec := range kinds {
		v := fill(t, d.CreateOn(spec, d.NodeID))
		volumes, snapshots = append(volumes, v), append(snapshots, snapshot(t, v))
	}
	static := rig.Volume{ID: "static@" + d.NodeID, Driver: d, Spec: rig.Spec{Name: "static", Mode: csi.VolumeCapability_AccessMode_MULTI_NODE_MULTI_WRITER}}
	registered := d.CreateOn(rig.Spec{Name: "registered", Params: rig.Params{"path": borrowed + "/registered"}}, d.NodeID)
	return append(volumes, fill(t, static), fill(t, registered)), snapshots
}

// wantEveryKindRestorable checks the content of the snapshots of useEveryKind, and deletes them.
func wantEveryKindRestorable(t *testing.T, d *rig.Driver, snapshots []string) {
	t.Helper()
	for i, id := range snapshots {
		spec := kinds[i]
		spec.Name, spec.FromSnapshot = "restored", id
		restored := d.CreateOn(spec, d.NodeID)
		wantData(t, restored, kinds[i].Name)
		remove(t, restored)
		rig.Check(t, d.DeleteSnapshot(id))
	}
}

// keptState returns the copy of the state that a migration from a format leaves.
func keptState(d *rig.Driver, format int) string {
	return fmt.Sprint(d.DataDir, "/state.db.format", format)
}

func TestAnUpgradeSurvivesAKillAtEveryStepOfItsMigration(t *testing.T) {
	eachFormat(t, testKilledMigration)
}

func testKilledMigration(t *testing.T, format int, binary string) {
	for _, point := range []string{"migrate.keep.before", "migrate.keep.after", "durable.replace", "migrate.write.after"} {
		t.Run(point, func(t *testing.T) {
			t.Parallel()
			d := newNode(t, binary).Start()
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
			if kept, err := state.Read(keptState(d, format)); err != nil || kept.Header.Format != format || len(kept.Volumes) != len(volumes) {
				t.Errorf("the file for going back holds %+v, %v", kept, err)
			}
		})
	}
}

func TestTheReleaseRefusesAnUpgradedNodeAndHarmsNothing(t *testing.T) {
	t.Parallel()
	d := newNode(t, releasedBinary(t)).Start()
	kept := fill(t, d.Create(kinds[2]))
	d.Stop()
	d.Binary = rig.Binary()
	added := fill(t, d.Start().Create(rig.Spec{Name: "added"}))
	d.Stop()

	if d.Binary = releasedBinary(t); d.TryStart() {
		t.Fatal("the release has opened a state of a newer format")
	}
	rig.WantRefusal(t, d, "state restore "+keptState(d, 2), 1, "later release", "nothing was changed")
	d.Binary = rig.Binary()
	d.Start()
	wantData(t, kept, kept.Name)
	wantData(t, added, added.Name)
}

func TestGoingBackToFormat1KeepsWhatWasDoneSince(t *testing.T) {
	t.Parallel()
	old := format1Binary(t)
	d := newNode(t, old).Start()
	kept, deleted := fill(t, d.Create(kinds[0])), fill(t, d.Create(kinds[2]))
	d.Stop()
	d.Binary = rig.Binary()
	d.Start()
	remove(t, deleted)
	added := fill(t, d.Create(rig.Spec{Name: "added"}))
	listed := d.List()
	d.Stop()

	if d.Binary = old; d.TryStart() {
		t.Fatal("the release has opened a state of a newer format")
	}
	d.Run("state", "restore", keptState(d, 1))
	for _, binary := range []string{old, rig.Binary()} {
		d.Binary = binary
		if got := d.Start().List(); !slices.Equal(got, listed) {
			t.Fatalf("the volumes are %q, and were %q", got, listed)
		}
		wantData(t, kept, kept.Name)
		wantData(t, added, added.Name)
		d.Stop()
	}
}

func TestGoingBackToFormat1KeepsPoolsAndDeletedVolumes(t *testing.T) {
	t.Parallel()
	d := newNode(t, format1Binary(t)).Start()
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

	d.Binary, d.Args = format1Binary(t), []string{"--disk", "pool=" + pool}
	d.Run("state", "restore", keptState(d, 1), "--disk", "pool="+pool)
	d.Start()
	wantData(t, pooled, "pooled")
	wantData(t, deleted, "deleted")
}
