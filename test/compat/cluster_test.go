//go:build e2e

package compat

import (
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"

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

// untilUpgraded is in every error about a node of another version, whichever of the two nodes reports it.
const untilUpgraded = "is upgraded"

// pair starts a cluster of the nodes "old", which runs a binary, and "new".
func pair(t *testing.T, binary string) (old, current *rig.Driver) {
	old, current = newNode(t, binary), newNode(t, rig.Binary())
	old.NodeID, current.NodeID = "old", "new"
	rig.Write(t, old.Dir+"/secret", old.Run("secret"))
	addresses := []string{rig.FreeAddress(t), rig.FreeAddress(t)}
	for i, d := range []*rig.Driver{old, current} {
		d.Args = []string{"--peer-listen", addresses[i], "--peers", strings.Join(addresses, ","), "--peer-secret-file", old.Dir + "/secret"}
		d.Start()
	}
	return old, current
}

func TestAnOldNodeAndANewOneWaitForTheUpgrade(t *testing.T) {
	eachFormat(t, func(t *testing.T, _ int, binary string) {
		old, current := pair(t, binary)
		var volumes []rig.Volume
		for _, both := range [][2]*rig.Driver{{old, current}, {current, old}} {
			asked, owner := both[0], both[1]
			v := fill(t, createOn(t, owner, owner, rig.Spec{Name: "on-" + owner.NodeID}))
			id := snapshot(t, v)
			v.Unmount()
			volumes = append(volumes, v)

			_, sameName := asked.TryCreate(v.Spec)
			_, clone := asked.TryCreateOn(rig.Spec{Name: "clone", FromVolume: v.ID}, asked.NodeID)
			for _, err := range []error{sameName, clone, via(asked, v).Delete(), asked.DeleteSnapshot(id)} {
				rig.WantError(t, err, codes.Unavailable, untilUpgraded)
			}
			if out, _ := asked.TryRun("node", "list"); !strings.Contains(out, untilUpgraded) {
				t.Errorf("node %s lists:\n%s", asked.NodeID, out)
			}
			wantData(t, v, v.Name)
			v.Unmount()
		}
		for _, command := range []string{"status", "node forget old", "node evacuate old", "volume export " + volumes[1].ID + " " + current.Dir + "/archive.tar"} {
			if out := current.Refusal(strings.Fields(command)...); !strings.Contains(out, "until it is upgraded") || strings.Contains(out, "gone for good") {
				t.Errorf("%s:\n%s", command, out)
			}
		}

		upgradeNode(old)
		for _, v := range volumes {
			wantData(t, v, v.Name)
			v.Unmount()
			if found := current.Create(v.Spec); found.ID != v.ID || len(via(current, v).Snapshots()) != 1 {
				t.Errorf("the name of %s leads to %s, or its snapshot is gone", v.ID, found.ID)
			}
		}
	})
}

// An old node cannot say whether it holds anything, so it is missed in any case.
func TestAnOldNodeThatIsNoLongerDiscoveredIsMissing(t *testing.T) {
	t.Parallel()
	old, current := pair(t, releasedBinary(t))
	_, _ = current.TryRun("node", "list") // It meets the old node here at the latest.
	v := via(current, createOn(t, old, old, kinds[0]))
	old.Stop()
	current.Stop()
	current.Args = append(current.Args, "--peers", current.Args[1])
	current.Start()
	if out := current.Refusal("volume", "list"); !strings.Contains(out, "old: it is missing") {
		t.Errorf("without the old node:\n%s", out)
	}
	current.Run("node", "forget", "old")
	rig.Check(t, v.Delete())
}

func TestACommandLineAndADriverOfDifferentVersionsSaySo(t *testing.T) {
	eachFormat(t, func(t *testing.T, _ int, binary string) {
		for driver, command := range map[string]string{binary: rig.Binary(), rig.Binary(): binary} {
			d := newNode(t, driver).Start()
			v := fill(t, d.Create(kinds[0]))
			v.Unmount()
			d.Run("volume", "export", v.Name, d.Dir+"/archive.tar")
			d.Binary = command
			for _, args := range [][]string{
				{"volume", "list"}, {"node", "list"}, {"volume", "delete", v.Name},
				{"volume", "import", "imported", d.Dir + "/archive.tar"}, {"volume", "export", v.ID, d.Dir + "/out"}, {"state", "backup", d.Dir + "/out"},
			} {
				if out := d.Refusal(args...); !strings.Contains(out, "use the driver's own binary") {
					t.Errorf("%s %q:\n%s", command, args, out)
				}
			}
			if _, err := os.Stat(d.Dir + "/out"); err == nil || !slices.Equal(d.List(), []string{v.ID}) {
				t.Errorf("%s has left a file, or the volumes %q", command, d.List())
			}
		}
	})
}

func TestAnUpgradedNodeAndANewOneWorkTogether(t *testing.T) {
	t.Parallel()
	old, current := pair(t, format1Binary(t))
	upgradeNode(old)
	for _, both := range [][2]*rig.Driver{{old, current}, {current, old}} {
		asked, owner := both[0], both[1]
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
}
