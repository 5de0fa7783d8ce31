package cli_test

import (
	"os"
	"os/exec"
	"syscall"
	"testing"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox/treetest"
)

func TestADirectoryIsImportedWholeAndLeftAsItIs(t *testing.T) {
	sandbox.NeedRoot(t)
	n := startNode(t)
	old := n.path("old data")
	rig.Check(t, os.Mkdir(old, 0o750))
	treetest.Grow(t, old, 16, false)
	rig.Check(t, os.Chown(old, 999, 998))
	rig.Check(t, os.Symlink(old, n.path("link")))
	want := treetest.Of(t, old)
	for name, flags := range map[string][]string{
		"plain":  {"--from-dir", old},
		"linked": {"--from-dir", "link/"},
		"image":  {"--from-dir", "./old data/", "--fs", "xfs", "--size", "300MiB"},
	} {
		n.ok(append([]string{"volume", "import", name}, flags...)...)
		n.ok("volume", "mount", name, name)
		want.Expect(t, n.path(name))
		if root := sandbox.Run(t, "stat", "--format=%u:%g %a", n.path(name)); root != sandbox.Run(t, "stat", "--format=%u:%g %a", old) {
			t.Errorf("the root of %s has %s", name, root)
		}
	}
	want.Expect(t, old)
	n.fails(exitConflict, "another name", "volume", "import", "plain", "--from-dir", old)
}

func TestAnImportedDirectoryGetsRoomAndItsClaim(t *testing.T) {
	n := startNode(t)
	write(t, n.path("old/file"), "text")
	n.shell("fallocate --length 800MiB old/log")
	if made := decode[volume](n, "volume", "import", "moved", "--from-dir", "old", "--claim", "shop/data-0"); made.Bytes != 2*rig.GiB {
		t.Errorf("it has %d bytes", made.Bytes)
	}
	n.holds("shop/data-0", "text")
	contains(t, n.ok("volume", "manifest", "moved", "--for", "kubernetes"), "namespace: shop", "name: data-0")
}

func TestADirectoryThatCannotBeImportedWholeMakesNoVolume(t *testing.T) {
	n := startNode(t)
	n.shell("mkdir -p old/inner; head -c 3000000 /dev/urandom >old/file")
	from := func(dir string, more ...string) []string {
		return append([]string{"volume", "import", "new", "--from-dir", dir}, more...)
	}
	n.fails(exitNotFound, "no directory", from("typo")...)
	n.fails(exitInvalid, "is empty", from("")...)
	n.fails(exitInvalid, "not a directory", from("old/file")...)
	n.fails(exitInvalid, "not both", from("old", "old.tar")...)
	n.fails(exitInvalid, "block", from("old", "--block")...)
	n.fails(exitInvalid, "larger --size", from("old", "--size", "1MiB")...)
	n.fails(exitInvalid, "NAMESPACE/NAME", from("old", "--claim", "data")...)
	n.fails(exitInvalid, "--from-dir", "volume", "import", "new", "old")

	rig.Check(t, syscall.Mount("tmpfs", n.path("old/inner"), "tmpfs", 0, ""))
	n.fails(exitConflict, n.path("old/inner"), from("old")...)
	rig.Check(t, syscall.Unmount(n.path("old/inner"), 0))

	// The driver reads nothing until the file has changed, and the file is larger than all the buffers in between.
	n.shell("head -c 30000000 /dev/urandom >old/file")
	goOn := n.Hold("create.copy.before", func() error {
		n.fails(exitConflict, "stop its workload", from("old")...)
		return nil
	})
	n.shell("echo more >>old/file")
	rig.Check(t, goOn())
	n.holdsNothing()
}

func TestAnImportWarnsOfADirectoryThatIsEmptyOrStillInUse(t *testing.T) {
	n := startNode(t)
	n.shell("mkdir empty old task; echo text >old/file")
	if r := n.run("volume", "import", "quiet", "--from-dir", "old"); r.code != 0 || r.stderr != "" {
		t.Errorf("an idle directory gave %+v", r)
	}
	contains(t, n.run("volume", "import", "empty", "--from-dir", "empty").stderr, "is empty")

	workload := exec.Command("unshare", "--mount", "sh", "-c", "mount --bind old task && touch started && exec sleep infinity")
	workload.Dir = n.Dir
	rig.Check(t, workload.Start())
	t.Cleanup(func() { _ = workload.Process.Kill(); _ = workload.Wait() })
	sandbox.Await(t, "the workload runs", func() bool { return n.exists("started") })
	contains(t, n.run("volume", "import", "used", "--from-dir", "old").stderr, "is still mounted at")
	n.holds("used", "text\n")
}

func (n *node) exists(name string) bool {
	_, err := os.Lstat(n.path(name))
	return err == nil
}
