package cli_test

import (
	"os"
	"testing"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

func (n *node) wantNoWrites(path string) {
	n.t.Helper()
	if os.WriteFile(n.path(path), []byte("stray"), 0o600) == nil {
		n.t.Fatalf("%s was written while its volume was not mounted", path)
	}
}

func TestARevertKeepsPersistentMounts(t *testing.T) {
	sandbox.NeedRoot(t)
	n := startNode(t)
	n.create("notes", "--plugin", "image", "--size", "16MiB")
	n.ok("volume", "mount", "notes", "mnt/notes", "--persist")
	n.ok("volume", "mount", "notes", "mnt/look", "--persist", "--read-only")
	n.shell("echo old >mnt/notes/file")
	n.ok("snapshot", "create", "notes", "monday")
	n.shell("echo new >mnt/notes/file")

	// A workload that has a file open, or a mount that is not persistent, keeps the volume as it is.
	held, err := os.Open(n.path("mnt/look/file"))
	rig.Check(t, err)
	n.fails(exitConflict, "mnt/look", "volume", "revert", "notes", "monday")
	rig.Check(t, held.Close())
	n.ok("volume", "mount", "notes", "mnt/once")
	n.fails(exitConflict, "still mounted", "volume", "revert", "notes", "monday")
	n.wantMounts("look", "notes", "once")
	n.ok("volume", "unmount", "notes", "mnt/once")
	rig.WantFile(t, n.path("mnt/notes/file"), "new\n")

	n.ok("volume", "revert", "notes", "monday")
	rig.WantFile(t, n.path("mnt/notes/file"), "old\n")
	n.wantNoWrites("mnt/look/file")

	n.Arm("revert.exchanged", "kill")
	if n.run("volume", "revert", "notes", "monday").code == 0 {
		t.Fatal("the driver was not killed")
	}
	n.wantNoWrites("mnt/notes/file")
	n.boot(func() {})
	n.wantMounts("look", "notes")
	rig.WantFile(t, n.path("mnt/notes/file"), "old\n")
}

func TestABareMountPointTakesNoWrites(t *testing.T) {
	sandbox.NeedRoot(t)
	n := startNode(t)
	n.create("notes")
	n.create("raw", "--block", "--size", "4MiB")
	n.ok("volume", "mount", "notes", "mnt/notes", "--persist")
	n.ok("volume", "mount", "raw", "mnt/raw", "--persist")
	n.boot(func() {
		n.wantNoWrites("mnt/notes/file")
		n.wantNoWrites("mnt/raw")
		n.shell("chattr -i mnt/notes") // The mount point of an earlier release has no flag.
	})
	n.shell("echo data >mnt/notes/file; echo data >mnt/raw")

	contains(t, n.ok("volume", "unmount", "notes"), "persistent mount has ended", "chattr -i")
	n.wantNoWrites("mnt/notes/file")
	contains(t, n.ok("volume", "mount", "notes", "mnt/notes"), "only until the next reboot", "--persist")
	n.boot(func() {})
	n.wantNoWrites("mnt/notes/file")
}
