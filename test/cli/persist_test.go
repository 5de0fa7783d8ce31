package cli_test

import (
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

// boot takes the node's mounts away, lets the test change what it likes, and starts the driver as systemd would. It
// returns at the moment that the driver says that it is ready. test/service has the real systemd.
func (n *node) boot(whileOff func()) {
	n.t.Helper()
	n.KillAndThaw()
	sandbox.Release(n.Dir)
	whileOff()
	socket := n.path("notify")
	_ = os.Remove(socket)
	manager, err := net.ListenPacket("unixgram", socket)
	rig.Check(n.t, err)
	defer func() { _ = manager.Close() }()
	n.Env = append(n.Env, "NOTIFY_SOCKET="+socket)
	n.Launch()
	rig.Check(n.t, manager.SetDeadline(time.Now().Add(time.Minute)))
	message := make([]byte, 100)
	length, _, err := manager.ReadFrom(message)
	if rig.Check(n.t, err); string(message[:length]) != "READY=1" {
		n.t.Fatalf("the driver said %q", message[:length])
	}
}

func (n *node) wantMounts(names ...string) {
	n.t.Helper()
	var got []string
	for _, point := range sandbox.Mounts(n.path("mnt")) {
		got = append(got, strings.TrimPrefix(point, n.path("mnt")+"/"))
	}
	if slices.Sort(got); !slices.Equal(got, names) {
		n.t.Fatalf("the mounts are %q, want %q", got, names)
	}
}

func TestPersistentMountsAreBackWhenTheDriverIsReady(t *testing.T) {
	sandbox.NeedRoot(t)
	n := newNode(t)
	n.AddPool("pool", "512Mi")
	n.Plugin("slow", rig.Script("sleep 1", ""))
	n.Start()
	n.create("image", "--plugin", "image", "--size", "16MiB", "--param", "disk=pool")
	n.create("raw", "--block", "--size", "4MiB")
	n.create("slow", "--plugin", "slow")
	n.create("inner")
	for _, mount := range [][]string{{"image", "mnt/image"}, {"raw", "mnt/raw"}, {"slow", "mnt/slow"}, {"inner", "mnt/slow/in ner"}, {"image", "mnt/look", "--read-only"}} {
		for range 2 {
			n.ok(append([]string{"volume", "mount", "--persist"}, mount...)...)
		}
	}
	n.ok("volume", "mount", "image", "mnt/once")
	n.shell(`echo a >mnt/image/file; echo b >"mnt/slow/in ner/file"; echo c | dd of=mnt/raw conv=fsync; sync -f mnt/image`)
	contains(t, n.ok("volume", "inspect", "image"), "mnt/look (persistent)", "mnt/once\n")

	n.Restart()
	n.wantMounts("image", "look", "once", "raw", "slow", "slow/in ner")
	n.boot(func() {})
	n.wantMounts("image", "look", "raw", "slow", "slow/in ner")
	n.shell(`grep a mnt/look/file; grep b "mnt/slow/in ner/file"; [ "$(head -c 1 mnt/raw)" = c ]; if touch mnt/look/new; then exit 1; fi`)
	contains(t, n.ok("status"), "No problems")

	// An unmount that fails ends nothing.
	held, err := os.Open(n.path("mnt/image/file"))
	rig.Check(t, err)
	n.fails(exitConflict, "mnt/image", "volume", "unmount", "image", "mnt/image")
	rig.Check(t, held.Close())
	n.ok("volume", "unmount", "image", "mnt/look")
	n.ok("volume", "unmount", "raw")
	n.ok("volume", "unmount", "inner")
	if n.exists("mnt/raw") {
		t.Error("the device file has stayed")
	}
	n.boot(func() {})
	n.wantMounts("image", "slow")
}

func TestAPersistentMountThatFailsIsReportedAndHoldsUpNoOther(t *testing.T) {
	n := startNode(t)
	made := map[string]volume{}
	for _, name := range []string{"well", "lost", "covered", "linked", "ended", "deleted", "inner"} {
		made[name] = n.create(name)
		write(t, filepath.Join(made[name].Path, "file"), name)
		n.ok("volume", "mount", name, strings.Replace("mnt/"+name, "inner", "lost/inner", 1), "--persist")
	}
	n.boot(func() {
		n.shell("chattr -f -i mnt/* || true; echo stray >mnt/covered/file; touch mnt/ended/file mnt/deleted/file; rmdir mnt/linked; mkdir other; ln -s ../other mnt/linked")
		rig.Check(t, os.Rename(made["lost"].Path, n.path("away")))
	})
	n.wantMounts("well")
	contains(t, n.fails(exitFailed, "MountMissing", "status", "--all"), "would hide", "now leads to", "missing too", "DataGone")
	if len(sandbox.Mounts(n.path("other"))) > 0 || n.exists("mnt/lost/inner") {
		t.Error("a volume was mounted in the wrong place")
	}

	contains(t, n.ok("volume", "unmount", "ended"), "no longer")
	n.ok("volume", "unmount", "linked")
	n.ok("volume", "delete", "deleted")
	rig.WantFile(t, n.path("mnt/covered/file"), "stray\n")
	n.shell("rm mnt/covered/file mnt/ended/file mnt/deleted/file")
	rig.Check(t, os.Rename(n.path("away"), made["lost"].Path))
	sandbox.Await(t, "the mounts are made without a restart", func() bool { return n.run("status").code == 0 })
	n.wantMounts("covered", "lost", "lost/inner", "well")
	n.boot(func() {})
	n.wantMounts("covered", "lost", "lost/inner", "well")
	if list := read(t, filepath.Join(n.DataDir, "mounts.json")); strings.Count(list, "target") != 4 {
		t.Errorf("the list is:\n%s", list)
	}
}

func TestADamagedListOfMountsStopsTheStart(t *testing.T) {
	n := startNode(t)
	n.Stop()
	for _, text := range []string{`[{"volume":`, `[{"volume":"v@n1","target":"relative"}]`} {
		write(t, filepath.Join(n.DataDir, "mounts.json"), text)
		if n.TryStart() {
			t.Fatalf("the driver started on %s", text)
		}
	}
	n.logged("mounts.json", "--persist")
}

func TestAStartNeverTakesAVolumeBackFromAPromotedStandby(t *testing.T) {
	fleet, nodes := startFleet(t, rig.OnXFS, rig.OnXFS)
	first, second := nodes[0], nodes[1]
	first.create("db", withStandby("n2")...)
	first.ok("volume", "mount", "db", "mnt/db", "--persist")
	first.ok("volume", "sync", "db")
	first.boot(func() {
		switchOff(fleet, first)
		second.ok("volume", "promote", "db", "n2")
		fleet.List(fleet.Nodes...)
	})
	first.wantMounts()
	contains(t, first.fails(exitFailed, "MountMissing", "status"), "another node has become its primary")
	wantHomes(t, second.housed("db").Homes, "n2:primary n1:standby")

	first.ok("volume", "mount", "db", "mnt/db")
	first.boot(func() {})
	first.wantMounts("db")
}
