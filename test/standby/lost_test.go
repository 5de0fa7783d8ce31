package standby_test

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc/codes"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

// These tests have a disk that is lost, older or full. Each leaves by the very command that the driver advises.

func poolFile(n *rig.Node) string { return filepath.Join(n.DataDir, "pools", "pool.img") }

// losePool restarts a node with an empty pool.
func losePool(t *testing.T, n *rig.Node) {
	t.Helper()
	n.ReleasePools(n.DataDir)
	rig.Check(t, os.Remove(poolFile(n)))
	rig.Write(t, filepath.Join(n.DataDir, "pools", "pool.lost"), "")
	n.Start()
}

// savePool copies a node's pool, and returns a function that restarts the node with that copy.
func savePool(t *testing.T, n *rig.Node) (putBack func()) {
	t.Helper()
	saved := filepath.Join(sandbox.Dir(t), "pool.img")
	n.ReleasePools(n.DataDir)
	sandbox.Run(t, "cp", "--sparse=always", poolFile(n), saved)
	n.Start()
	return func() {
		n.ReleasePools(n.DataDir)
		rig.Check(t, os.Remove(poolFile(n)))
		sandbox.Run(t, "cp", "--sparse=always", saved, poolFile(n))
		n.Start()
	}
}

// loseBeforeFirstCopy returns a volume whose standby n2 has joined, and whose primary n1 is off.
func loseBeforeFirstCopy(t *testing.T, n []*rig.Node) rig.Volume {
	t.Helper()
	n[0].Arm("peer-send-chunk", "hold")
	v := n[0].CreateOn(image(1), "n1")
	switchOff(n[0])
	n[0].Disarm("peer-send-chunk")
	return v.On(n[1])
}

func TestALostPoolLeadsToTheStandbyAndNotToADelete(t *testing.T) {
	n := start(t, 2, rig.OnPool)
	v := n[0].CreateOn(image(1, "disk", "pool"), "n1")
	v.Store("the last copy")
	change(t, v, doSync, "")
	n[1].Kill()
	n[1].Run("state", "check", "--pool", "pool=1Gi") // A standby has no storage but its moment, and is whole.
	losePool(t, n[0])

	rig.WantError(t, v.Delete(), codes.FailedPrecondition, "last copy", "volume standby remove "+v.ID+" n2")
	n[1].Start()
	sandbox.Await(t, "n1 reaches n2", func() bool { return n[0].Reaches() == 2 })
	rig.WantError(t, v.Delete(), codes.FailedPrecondition, "volume promote "+v.ID+" n2")
	_, err := v.ChangeHomes(remove, "n2")
	rig.WantError(t, err, codes.FailedPrecondition, "volume promote "+v.ID+" n2")
	advice := n[0].AwaitOutput("status", "DataGone")
	if strings.Contains(advice, "delete the volume") {
		t.Fatalf("status says: %s", advice)
	}
	n[0].Follow(advice, "volume promote")
	v.On(n[1]).WantStored("the last copy")
	v.WantStored("the last copy")
}

func TestAnOlderPoolDoesNotOverwriteTheStandby(t *testing.T) {
	n := start(t, 2, rig.OnPool)
	v := n[0].CreateOn(image(1, "disk", "pool"), "n1")
	v.Store("monday")
	change(t, v, doSync, "")
	putBack := savePool(t, n[0])
	v.Store("tuesday")
	change(t, v, doSync, "")
	putBack()

	err := stageWithin(v, 5*time.Second)
	rig.WantError(t, err, codes.Unavailable, "earlier time")
	n[1].AwaitOutput("status", "PrimarySilent")
	n[0].Follow(err.Error(), "volume promote")
	v.WantStored("tuesday")
	kept := divergences(t, n[0])
	if len(kept) != 1 {
		t.Fatalf("it has kept %q", kept)
	}
	n[0].CreateOn(rig.Spec{Name: "rescued", FromSnapshot: kept[0]}, "n1").WantStored("monday")
}

func TestAStandbyWithAnOlderPoolTellsItsRealAge(t *testing.T) {
	n := start(t, 2, rig.OnPool)
	v := n[0].CreateOn(image(1, "disk", "pool"), "n1")
	v.Store("monday")
	change(t, v, doSync, "")
	putBack := savePool(t, n[1])
	written := time.Now()
	v.Store("tuesday")
	change(t, v, doSync, "")
	switchOff(n[0])
	putBack()
	if asOf := ownAsOf(t, n[1], v); asOf == 0 || asOf > written.UnixMilli() {
		t.Fatalf("its copy is as of %d, and lacks a write of %d", asOf, written.UnixMilli())
	}
	change(t, v.On(n[1]), promote, "n2")
	v.On(n[1]).WantStored("monday")
}

// ownAsOf returns the time up to which a standby says that it has every write.
func ownAsOf(t *testing.T, n *rig.Node, v rig.Volume) int64 {
	t.Helper()
	for _, home := range on(t, n, v).GetHomes() {
		if home.GetNode() == n.NodeID {
			return home.GetAsOf()
		}
	}
	return 0
}

func TestAVolumeThatWasLostBeforeItsFirstCopyCanBeDeleted(t *testing.T) {
	for name, returns := range map[string]bool{"its node is back with a new disk": true, "its node is gone": false} {
		t.Run(name, func(t *testing.T) {
			n := start(t, 2, rig.OnXFS)
			v := loseBeforeFirstCopy(t, n)
			if returns {
				rig.Check(t, os.RemoveAll(n[0].DataDir))
				n[0].Start()
				sandbox.Await(t, "n2 reaches n1", func() bool { return n[1].Reaches() == 2 })
			} else {
				n[1].Follow(n[1].Refusal("volume", "delete", v.ID), "node forget")
			}
			n[1].Follow(n[1].Refusal("volume", "promote", v.ID, "n2"), "volume delete")
			awaitNothing(t, n[1], v)
		})
	}
}

func TestAFullStandbyIsNotHandedTheVolume(t *testing.T) {
	n := start(t, 2, rig.OnXFS)
	v := n[0].CreateOn(image(1), "n1")
	v.Store("stays")
	change(t, v, doSync, "")
	filler := sandbox.LeaveFree(t, n[1].Disk, 8*rig.MiB)
	n[1].AwaitOutput("status", "DiskFull")

	n[0].Restart()
	if role := on(t, n[0], v).GetRole(); role != "primary" {
		t.Fatalf("after a restart it is the %s", role)
	}
	if err := v.On(n[1]).Stage(); err == nil {
		t.Fatal("it has been handed to a full disk")
	}
	n[0].AwaitOutput("status", "StandbyUnfit")
	v.WantStored("stays")
	rig.Check(t, os.Remove(filler))
	sandbox.Await(t, "the standby takes it", func() bool { return v.On(n[1]).Stage() == nil })
	v.On(n[1]).WantStored("stays")
}

func TestAHandoverThatItsTargetCannotTakeUpIsUndoneByAPromotion(t *testing.T) {
	n := start(t, 2, rig.OnXFS)
	v := n[0].CreateOn(image(1), "n1")
	v.Store("handed")
	volumes := filepath.Join(n[1].DiskDir, "volumes")
	sandbox.Run(t, "chattr", "+i", volumes)
	defer sandbox.Run(t, "chattr", "-i", volumes)
	if err := v.On(n[1]).Stage(); err == nil {
		t.Fatal("it has been mounted without its storage")
	}
	n[0].AwaitOutput("status", "StandbyUnfit")
	err := stageWithin(v, 5*time.Second)
	rig.WantError(t, err, codes.Unavailable, "failed to take")
	n[0].Follow(err.Error(), "volume promote")
	v.WantStored("handed")
	wantNoDivergence(t, n...)
}

func TestAMountOnANodeWithoutACopyNamesTheCopyAndTheCommand(t *testing.T) {
	n := start(t, 3, rig.OnXFS)
	v := n[0].CreateOn(image(1, "standby-nodes", "n3"), "n1")
	v.Store("on n3")
	change(t, v, doSync, "")
	n[0].Kill()
	rig.Check(t, os.RemoveAll(n[0].DataDir))
	n[0].Start()

	err := v.Stage()
	rig.WantError(t, err, codes.NotFound, `is on node "n3"`)
	n[0].Follow(err.Error(), "volume promote")
	change(t, v, remove, "n1")
	err = v.On(n[1]).Stage()
	rig.WantError(t, err, codes.Unavailable, `is on node "n3"`)
	n[1].Follow(err.Error(), "volume standby add")
	v.On(n[1]).WantStored("on n3")
	n[0].Follow(v.Stage().Error(), "volume move")
	v.WantStored("on n3")
}
