package tenants

import (
	"regexp"
	"strings"
	"testing"

	"google.golang.org/grpc/codes"

	"github.com/hostpath-csi/hostpath-csi/internal/sandbox"
	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/rig/restic"
)

func TestACopyHasItsSourcesOwnerUntilItIsGivenAway(t *testing.T) {
	n := newNomad(t, withoutIdentity)
	nodes := n.start(2, rig.OnPlain, restic.InDirectory(t, sandbox.Dir(t)).Prepare().Flags()...)
	own := n.create("shop", nodes[0], data).write()
	snapshot, err := own.Snapshot("monday", nil)
	rig.Check(t, err)
	backup := regexp.MustCompile(`backup-[0-9a-f]{16}`).FindString(nodes[0].Run("backup", "create", "data"))
	for _, node := range nodes {
		for _, spec := range []rig.Spec{{Name: "clone", FromVolume: own.ID}, {Name: "restore", FromSnapshot: snapshot}, {Name: "from-backup", FromSnapshot: backup}} {
			spec.Name, spec.Bytes = spec.Name+"-on-"+node.NodeID, data.Bytes
			copied := n.create("analytics", node, spec)
			copied.wantNoMount()
			nodes[0].Run("volume", "give", spec.Name, "analytics")
			copied.wantData()
		}
	}
}

// The backup records no owner, and its volume is on another node than its restore.
func TestABackupFromBeforeTheFirstStageHasItsVolumesOwner(t *testing.T) {
	n := newNomad(t, withoutIdentity)
	nodes := n.start(2, rig.OnPlain, restic.InDirectory(t, sandbox.Dir(t)).Prepare().Flags()...)
	own := n.create("shop", nodes[0], data)
	backup := regexp.MustCompile(`backup-[0-9a-f]{16}`).FindString(nodes[0].Run("backup", "create", "data"))
	own.write()
	n.create("analytics", nodes[1], rig.Spec{Name: "copy", Bytes: data.Bytes, FromSnapshot: backup}).wantNoMount()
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
