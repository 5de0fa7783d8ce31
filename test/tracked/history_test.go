package tracked_test

import (
	"slices"
	"testing"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

// kinds are those of the volumes that can have a standby.
var kinds = map[string]struct {
	storage rig.Storage
	spec    func(int) rig.Spec
}{
	"tracked": {rig.OnPlain, func(standbys int) rig.Spec { return image(standbys) }},
	"raw block": {rig.OnPool, func(standbys int) rig.Spec {
		spec := image(standbys, "disk", "pool")
		spec.Block, spec.Bytes = true, 16*rig.MiB
		return spec
	}},
	"quota": {rig.OnBtrfs, func(standbys int) rig.Spec {
		spec := image(standbys, "plugin", "quota")
		delete(spec.Params, "thin")
		return spec
	}},
}

// eachKind runs a test for each kind of volume that can have standbys, on three nodes.
func eachKind(t *testing.T, test func(t *testing.T, fleet *rig.Fleet, spec func(standbys int) rig.Spec)) {
	t.Parallel()
	for name, kind := range kinds {
		t.Run(name, func(t *testing.T) { test(t, prepare(t, 3, kind.storage).Start(), kind.spec) })
	}
}

func TestSnapshotsOutliveTheNodeThatTookThem(t *testing.T) {
	eachKind(t, func(t *testing.T, fleet *rig.Fleet, spec func(int) rig.Spec) {
		n := fleet.Nodes
		v := create(t, spec(1), n[0], n[1])
		ids := v.history(3)
		v.sync()
		n[0].Kill()
		v.use(n[1])
		v.homes(promote, "n2")
		v.mountAndCheck()
		v.wantSnapshots(n[1])
		v.want("the restored snapshot", v.must(v.restore(n[1], ids[1])), v.taken[ids[1]])
		v.revert(ids[0])
		v.history(1)

		v.homes(remove, "n1")
		v.deleteSnapshot(ids[1])
		v.homes(add, "n3")
		v.sync()
		v.wantSnapshots(n[1], n[2])
		v.wantNoFindings()
	})
}

func TestAMoveTakesTheSnapshotsAlong(t *testing.T) {
	eachKind(t, func(t *testing.T, fleet *rig.Fleet, spec func(int) rig.Spec) {
		n := fleet.Nodes
		v := create(t, spec(0), n[0])
		ids := v.history(2)
		v.Unmount()
		v.homes(move, "n2")
		n[0].Kill() // A move is what comes before a node is retired.
		v.use(n[1])
		v.mountAndCheck()
		v.wantSnapshots(n[1])
		v.revert(ids[0])
	})
}

func TestTwoStandbysCatchUpWithWhatEachHasMissed(t *testing.T) {
	eachKind(t, func(t *testing.T, fleet *rig.Fleet, spec func(int) rig.Spec) {
		n := fleet.Nodes
		v := create(t, spec(2), n...)
		ids := v.history(2)
		v.sync()
		n[2].Kill()
		v.deleteSnapshot(ids[0])
		v.history(1)
		v.Unmount()
		v.use(n[1])
		v.mountAndCheck()
		v.history(1)
		fleet.Start()
		v.syncAgain()
		sandbox.Await(t, "no home has the deleted snapshot", func() bool {
			return !slices.ContainsFunc(n, func(node *rig.Node) bool { return slices.Contains(snapshotsOn(t, node), ids[0]) })
		})
		v.wantSnapshots(n...)
		v.wantNoFindings()
		v.Unmount()
		v.use(n[2])
		v.mountAndCheck()
	})
}

func TestADeposedPrimaryKeepsItsUnsentWritesAndSnapshots(t *testing.T) {
	n := start(t, 2, onExt4)
	v := create(t, image(1), n...)
	v.history(1)
	v.sync()
	sent := v.files.clone()
	n[1].Kill()
	v.write()
	v.snapshot()
	v.writeDurably()
	unsent := v.files
	cutPower(t, n[0])
	v.use(n[1].Start())
	v.homes(promote, "n2")
	v.files = sent
	v.mountAndCheck()
	v.history(1)

	n[0].Start()
	v.syncAgain()
	kept := slices.DeleteFunc(snapshotsOn(t, n[0]), func(id string) bool { return v.taken[id] != nil })
	if len(kept) != 1 {
		t.Fatalf("the old primary has kept %q", kept)
	}
	v.taken[kept[0]] = unsent
	v.awaitSnapshots(n[1])
	v.wantEverywhere(n...)
}
