package tenants

import (
	"strings"
	"testing"

	"google.golang.org/grpc/codes"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
)

func TestACopyHasItsSourcesOwnerUntilItIsGivenAway(t *testing.T) {
	n := newNomad(t, withoutIdentity)
	nodes := n.start(2, rig.OnPlain)
	own := n.create("shop", nodes[0], data).write()
	snapshot, err := own.Snapshot("monday", nil)
	rig.Check(t, err)
	n.wantGiftNeeded(nodes, rig.Spec{Name: "clone", FromVolume: own.ID})
	n.wantGiftNeeded(nodes, rig.Spec{Name: "restore", FromSnapshot: snapshot})
}

// wantGiftNeeded makes a copy on each node for another namespace, which can mount it only once it is given to it.
func (n *nomad) wantGiftNeeded(nodes []*rig.Node, spec rig.Spec) {
	name := spec.Name
	for _, node := range nodes {
		spec.Name, spec.Bytes = name+"-on-"+node.NodeID, data.Bytes
		copied := n.create("analytics", node, spec)
		copied.wantNoMount()
		nodes[0].Run("volume", "give", spec.Name, "analytics")
		copied.wantData()
	}
}

func TestASnapshotThatNomadDeletesIsKept(t *testing.T) {
	n := newNomad(t, withPolicy)
	nodes := n.start(2, rig.OnPlain)
	entry, home := nodes[0], nodes[1]
	own := n.create("shop", home, data).write()
	snapshot, err := own.Snapshot("monday", nil)
	rig.Check(t, err)
	rig.Check(t, entry.DeleteSnapshot(snapshot))
	if kept := home.Entries("snapshots"); len(kept) != 1 {
		t.Fatalf("the node has the snapshots %q", kept)
	}
	restore := rig.Spec{Name: "restored", Bytes: data.Bytes, FromSnapshot: snapshot}
	_, err = entry.TryCreate(restore)
	rig.WantError(t, err, codes.NotFound, "snapshot undelete")
	if listed, deleted := entry.Run("snapshot", "list"), entry.Run("snapshot", "list", "--deleted"); strings.Contains(listed, snapshot) || !strings.Contains(deleted, snapshot) {
		t.Errorf("the snapshots are\n%s\nand the deleted ones\n%s", listed, deleted)
	}

	second, err := own.Snapshot("monday", nil)
	rig.Check(t, err)
	rig.WantRefusal(t, entry.Driver, "snapshot undelete monday", 4, "--as")
	entry.Run("snapshot", "undelete", "monday", "--as", "old")
	n.create("shop", home, restore).wantData()

	// The command line's delete is for good, also on another node.
	entry.Run("snapshot", "delete", "old")
	rig.Check(t, entry.DeleteSnapshot(second))
	entry.Run("snapshot", "purge", "monday")
	if left := home.Entries("snapshots"); len(left) > 0 {
		t.Errorf("the node is left with %q", left)
	}
}
