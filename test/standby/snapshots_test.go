package standby_test

import (
	"slices"
	"testing"

	"github.com/hostpath-csi/hostpath-csi/internal/api/admin/adminpb"
	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

// snapshotsOn returns the IDs of a node's snapshots.
func snapshotsOn(t *testing.T, n *rig.Node) (ids []string) {
	t.Helper()
	page, err := n.Admin().ListSnapshots(n.Context(), &adminpb.ListRequest{})
	rig.Check(t, err)
	for _, s := range page.GetSnapshots() {
		ids = append(ids, s.GetId())
	}
	return ids
}

func TestScheduledSnapshotsStayAndExpireByOneRetention(t *testing.T) {
	for name, leave := range map[string]func(*testing.T, rig.Volume){
		"a handover": func(*testing.T, rig.Volume) {},
		"a move":     func(t *testing.T, v rig.Volume) { change(t, v, move, "n2") },
		"a removal":  func(t *testing.T, v rig.Volume) { v.WantStored("history"); change(t, v, remove, "n1") },
	} {
		t.Run(name, func(t *testing.T) {
			n := start(t, 2, rig.OnXFS)
			v := n[0].CreateOn(image(1), "n1")
			v.Store("history")
			rig.Check(t, v.Schedule("2s=500"))
			sandbox.Await(t, "it has two snapshots", func() bool { return len(snapshotsOn(t, n[0])) >= 2 })
			taken := snapshotsOn(t, n[0])

			v = v.On(n[1])
			leave(t, v)
			v.WantStored("history")
			sandbox.Await(t, "n2 has taken two", func() bool { return len(snapshotsOn(t, n[1])) >= 2 })
			for _, id := range taken {
				if !slices.Contains(v.Snapshots(), id) {
					t.Fatalf("%s has gone before its time", id)
				}
			}
			n[0].CreateOn(rig.Spec{Name: "restored", FromSnapshot: taken[0]}, "n1").WantStored("history")

			rig.Check(t, v.Schedule("2s=2"))
			sandbox.Await(t, "those on n1 expire", func() bool { return len(snapshotsOn(t, n[0])) == 0 })
		})
	}
}

func TestScheduledSnapshotsThatAMoveHasLeftGoWithTheirVolume(t *testing.T) {
	n := start(t, 2, rig.OnXFS)
	v := n[0].CreateOn(image(0, "snapshot-schedule", "2s=500"), "n1")
	sandbox.Await(t, "it has a snapshot", func() bool { return len(snapshotsOn(t, n[0])) > 0 })
	change(t, v, move, "n2")
	if len(snapshotsOn(t, n[0])) == 0 {
		t.Fatal("the move has deleted them")
	}
	rig.Check(t, v.Delete())
	sandbox.Await(t, "they are gone", func() bool { return len(snapshotsOn(t, n[0])) == 0 })
}
