package tracked_test

import (
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/hostpath-csi/hostpath-csi/internal/api/admin/adminpb"
	"github.com/hostpath-csi/hostpath-csi/test/rig"
)

// takeAway moves the data of a snapshot, of any kind, to where its home does not look.
func (v *volume) takeAway(home *rig.Node, snapshotID string) {
	v.t.Helper()
	path := v.layerOf(home, snapshotID)
	if _, err := os.Stat(path); err != nil {
		path = filepath.Join(home.DiskDir, "snapshots", filepath.Base(path))
	}
	rig.Check(v.t, os.Rename(path, filepath.Join(home.DiskDir, "away")))
}

func TestVerifyBringsBackASnapshotWhoseDataIsGone(t *testing.T) {
	eachKind(t, func(t *testing.T, fleet *rig.Fleet, spec func(int) rig.Spec) {
		n := fleet.Nodes
		v := create(t, spec(1), n[0], n[1])
		ids := v.history(2)
		v.sync()
		for i, home := range n[:2] {
			// The home may also find out by itself, and be quicker than the verification.
			v.takeAway(home, ids[i])
			if found := v.verify(); slices.ContainsFunc(found, func(f *adminpb.Finding) bool { return !f.GetRepaired() }) {
				t.Fatalf("the verification has found %v, want all repaired", found)
			}
			v.wantSnapshots(n[0], n[1])
		}
		v.wantNoFindings()
	})
}

func TestASnapshotThatCouldNotBeFetchedAgainIsNotCalledRepaired(t *testing.T) {
	eachKind(t, func(t *testing.T, fleet *rig.Fleet, spec func(int) rig.Spec) {
		n := fleet.Nodes
		v := create(t, spec(1), n[0], n[1])
		ids := v.history(1)
		v.sync()
		n[0].Arm("copy.intent.before", "error")
		v.takeAway(n[0], ids[0])
		found := v.verify()
		_, absence := os.Stat(v.layerOf(n[0], ids[0]))
		if isBack := absence == nil; slices.ContainsFunc(found, func(f *adminpb.Finding) bool { return f.GetRepaired() != isBack }) {
			t.Errorf("the verification has found %v, though it is %t that the snapshot is back", found, isBack)
		}
		n[0].Disarm("copy.intent.before")
		v.awaitSnapshots(n[0])
		v.wantSnapshots(n[0], n[1])
	})
}
