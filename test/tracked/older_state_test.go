package tracked_test

import (
	"context"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

// A snapshot has one ID on all homes, so a node that leaves and returns makes a second copy where it had the first.
// These tests give such a node a state that speaks of the first.

func stateBackup(n *rig.Node) string { return filepath.Join(n.Dir, "state.backup") }

// withPool adds a node's pool to a command, if it has one.
func withPool(n *rig.Node, args ...string) []string {
	if i := slices.Index(n.Args, "--pool"); i >= 0 {
		return append(args, n.Args[i:i+2]...)
	}
	return args
}

// putBacks are the ways in which a stopped node gets the state of its backup.
var putBacks = map[string]func(*testing.T, *rig.Node){
	"restored": func(t *testing.T, n *rig.Node) {
		t.Helper()
		rig.Check(t, os.Remove(filepath.Join(n.DataDir, "state.db")))
		n.Run(withPool(n, "state", "restore", stateBackup(n))...)
	},
	"copied by hand": func(t *testing.T, n *rig.Node) {
		t.Helper()
		sandbox.Run(t, "cp", stateBackup(n), filepath.Join(n.DataDir, "state.db"))
	},
}

func awaitNoSnapshots(t *testing.T, n *rig.Node) {
	t.Helper()
	patiently.Await(t, n.NodeID+" has dropped its copies", func() bool {
		files, _ := filepath.Glob(filepath.Join(n.DiskDir, "snapshots", "*"))
		layers, _ := filepath.Glob(filepath.Join(n.DiskDir, "layers", "*"))
		return len(snapshotsOn(t, n))+len(files)+len(layers) == 0
	})
}

func wantNoParts(t *testing.T, n *rig.Node) {
	t.Helper()
	patiently.Await(t, n.NodeID+" has no half copy of a snapshot", func() bool {
		parts, _ := filepath.Glob(filepath.Join(n.DiskDir, "snapshots", "*.*"))
		return len(parts) == 0
	})
}

func TestAHalfCopyOfASnapshotIsNeverTakenForWhole(t *testing.T) {
	t.Parallel()
	for name, putBack := range putBacks {
		t.Run(name, func(t *testing.T) {
			eachKind(t, func(t *testing.T, fleet *rig.Fleet, spec func(int) rig.Spec) {
				n := fleet.Nodes
				v := create(t, spec(1), n[0], n[1])
				v.history(2)
				v.sync()
				n[1].Run("state", "backup", stateBackup(n[1]))
				v.homes(remove, "n2")
				awaitNoSnapshots(t, n[1])

				n[1].Arm("copy.cloned", "kill")
				n[1].Arm("layer.written", "kill")
				added := make(chan struct{})
				go func() {
					defer close(added)
					_, _ = v.ChangeHomes(add, "n2") // It may end before the kill or after.
				}()
				patiently.Await(t, "n2 has died in a copy", func() bool { return !n[1].Running() })
				n[1].Disarm("copy.cloned")
				n[1].Disarm("layer.written")
				putBack(t, n[1])
				n[1].Start()
				<-added

				v.syncAgain()
				v.verify()
				v.wantSnapshots(n[0], n[1])
				v.wantNoFindings()
				wantNoParts(t, n[1])
			})
		})
	}
}

func TestAnOlderStateDoesNotRemoveASnapshotThatHasComeBack(t *testing.T) {
	t.Parallel()
	for name, putBack := range putBacks {
		t.Run(name, func(t *testing.T) {
			eachKind(t, func(t *testing.T, fleet *rig.Fleet, spec func(int) rig.Spec) {
				n := fleet.Nodes
				v := create(t, spec(1), n[0], n[1])
				v.history(1)
				v.sync()
				release := n[1].Hold("snapshot.delete.data", func() error { _, err := v.ChangeHomes(remove, "n2"); return err })
				n[1].Run("state", "backup", stateBackup(n[1]))
				rig.Check(t, release())
				awaitNoSnapshots(t, n[1])

				v.Unmount()
				v.homes(move, "n2")
				awaitNoSnapshots(t, n[0])
				n[1].Kill()
				putBack(t, n[1])
				v.use(n[1].Start())
				v.mountAndCheck()
				v.wantSnapshots(n[1])
			})
		})
	}
}

func TestAFailedFetchLeavesACopyThatAnOlderStateDoesNotKnow(t *testing.T) {
	eachCloned(t, func(t *testing.T, n []*rig.Node, v *volume) {
		v.sync()
		n[1].Run("state", "backup", stateBackup(n[1]))
		v.history(1)
		v.sync()
		n[1].Kill()
		putBacks["copied by hand"](t, n[1])
		passed := n[1].Trace()
		n[1].Arm("copy.cloned", "hold")
		n[1].Start()
		patiently.Await(t, "n2 has begun to fetch the snapshot", func() bool {
			ctx, cancel := context.WithTimeout(t.Context(), time.Second)
			defer cancel()
			_ = v.trySync(ctx) // It waits for the fetch.
			return slices.Contains(passed(), "copy.cloned")
		})
		n[0].Kill()
		n[1].Disarm("copy.cloned")
		wantNoParts(t, n[1])

		n[1].Stop()
		n[1].Run(withPool(n[1], "state", "rebuild")...)
		v.wantSnapshots(n[1].Start())
	})
}
