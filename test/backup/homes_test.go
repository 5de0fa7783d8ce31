//go:build e2e

package backup

import (
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/hostpath-csi/hostpath-csi/internal/api/admin/adminpb"
	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

func startPair(t *testing.T, storage rig.Storage, args ...string) (*rig.Fleet, *rig.Node, *rig.Node) {
	t.Helper()
	t.Parallel()
	sandbox.NeedTools(t, "restic")
	fleet := rig.StartFleet(t, 2, storage, append(newRepository(t).Flags(), args...)...)
	return fleet, fleet.Nodes[0], fleet.Nodes[1]
}

// awaitOutranked waits until a node has given up its copy of a volume, and checks what it has kept of that.
func awaitOutranked(t *testing.T, n *rig.Node, v rig.Volume, text string) {
	t.Helper()
	sandbox.Await(t, n.NodeID+" has given up its copy", func() bool {
		page, err := n.Admin().ListVolumes(n.Context(), &adminpb.ListRequest{Standbys: true})
		return err == nil && !slices.ContainsFunc(page.GetVolumes(), func(found *adminpb.Volume) bool { return found.GetId() == v.ID })
	})
	page, err := n.Admin().ListSnapshots(n.Context(), &adminpb.ListRequest{})
	if err != nil || len(page.GetSnapshots()) != 1 {
		t.Fatalf("it has kept %v: %v", page, err)
	}
	n.CreateOn(rig.Spec{Name: "rescued", FromSnapshot: page.GetSnapshots()[0].GetId()}, n.NodeID).WantStored(text)
}

func TestARestoredVolumeOutranksAStandbyThatWasDown(t *testing.T) {
	for name, isBackupOlder := range map[string]bool{"the backup knows the standby": false, "the backup is from before it": true} {
		t.Run(name, func(t *testing.T) {
			_, n1, n2 := startPair(t, rig.OnXFS)
			v := n1.CreateOn(image("db"), "n1").Store("backed up")
			var b listed
			if isBackupOlder {
				b = backUp(t, n1.Driver, v.ID)
			}
			if n1.Run("volume", "standby", "add", v.ID, "n2"); !isBackupOlder {
				b = backUp(t, n1.Driver, v.ID)
			}
			v.Store("deleted")
			n1.Run("volume", "sync", v.ID)
			n2.Kill()
			rig.Check(t, v.Delete())
			n1.Run("backup", "restore", b.ID, "--same-id")

			n2.Start()
			n2.Refusal("volume", "promote", v.ID, "n2")
			awaitOutranked(t, n2, v, "deleted")
			v.WantStored("backed up")
		})
	}
}

func TestARestoredVolumeOutranksTheOriginalOnAForgottenNode(t *testing.T) {
	_, n1, n2 := startPair(t, rig.OnPlain)
	v := n1.CreateOn(spec("notes"), "n1").Store("backed up")
	b := backUp(t, n1.Driver, v.ID)
	v.Store("later")
	n1.Kill()
	n2.Run("node", "forget", "n1")
	n2.Run("backup", "restore", b.ID, "--same-id", "--node", "n2")
	v.On(n2).Store("restored, and in use")

	n1.Start()
	awaitOutranked(t, n1, v, "later")
	v.On(n2).WantStored("restored, and in use")
}

func TestAStandbyWithoutACopyDoesNotBlockARestore(t *testing.T) {
	for _, target := range []string{"n1", "n2"} {
		t.Run("on "+target, func(t *testing.T) {
			fleet, n1, n2 := startPair(t, rig.OnXFS)
			v := n1.CreateOn(image("db"), "n1").Store("backed up")
			b := backUp(t, n1.Driver, v.ID)
			release := n1.Hold("peer-send-chunk", func() error { _, err := v.ChangeHomes(adminpb.ChangeHomesRequest_ADD_STANDBY, "n2"); return err })
			n1.Kill()
			if release() == nil {
				t.Fatal("the first copy has outlived its primary")
			}
			rig.Check(t, os.RemoveAll(n1.DataDir))
			fleet.Start()

			advice := n2.Refusal("volume", "promote", v.ID, "n2")
			fleet.Named(target).Follow(strings.Replace(advice, "BACKUP", b.ID+" --node "+target, 1), "backup restore")
			v.On(fleet.Named(target)).WantStored("backed up")
		})
	}
}

func TestTheOldCopyOfAMoveBlocksOnlyTheRestoreOfAnEarlierBackup(t *testing.T) {
	fleet, n1, n2 := startPair(t, rig.OnPlain, "--keep-deleted", "1h")
	v := n2.CreateOn(spec("notes"), "n2").Store("early")
	early := backUp(t, n2.Driver, v.ID)
	v.Store("moved")
	n2.Run("volume", "move", v.ID, "n1")
	v = v.On(n1).Store("late")
	late := backUp(t, n1.Driver, v.ID)
	n1.Kill()
	rig.Check(t, os.RemoveAll(n1.DataDir))
	fleet.Start()

	if refusal := n1.Refusal("backup", "restore", early.ID, "--same-id", "--node", "n1"); !strings.Contains(refusal, "volume undelete") {
		t.Errorf("the refusal does not lead to the newer copy: %s", refusal)
	}
	if refusal := n2.Refusal("backup", "restore", late.ID, "--same-id", "--node", "n2"); !strings.Contains(refusal, "older than the backup") {
		t.Errorf("the refusal on the old copy's node: %s", refusal)
	}
	n1.Run("backup", "restore", "--all")
	v.WantStored("late")
}
