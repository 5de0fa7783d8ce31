//go:build e2e

package tenants

import (
	"regexp"
	"testing"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/rig/restic"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

func TestARestoredBackupHasItsVolumesOwnerUntilItIsGivenAway(t *testing.T) {
	n := newNomad(t, withoutIdentity)
	nodes := n.start(2, rig.OnPlain, restic.InDirectory(t, sandbox.Dir(t)).Prepare().Flags()...)
	n.create("shop", nodes[0], data).write()
	backup := regexp.MustCompile(`backup-[0-9a-f]{16}`).FindString(nodes[0].Run("backup", "create", "data"))
	n.wantGiftNeeded(nodes, rig.Spec{Name: "from-backup", FromSnapshot: backup})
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
