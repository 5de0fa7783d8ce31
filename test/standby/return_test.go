package standby_test

import (
	"path/filepath"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc/codes"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

// In these tests a node returns that has missed something.

// outliveStandby returns a volume that has gone on to n2 alone, while its first standby n3 was down. Its first primary
// is gone for good.
func outliveStandby(t *testing.T, n []*rig.Node) rig.Volume {
	t.Helper()
	v := n[0].CreateOn(image(1, "standby-nodes", "n3"), "n1")
	v.Store("old")
	change(t, v, doSync, "")
	n[2].Kill()
	change(t, v, add, "n2")
	change(t, v, remove, "n3")
	switchOff(n[0])
	v = v.On(n[1])
	change(t, v, promote, "n2")
	change(t, v, remove, "n1")
	n[1].Run("node", "forget", "n1")
	return v
}

func TestARemovedStandbyFindsTheNewPrimaryAndLeaves(t *testing.T) {
	n := start(t, 3, rig.OnXFS)
	v := outliveStandby(t, n)
	file := filepath.Join(v.Mount(), "file")
	rig.Write(t, file, "new")
	n[2].Start()
	if _, err := v.ChangeHomes(promote, "n3"); err == nil {
		t.Fatal("it has been promoted while the primary answers")
	}
	awaitNothing(t, n[2], v)
	rig.WantFile(t, file, "new")
	wantNoDivergence(t, n[1], n[2])
}

func TestTwoPrimariesThatShareNoHomeFindEachOther(t *testing.T) {
	n := start(t, 3, rig.OnXFS)
	v := outliveStandby(t, n)
	rig.Write(t, filepath.Join(v.Mount(), "file"), "on n2")
	n[1].Kill() // Its workload goes on.
	n[2].Start()
	change(t, v.On(n[2]), promote, "n3")
	v.On(n[2]).Store("on n3")

	n[1].Start()
	n[2].AwaitOutput("status", "still mounted")
	v.Unmount()
	awaitNothing(t, n[1], v)
	n[1].CreateOn(rig.Spec{Name: "rescued", FromSnapshot: divergences(t, n[1])[0]}, "n2").WantStored("on n2")
	v.On(n[2]).WantStored("on n3")
}

func TestADeletedVolumeStaysDeletedWhenItsOldPrimaryReturns(t *testing.T) {
	for name, hasUnsent := range map[string]bool{"with all sent": false, "with unsent writes": true} {
		t.Run(name, func(t *testing.T) {
			n := start(t, 2, rig.OnXFS)
			v := n[0].CreateOn(image(1), "n1")
			v.Store("old")
			if change(t, v, doSync, ""); hasUnsent {
				rig.Write(t, filepath.Join(v.Mount(), "file"), "unsent")
			}
			switchOff(n[0])
			change(t, v.On(n[1]), promote, "n2")
			rig.Check(t, v.On(n[1]).Delete())

			n[0].Start()
			if again := n[0].CreateOn(v.Spec, "n1"); again.ID == v.ID {
				t.Fatal("a new volume of its name is the deleted one")
			}
			awaitNothing(t, n[0], v)
			awaitNothing(t, n[1], v)
			if hasUnsent {
				n[0].CreateOn(rig.Spec{Name: "rescued", FromSnapshot: divergences(t, n[0])[0]}, "n1").WantStored("unsent")
				n[1].Follow(n[1].AwaitOutput("status", "HistoryDiverged"), "snapshot delete")
			}
			wantNoDivergence(t, n...)
		})
	}
}

func TestACopyThatWasLeftBehindIsNotShownAsFresh(t *testing.T) {
	n := start(t, 2, rig.OnXFS)
	v := n[0].CreateOn(image(1), "n1")
	file := filepath.Join(v.Mount(), "file")
	change(t, v, doSync, "")
	rig.Write(t, file, "unsent")
	switchOff(n[0])
	change(t, v.On(n[1]), promote, "n2")
	written := time.Now()
	v.On(n[1]).Store("new")

	n[1].Arm("peer-send-chunk", "hold")
	n[0].Start()
	sandbox.Await(t, "n1 is a standby", func() bool { return len(divergences(t, n[0])) == 1 && on(t, n[0], v).GetRole() == "standby" })
	switchOff(n[1])
	if asOf := ownAsOf(t, n[0], v); asOf >= written.UnixMilli() {
		t.Fatalf("its copy is as of %d, and lacks a write of %d", asOf, written.UnixMilli())
	}
	err := stageWithin(v, 5*time.Second)
	rig.WantError(t, err, codes.Unavailable, "old history")
	n[0].Follow(err.Error(), "volume promote")
	v.WantStored("unsent")
}

func TestAPromotedStandbyGrowsToTheSizeThatItHasMissed(t *testing.T) {
	n := start(t, 2, rig.OnXFS)
	v := n[0].CreateOn(image(1), "n1")
	v.Store("grown")
	change(t, v, doSync, "")
	n[1].Kill()
	_, err := v.Expand(128 * rig.MiB)
	rig.Check(t, err)
	switchOff(n[0])
	n[1].Start()
	v = v.On(n[1])
	change(t, v, promote, "n2")
	n[0].Start()
	sandbox.Await(t, "it has its size", func() bool { return on(t, n[1], v).GetBytes() == 128*rig.MiB })
	v.WantStored("grown")
}

func TestWritesLeftOnANodeThatIsNoHomeAnyMoreAreReported(t *testing.T) {
	n := start(t, 3, rig.OnXFS)
	v := n[0].CreateOn(image(1, "standby-nodes", "n2,n3"), "n1")
	file := filepath.Join(v.Mount(), "file")
	heir := change(t, v, doSync, "").GetHomes()[1].GetNode()
	rig.Write(t, file, "unsent")
	switchOff(n[0])
	v = v.On(n[1])
	change(t, v, promote, heir)
	n[1].Run("node", "forget", "n1")
	n[1].Run("node", "evacuate", "n1")

	n[0].Start()
	awaitNothing(t, n[0], v)
	sandbox.Await(t, "the volume reports them", func() bool { return v.Problems() == "HistoryDiverged" })
	if report := n[0].Refusal("doctor"); !strings.Contains(report, "HistoryDiverged") {
		t.Fatalf("doctor says:\n%s", report)
	}
	n[1].Follow(n[1].AwaitOutput("status", "HistoryDiverged"), "snapshot delete")
	sandbox.Await(t, "the problem is over", func() bool { return v.Problems() == "" })
}

func TestAnEvacuationKeepsAStandbyUntilTheNextHasItsCopy(t *testing.T) {
	n := start(t, 4, rig.OnXFS)
	v := n[0].CreateOn(image(2), "n1", "n2", "n3")
	v.Store("thrice")
	change(t, v, doSync, "")
	release := n[3].Hold("replica.applied", func() error { _, err := n[0].TryRun("node", "evacuate", "n3"); return err })
	if role := on(t, n[2], v).GetRole(); role != "standby" {
		t.Errorf("before its successor has a copy, n3 has the role %q", role)
	}
	rig.Check(t, release())
	wantTopology(t, v, "n1", "n2", "n4")
}
