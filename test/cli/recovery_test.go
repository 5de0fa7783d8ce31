package cli_test

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

func operationsPage(t *testing.T) string { return read(t, rig.Source("docs/operations.md")) }

// follow runs the first block of commands under a heading of the operations page.
func (n *node) follow(t *testing.T, heading string) string {
	t.Helper()
	_, section, _ := strings.Cut(operationsPage(t), "# "+heading+"\n")
	section, _, _ = strings.Cut(section, "\n##")
	_, commands, _ := strings.Cut(section, "```sh\n")
	commands, _, found := strings.Cut(commands, "```")
	if !found {
		t.Fatalf("the page has no commands under %q", heading)
	}
	return n.shell(commands)
}

var losses = map[string]func(path string) error{
	"deleted":   os.Remove,
	"emptied":   func(path string) error { return os.Truncate(path, 0) },
	"cut short": func(path string) error { return os.Truncate(path, 5000) },
	"garbled":   func(path string) error { return os.WriteFile(path, []byte(strings.Repeat("noise", 20000)), 0o600) },
}

func (n *node) loseState(lose func(string) error) {
	n.t.Helper()
	n.Kill()
	sandbox.Release(n.Dir)
	rig.Check(n.t, lose(filepath.Join(n.DataDir, "state.db")))
	if n.TryStart() {
		n.t.Fatal("the driver started without its state")
	}
	n.fails(exitFailed, "state rebuild", "state", "check")
	n.fails(exitFailed, "state rebuild", "doctor")
}

func TestRecoveryPageBringsDataBackUnderTheSameID(t *testing.T) {
	for name, lose := range losses {
		t.Run(name, func(t *testing.T) {
			n := newNode(t)
			n.Env = []string{"HOSTPATH_CSI_DISK=second=" + n.path("second")}
			n.Plugin("plain", rig.Script("", ""))
			n.Start()
			made := []volume{
				n.fill("notes", "notes", "--size", "3GiB"),
				n.fill("other", "other", "--param", "disk=second"),
				n.fill("plugged", "plugged", "--plugin", "plain"),
			}
			n.ok("snapshot", "create", "notes", "first")
			n.loseState(lose)

			n.follow(t, "Rebuild the state")
			n.Start()
			n.follow(t, "After a recovery")
			if got := n.volumes(); !slices.Equal(got, made) {
				t.Errorf("came back as %+v, were %+v", got, made)
			}
			for _, v := range made {
				n.holds(v.ID, v.Name)
			}
			n.create("restored", "--from", "first")
			n.holds("restored", "notes")
		})
	}
}

func TestRebuildFindsAnImageThatIsNotInTheLog(t *testing.T) {
	sandbox.NeedRoot(t)
	n := startNode(t)
	made := n.fill("db", "rows", "--plugin", "image", "--size", "32MiB")
	n.ok("volume", "unmount", "db")
	rig.Check(t, os.RemoveAll(filepath.Join(n.DataDir, "labels")))
	n.loseState(os.Remove)
	contains(t, n.follow(t, "Rebuild the state"), "has no label")
	n.Start()
	n.fails(exitConflict, "volume accept", "volume", "mount", made.ID, "peek")
	n.ok("volume", "accept", made.ID)
	n.holds(made.ID, "rows")
}

func TestOldBackupLosesNoNewerVolume(t *testing.T) {
	n := startNode(t)
	old := n.fill("old", "old")
	n.create("deleted")
	n.follow(t, "Back up the state")
	n.follow(t, "Back up the state")
	newer := n.fill("newer", "newer")
	n.ok("volume", "delete", "deleted")
	n.loseState(losses["garbled"])

	contains(t, n.follow(t, "Restore the state"), "kept as")
	n.Start()
	if got := n.volumes(); !slices.Equal(got, []volume{newer, old}) {
		t.Errorf("came back as %+v", got)
	}
	n.holds(old.ID, "old")
	n.holds(newer.ID, "newer")
}

func TestRecoveryRefusesWhatWouldDoHarm(t *testing.T) {
	n, other := startNode(t), startNode(t)
	made := n.fill("notes", "mine")
	other.ok("state", "backup", n.path("foreign"))
	n.ok("state", "backup", "good")
	write(t, n.path("cut"), read(t, n.path("good"))[:5000])
	n.fails(exitConflict, "stop it first", "state", "restore", "good")
	n.fails(exitFailed, "damaged", "state", "check", "cut")

	n.Stop()
	before := read(t, filepath.Join(n.DataDir, "state.db"))
	n.fails(exitFailed, "damaged", "state", "restore", "cut")
	n.fails(exitFailed, "absent", "state", "restore", "absent")
	n.fails(exitFailed, "does not belong", "state", "restore", "foreign")
	n.fails(exitFailed, "--node-id n1", "state", "rebuild", "--node-id", "n2")
	n.fails(exitFailed, "no driver has used", "state", "rebuild", "--data-dir", n.path("typo"))
	if read(t, filepath.Join(n.DataDir, "state.db")) != before {
		t.Error("a refused recovery changed the state")
	}
	n.Start()
	n.holds(made.ID, "mine")
}

func TestOperationsPageExportsAndImportsAVolumeInUse(t *testing.T) {
	n := startNode(t)
	n.fill("notes", "hello")
	n.follow(t, "Export a volume")
	n.follow(t, "Import a volume")
	n.holds("notes-restored", "hello")
	if left := n.volumes(); len(left) != 2 || n.ok("snapshot", "list", "--json") != "[]\n" {
		t.Errorf("the export left something behind: %+v", left)
	}
}
