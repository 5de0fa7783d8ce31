//go:build e2e

package compat

import (
	"slices"
	"strings"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"

	"github.com/hostpath-csi/hostpath-csi/internal/volume/ident"
	"github.com/hostpath-csi/hostpath-csi/test/rig"
)

// createOn asks one node for a volume on another, and returns it with its calls sent to the node that was asked.
func createOn(t *testing.T, asked, owner *rig.Driver, spec rig.Spec) rig.Volume {
	t.Helper()
	req := spec.Request()
	req.AccessibilityRequirements = &csi.TopologyRequirement{Requisite: []*csi.Topology{{Segments: map[string]string{ident.TopologyKey: owner.NodeID}}}}
	resp, err := asked.Controller.CreateVolume(asked.Context(), req)
	rig.Check(t, err)
	v := rig.Volume{Spec: spec, ID: resp.GetVolume().GetVolumeId(), Driver: asked}
	if ident.Node(v.ID) != owner.NodeID {
		t.Fatalf("volume %s is %s, want it on %s", v.Name, v.ID, owner.NodeID)
	}
	return v
}

func via(d *rig.Driver, v rig.Volume) rig.Volume {
	v.Driver = d
	return v
}

func TestAnOldNodeAndANewOneWorkTogether(t *testing.T) {
	t.Parallel()
	old, current := newNode(t, format1Binary(t)), newNode(t, rig.Binary())
	old.NodeID, current.NodeID = "old", "new"
	rig.Write(t, old.Dir+"/secret", old.Run("secret"))
	// The tests have a network to themselves, so these ports are free.
	for d, address := range map[*rig.Driver]string{old: "127.0.0.1:7001", current: "127.0.0.1:7002"} {
		d.Args = []string{"--peer-listen", address, "--peers", "127.0.0.1:7001,127.0.0.1:7002", "--peer-secret-file", old.Dir + "/secret"}
		d.Start()
	}
	for _, pair := range [][2]*rig.Driver{{old, current}, {current, old}} {
		asked, owner := pair[0], pair[1]
		for _, spec := range kinds {
			v := createOn(t, asked, owner, spec)
			fill(t, via(owner, v))
			if !slices.Contains(asked.List(), v.ID) || v.Problems() != "" {
				t.Errorf("node %s does not list %s as healthy", asked.NodeID, v.ID)
			}
			fromSnapshot, fromVolume := spec, spec
			fromSnapshot.Name, fromSnapshot.FromSnapshot = "restored", snapshot(t, v)
			fromVolume.Name, fromVolume.FromVolume = "cloned", v.ID
			for _, copied := range []rig.Spec{fromSnapshot, fromVolume} {
				made := createOn(t, asked, asked, copied)
				wantData(t, made, spec.Name)
				remove(t, made)
			}
			if spec.Name == "raw" {
				_, err := v.Expand(2 * spec.Bytes)
				if rig.Check(t, err); v.Size() != 2*spec.Bytes {
					t.Errorf("the expanded volume has %d bytes", v.Size())
				}
			}
			via(owner, v).Unmount()
			rig.Check(t, asked.DeleteSnapshot(fromSnapshot.FromSnapshot))
			rig.Check(t, v.Delete())
		}

		source := fill(t, via(owner, createOn(t, asked, owner, kinds[0])))
		asked.Run("volume", "export", source.Name, asked.Dir+"/archive.tar")
		asked.Run("volume", "import", "imported", asked.Dir+"/archive.tar", "--node", owner.NodeID)
		owner.Run("volume", "mount", "imported", owner.Dir+"/imported")
		rig.WantFile(t, owner.Dir+"/imported/file", source.Name)
		owner.Run("volume", "unmount", "imported")
		source.Unmount()
		asked.Run("volume", "delete", source.Name, "imported")
		asked.Run("doctor")
	}

	// The release doesn't say whether it holds anything, so it is missed in any case.
	v := createOn(t, current, old, kinds[0])
	wantNoUndoing(t, v)
	old.Stop()
	current.Stop()
	current.Args = append(current.Args, "--peers", "127.0.0.1:7002")
	current.Start()
	if out, err := current.TryRun("volume", "list"); err == nil || !strings.Contains(out, "old: it is missing") {
		t.Errorf("without the old node: %v\n%s", err, out)
	}
	current.Run("node", "forget", "old")
	rig.Check(t, v.Delete())
}

// wantNoUndoing wants each call that an old node lacks to say so, and to leave its volume alone.
func wantNoUndoing(t *testing.T, v rig.Volume) {
	t.Helper()
	d, id := v.Driver, snapshot(t, v)
	for words, says := range map[string]string{
		"volume modify " + v.Name + " --param snapshot-schedule=daily=1": "upgrade", "volume revert " + v.Name + " " + id: "upgrade",
		"snapshot group g " + v.Name: "upgrade", "volume purge " + v.Name: "no deleted volume", "snapshot delete --group " + id: "no group snapshot",
	} {
		if out, err := d.TryRun(strings.Fields(words)...); err == nil || !strings.Contains(out, says) {
			t.Errorf("%s: %v\n%s", words, err, out)
		}
	}
	if out := d.Run("volume", "list", "--deleted"); strings.Contains(out, v.ID) || len(v.Snapshots()) != 1 {
		t.Errorf("it has the snapshots %q, and the deleted volumes are:\n%s", v.Snapshots(), out)
	}
}
