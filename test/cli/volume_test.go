package cli_test

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

func TestVolumeLifeByName(t *testing.T) {
	n := startNode(t)
	made := n.create("notes", "--size", "1.5gb", "--param", "mode=0750")
	if made.Bytes < 15e8 || made.Bytes > 15e8+1<<20 || made.Plugin != "mkdir" {
		t.Errorf("made %+v", made)
	}
	if again := n.create("notes", "--size", "1.5gb", "--param", "mode=0750"); again.ID != made.ID {
		t.Errorf("a repeated create made %s beside %s", again.ID, made.ID)
	}
	n.fails(exitConflict, "notes", "volume", "create", "notes", "--param", "mode=0700")

	n.ok("volume", "mount", "notes", "mnt")
	n.ok("volume", "mount", made.ID, "mnt")
	write(t, n.path("mnt/note"), "hello")
	n.ok("volume", "mount", "notes", "look", "--read-only")
	if read(t, n.path("look/note")) != "hello" || os.WriteFile(n.path("look/other"), nil, 0o600) == nil {
		t.Error("the read-only mount does not show the data, or takes writes")
	}
	contains(t, n.ok("volume", "inspect", "notes"), n.path("mnt"), n.path("look"), "mode=0750", "advisory")
	contains(t, n.ok("volume", "expand", "notes", "--size", "2 GiB"), "2,147,483,648 bytes")
	contains(t, n.ok("volume", "expand", "notes", "--size", "1GiB"), "never shrink")

	n.fails(exitConflict, "mounted", "volume", "delete", "notes")
	n.fails(exitConflict, "several mounts", "volume", "unmount", "notes")
	n.fails(exitNotFound, "not mounted at", "volume", "unmount", "notes", "elsewhere")
	n.ok("volume", "unmount", "notes", "look")
	n.ok("volume", "unmount", "notes")
	n.ok("volume", "delete", "notes")
	n.fails(exitNotFound, "no volume", "volume", "inspect", "notes")
	n.holdsNothing()
}

func TestUnmountLeavesTheUsersOwnDirectory(t *testing.T) {
	n := startNode(t)
	n.create("notes")
	rig.Check(t, os.Mkdir(n.path("mine"), 0o751))
	rig.Check(t, os.Symlink("mine", n.path("link")))
	before, err := os.Stat(n.path("mine"))
	rig.Check(t, err)
	n.ok("volume", "mount", "notes", "link")
	n.ok("volume", "unmount", "notes", "link")
	if after, err := os.Stat(n.path("mine")); err != nil || !os.SameFile(before, after) || after.Mode() != before.Mode() {
		t.Errorf("the directory was %v and is %v: %v", before, after, err)
	}
}

func TestMountHidesNothing(t *testing.T) {
	n := startNode(t)
	n.create("notes")
	write(t, n.path("home/thesis"), "years of work")
	n.fails(exitConflict, "not empty", "volume", "mount", "notes", "home")
	n.fails(exitConflict, "not empty", "volume", "mount", "notes", "home/thesis")
}

func TestWorkloadsMountMustBeNamedToBeUnmounted(t *testing.T) {
	n := startNode(t)
	n.create("notes")
	target := n.path("pods/p/volumes/kubernetes.io~csi/v/mount")
	rig.Check(t, os.MkdirAll(filepath.Dir(target), 0o755))
	n.ok("volume", "mount", "notes", target)
	n.fails(exitConflict, "workload", "volume", "unmount", "notes")
	n.ok("volume", "unmount", "notes", target)
}

func TestDeleteTakesOnlyWhatWasNamedExactly(t *testing.T) {
	n := startNode(t)
	notes, twin := n.create("notes"), n.create("notes2")
	for _, near := range []string{"note", "NOTES", "notes ", "notes*", notes.ID[:8], notes.ID[:36]} {
		n.fails(exitNotFound, "no volume", "volume", "delete", near)
	}
	n.fails(exitInvalid, "empty", "volume", "delete", "")
	n.fails(exitNotFound, "absent", "volume", "delete", "notes", "absent")
	n.fails(exitInvalid, "belongs to node", "volume", "delete", notes.ID, "--node", "other")
	n.fails(exitInvalid, "form of an ID", "volume", "create", notes.ID)

	// An orchestrator may choose any name, even another volume's ID.
	impostor := n.Create(rig.Spec{Name: notes.ID}).ID
	n.ok("volume", "delete", notes.ID)
	n.fails(exitNotFound, "no volume", "volume", "delete", notes.ID)
	if left := n.volumes(); len(left) != 2 {
		t.Errorf("left %+v, want %s and %s", left, twin.ID, impostor)
	}
}

func TestNamesAndErrorsCannotControlTheTerminal(t *testing.T) {
	n := newNode(t)
	n.Plugin("loud", rig.Script(`printf 'bad\033[2J\233 news\n' >&2; exit 1`, ""))
	n.Start()
	id := n.Create(rig.Spec{Name: "$(reboot)\u202e\r\tgnp.exe"}).ID
	n.ok("volume", "mount", id, "m\x1b]0;title\a")
	for _, args := range [][]string{
		{"volume", "list"}, {"volume", "list", "--json"}, {"volume", "inspect", id}, {"volume", "delete", id}, {"volume", "unmount", id},
		{"volume", "create", "v", "--plugin", "loud"}, {"volume", "inspect", "\x1b[2J"}, {"volume", "--\x1b[2J"},
		{"__complete", "volume", "delete", ""},
	} {
		result := n.run(args...)
		if text := result.stdout + result.stderr; strings.ContainsAny(text, "\x1b\a\r\t\u202e\u009b") || strings.Contains(text, "\x9b") {
			t.Errorf("%q wrote %q", args, text)
		}
	}
	if offered := n.ok("__complete", "volume", "delete", ""); strings.Contains(offered, "reboot") || !strings.Contains(offered, id) {
		t.Errorf("completion must give the shell this volume's ID and not its name: %q", offered)
	}
}

func TestCompletionOffersNames(t *testing.T) {
	n := startNode(t)
	n.create("notes")
	n.create("photos")
	n.ok("snapshot", "create", "notes", "nightly")
	for want, args := range map[string][]string{
		"notes\n:4\n":          {"volume", "mount", "n"},
		"nightly\nnotes\n:4\n": {"volume", "create", "v", "--from", "n"},
		"mkdir\n:4\n":          {"volume", "create", "v", "--plugin", "mk"},
	} {
		if got := n.ok(append([]string{"__complete"}, args...)...); got != want {
			t.Errorf("%q offered %q, want %q", args, got, want)
		}
	}
}

func TestMistakesAreNamedAndHaveTheirExitCode(t *testing.T) {
	n := newNode(t)
	n.fails(exitUnavailable, "hostpath-csi serve", "volume", "list")
	n.Start()
	n.fails(exitInvalid, "did you mean list", "volume", "lisst")
	n.fails(exitInvalid, "DIR is missing", "volume", "mount", "notes")
	n.fails(exitInvalid, "unexpected argument", "volume", "create", "a", "1GiB")
	n.fails(exitInvalid, "without commas", "volume", "create", "a", "--size", "1,5G")
	n.fails(exitInvalid, "UTF-8", "volume", "create", "a\xff")
	n.fails(exitInvalid, "KEY=VALUE", "volume", "create", "a", "--param", "mode")
	n.fails(exitInvalid, "twice", "volume", "create", "a", "--plugin", "mkdir", "--param", "plugin=image")
	n.fails(exitInvalid, "colour", "volume", "create", "a", "--param", "colour=red")
	n.fails(exitInvalid, "nosuch", "volume", "create", "a", "--plugin", "nosuch")
	n.fails(exitNotFound, "no snapshot or volume", "volume", "create", "a", "--from", "nosuch")
	n.fails(exitUnavailable, "nosuch", "volume", "create", "a", "--node", "nosuch")
	n.fails(exitUnavailable, "other.sock", "volume", "list", "--endpoint", n.path("other.sock"))
	n.holdsNothing()
}

func TestListsSpanPages(t *testing.T) {
	n := startNode(t)
	const count = 450
	n.createMany(count)
	if got := len(n.volumes()); got != count {
		t.Errorf("listed %d of %d volumes", got, count)
	}
}

func TestSnapshotsRestoreByName(t *testing.T) {
	n := startNode(t)
	source := n.fill("notes", "monday")
	n.ok("snapshot", "create", "notes", "first")
	write(t, n.path("notes/file"), "tuesday")
	n.fails(exitConflict, "already taken", "snapshot", "create", "notes", "first")
	n.create("restored", "--from", "first")
	n.create("cloned", "--from", "notes")
	n.holds("restored", "monday")
	n.holds("cloned", "tuesday")
	contains(t, n.run("volume", "create", "cloned", "--from", "notes").stderr, "Nothing was copied")

	n.ok("snapshot", "create", "cloned", "notes")
	n.fails(exitConflict, source.ID, "volume", "create", "which", "--from", "notes")
	if listed := n.ok("snapshot", "list", "notes"); !strings.Contains(listed, "first") || strings.Contains(listed, "cloned") {
		t.Errorf("the snapshots of one volume:\n%s", listed)
	}
	n.ok("volume", "unmount", "notes")
	n.ok("volume", "delete", "notes")
	contains(t, n.ok("snapshot", "list", source.ID), "first", "(deleted)")
	n.ok("snapshot", "delete", "first", "notes")
	if got := n.ok("snapshot", "list", "--json"); got != "[]\n" {
		t.Errorf("left %s", got)
	}
}

func TestImageGrowsWhileMountedAndFreesItsDevice(t *testing.T) {
	sandbox.NeedRoot(t)
	sandbox.NeedTools(t, "mkfs.xfs")
	n := startNode(t)
	n.create("db", "--fs", "xfs", "--size", "300MiB", "--param", "thin=true")
	n.ok("volume", "mount", "db", "mnt")
	n.ok("volume", "expand", "db", "--size", "600MiB")
	sandbox.Run(t, "fallocate", "--length", "400M", n.path("mnt/big"))
	n.ok("volume", "unmount", "db")
	if left := sandbox.Loops(n.Dir); len(left) > 0 {
		t.Errorf("left %q attached", left)
	}
	n.fails(exitNoRoom, "", "volume", "create", "huge", "--plugin", "image", "--size", "15TiB")
}

func TestReplacedDataIsHeldBackUntilAccepted(t *testing.T) {
	n := newNode(t)
	n.Plugin("plain", rig.Script("", ""))
	n.Start()
	made := n.create("notes", "--plugin", "plain")
	n.Stop()
	rig.Check(t, os.Rename(made.Path, n.path("old")))
	write(t, filepath.Join(made.Path, "file"), "from a backup")
	n.Start()
	if result := n.run("volume", "mount", "notes", "mnt"); result.code == 0 || !strings.Contains(result.stderr, "accept") {
		t.Fatalf("mounting replaced data: %+v", result)
	}
	contains(t, n.ok("volume", "list"), "DataReplaced")
	n.ok("volume", "accept", "notes")
	n.holds("notes", "from a backup")
	n.logged("Accept", "notes", made.ID)
}
