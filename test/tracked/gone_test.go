package tracked_test

import (
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/hostpath-csi/hostpath-csi/internal/api/admin/adminpb"
	"github.com/hostpath-csi/hostpath-csi/test/rig"
)

// takeAway moves the data of a snapshot, of any kind, to where its home does not look, until putBack is called.
func (v *volume) takeAway(home *rig.Node, snapshotID string) (putBack func()) {
	v.t.Helper()
	path := v.layerOf(home, snapshotID)
	if _, err := os.Stat(path); err != nil {
		path = filepath.Join(home.DiskDir, "snapshots", filepath.Base(path))
	}
	away := filepath.Join(home.DiskDir, "away")
	rig.Check(v.t, os.Rename(path, away))
	return func() { rig.Check(v.t, os.Rename(away, path)) }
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

func (v *volume) tryVerify() error {
	_, err := v.ChangeHomes(adminpb.ChangeHomesRequest_VERIFY, "")
	return err
}

// eachCloned runs a test on a volume with one standby, for each kind whose snapshots are not layers.
func eachCloned(t *testing.T, test func(t *testing.T, n []*rig.Node, v *volume)) {
	t.Parallel()
	for name, kind := range kinds {
		if kind.storage != rig.OnPlain {
			t.Run(name, func(t *testing.T) {
				n := prepare(t, 2, kind.storage).Start().Nodes
				test(t, n, create(t, kind.spec(1), n...))
			})
		}
	}
}

func TestDataThatIsPutBackOutlastsAFetchThatFails(t *testing.T) {
	eachCloned(t, func(t *testing.T, n []*rig.Node, v *volume) {
		id := v.history(1)[0]
		v.sync()
		putBack := v.takeAway(n[0], id)
		release := n[0].Hold("copy.cloned", v.tryVerify)
		putBack()
		n[1].Kill()
		_ = release() // It cannot verify the standby.
		v.wantSnapshots(n[0])
		wantNoParts(t, n[0])
	})
}

func TestDataThatIsPutBackOutlastsAFetchThatIsKilled(t *testing.T) {
	eachCloned(t, func(t *testing.T, n []*rig.Node, v *volume) {
		id := v.history(1)[0]
		v.sync()
		putBack := v.takeAway(n[0], id)
		release := n[0].Hold("copy.cloned", v.tryVerify)
		n[0].Kill()
		n[1].Kill()
		_ = release() // Its driver is gone.
		putBack()
		n[0].Start().AwaitReplay()
		v.wantSnapshots(n[0])
		wantNoParts(t, n[0])
	})
}

func TestSnapshotsThatCannotBeFetchedAgainStayReported(t *testing.T) {
	eachCloned(t, func(t *testing.T, n []*rig.Node, v *volume) {
		v.history(2)
		v.sync()
		dir := filepath.Join(n[0].DiskDir, "snapshots")
		rig.Check(t, os.Rename(dir, dir+".away"))
		for range 2 {
			if found := v.verify(); len(found) != 2 || slices.ContainsFunc(found, (*adminpb.Finding).GetRepaired) {
				t.Errorf("the verification has found %v, want two snapshots that are not repaired", found)
			}
		}
		n[1].Kill()
		rig.Check(t, os.Rename(dir+".away", dir))
		n[0].Restart()
		n[0].AwaitReplay()
		v.wantSnapshots(n[0])
	})
}

func TestACloneThatIsGoneComesBackFromALayer(t *testing.T) {
	n := start(t, 2, rig.OnPool)
	v := create(t, image(0, "disk", "pool"), n[0])
	id := v.history(1)[0]
	if clones, _ := filepath.Glob(filepath.Join(n[0].DiskDir, "snapshots", "*")); len(clones) != 1 {
		t.Fatalf("the pool has the snapshots %q, want one clone", clones)
	}
	v.homes(add, "n2")
	v.sync()
	v.takeAway(n[0], id)
	v.verify()
	n[1].Kill()
	n[0].Restart()
	v.wantSnapshots(n[0])
}
