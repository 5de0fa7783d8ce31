package pools_test

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

func overwrite(t *testing.T, path string, at int64, data []byte) {
	t.Helper()
	file, err := os.OpenFile(path, os.O_WRONLY, 0)
	rig.Check(t, err)
	defer func() { _ = file.Close() }()
	_, err = file.WriteAt(data, at)
	rig.Check(t, err)
}

func TestADamagedPoolIsAbsentAndLeftAlone(t *testing.T) {
	n := newNode(t).start()
	v := n.volumeInUse("db")
	n.halt()
	good := n.disk + "/good"
	sandbox.Run(t, "cp", "--sparse=always", n.file(), good)
	for _, c := range []struct {
		words  string
		damage func()
	}{
		{"is cut short", func() { rig.Check(t, os.Truncate(n.file(), 310*rig.MiB)) }},
		{"no intact XFS superblock", func() { rig.Check(t, os.Truncate(n.file(), 0)) }},
		{"no intact XFS superblock", func() { overwrite(t, n.file(), 0, make([]byte, 4096)) }},
		{"no intact XFS superblock", func() { overwrite(t, n.file(), 32, []byte("not the UUID")) }},
		{"does not mount", func() { overwrite(t, n.file(), 512, make([]byte, rig.MiB)) }},
		{"is not a regular file", func() { sandbox.Run(t, "ln", "--symbolic", "--force", good, n.file()) }},
	} {
		c.damage()
		before := stat(t, n.file())
		n.start().wantAbsent(n.file(), c.words, "xfs_repair", "fast.lost")
		if after := stat(t, n.file()); after.Ino != before.Ino || after.Size != before.Size || v.Problems() != "DiskAbsent" || v.Delete() == nil {
			t.Fatalf("%s: the file has gone from %+v to %+v, and the volume has the problems %q", c.words, before, after, v.Problems())
		}
		sandbox.Await(t, "no device is left", func() bool { return len(n.devices()) == 0 })
		n.halt()
		sandbox.Run(t, "cp", "--remove-destination", good, n.file())
	}
	n.start().wantWhole(320 * rig.MiB)
	wantData(t, v)
}

func TestAMissingPoolIsNeverMadeAgain(t *testing.T) {
	removeTrace := func(n *node) { rig.Check(n.t, os.Remove(n.DataDir+"/hostpath-csi.pool.fast")) }
	dropFlag := func(n *node) { n.with().start().Stop() }
	for name, c := range map[string]struct {
		hasVolume bool
		forget    func(*node)
	}{
		"only the header knows": {false, removeTrace},
		"only a record knows":   {true, func(n *node) { removeTrace(n); n.start().Stop(); dropFlag(n) }},
		"the flag was dropped":  {false, dropFlag},
		"the state was rebuilt": {true, func(n *node) {
			rig.Check(n.t, os.Remove(n.DataDir+"/state.db"))
			out, _ := n.TryRun("state", "rebuild")
			wantWords(n.t, out, "is missing", "leave out its --pool")
			n.with().Run("state", "rebuild")
		}},
	} {
		t.Run(name, func(t *testing.T) {
			n := newNode(t).start()
			if c.hasVolume {
				n.Create(inPool("db"))
			}
			n.halt()
			home := filepath.Dir(n.pool)
			rig.Check(t, os.RemoveAll(home))
			c.forget(n)
			n.with("fast=320Mi").start().wantAbsent(n.file()+" is missing", n.pool+".lost")
			if _, err := os.Stat(home); err == nil {
				t.Fatalf("pools/ is back, with %q", names(home))
			}

			rig.Check(t, os.Mkdir(home, 0o700))
			rig.Write(t, n.pool+".lost", "")
			n.Restart()
			n.wantWhole(320 * rig.MiB)
			for _, id := range n.List() {
				lost := rig.Volume{Spec: inPool("db"), ID: id, Driver: n.Driver}
				if lost.Stage() == nil {
					t.Fatal("a volume of the lost pool can be mounted")
				}
				rig.Check(t, lost.Delete())
			}
		})
	}
}

func TestAFileThatIsRemovedInUseIsReportedAndCanBeSaved(t *testing.T) {
	n := newNode(t).start()
	v := n.volumeInUse("db")
	device := n.devices()[0]
	rig.Check(t, os.Remove(n.file()))
	n.wantAbsent("is missing", "still mounted")
	rig.Write(t, n.pool+".lost", "")
	n.Restart()
	n.wantAbsent("is missing", "still mounted")

	v.Unmount()
	sandbox.Run(t, "sh", "-ec", `fsfreeze --freeze "$0"; cp "$1" "$2" || failed=1; fsfreeze --unfreeze "$0"; test -z "$failed"`, n.pool, device, n.file())
	n.Restart()
	n.wantAbsent("is not its file", "unmount it")
	n.halt()
	n.start().wantWhole(320 * rig.MiB)
	wantData(t, v)
}

func TestAPoolThatIsUnmountedOrFailsIsBackAfterARestart(t *testing.T) {
	n := newNode(t).start()
	v := n.volumeInUse("db")
	v.Unmount()
	unmount(t, n.pool)
	n.wantAbsent("is not mounted", "restart the driver")
	n.Restart()
	sandbox.CutPower(t, n.pool)
	n.wantAbsent("has failed", "unmount it and restart the driver")
	n.Restart()
	n.wantAbsent("has failed", "unmount it")
	n.halt()
	n.start().wantWhole(320 * rig.MiB)
	wantData(t, v)
}

func TestAPoolTellsOfItsDisksFailure(t *testing.T) {
	n := newNode(t).with("fast=320Mi:other")
	other := sandbox.Disk(t, "ext4", rig.GiB)
	n.Args, n.pool = []string{"--disk", "other=" + other}, other+"/pools/fast"
	n.CleanUpPools(other)
	v := n.start().Create(inPool("db"))
	sandbox.CutPower(t, other)
	sandbox.Await(t, "the volume is reported", func() bool { return v.Problems() != "" })
	n.wantAbsent(`lies on disk "other", which has failed`)
}

func TestAnotherDriversFailedPoolOfTheSameNameIsNoObstacle(t *testing.T) {
	theirs := newNodeOn(t, "xfs").start()
	sandbox.CutPower(t, theirs.disk)
	newNode(t).start().wantWhole(320 * rig.MiB)
}

func TestNoPoolIsMadeOnTheMountPointOfAnAbsentDisk(t *testing.T) {
	n := newNode(t).with()
	other := sandbox.Disk(t, "ext4", rig.GiB)
	n.Args, n.pool = []string{"--disk", "other=" + other}, other+"/pools/fast"
	n.CleanUpPools(other)
	n.start().Stop()
	unmount(t, other)
	n.with("fast=320Mi:other").start().wantAbsent(`disk "other" is not at`)
	if left := names(other); len(left) > 0 {
		t.Fatalf("the mount point holds %q", left)
	}
	sandbox.Run(t, "mount", "-o", "loop", other+".img", other)
	n.Restart()
	n.wantWhole(320 * rig.MiB)
}

func TestAPoolThatCannotBeMadeOrGrownHarmsNothing(t *testing.T) {
	n := newNode(t)
	for _, point := range []string{"pool.make.created", "pool.file.allocated", "pool.make.formatted"} {
		n.Arm(point, "error")
		n.Restart()
		if n.wantAbsent("could not be made", "injected"); len(names(filepath.Dir(n.pool))) > 0 {
			t.Fatalf("a failure at %s has left %q", point, names(filepath.Dir(n.pool)))
		}
	}
	n.Restart()
	v := n.volumeInUse("db")
	n.Arm("pool.file.allocated", "error")
	n.with("fast=400Mi").Restart()
	n.wantWhole(320 * rig.MiB)
	n.wantProblem("GrowthFailed", "could not grow to 400MiB", "injected")
	n.Arm("pool.grow.refreshed", "error")
	n.Restart()
	n.wantProblem("GrowthFailed", "could not grow to 400MiB")
	n.Restart()
	n.Run("status")
	n.wantWhole(400 * rig.MiB)
	wantData(t, v)
}

func TestAPoolThatTakesLongDoesNotHoldUpTheStart(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	other := sandbox.Disk(t, "ext4", rig.GiB)
	n.CleanUpPools(other)
	n.Args = []string{"--disk", "other=" + other}
	n.with("second=320Mi:other").start().Stop()
	n.Arm("pool.make.formatted", "hold")
	n.with("fast=320Mi", "second=400Mi:other").start().wantAbsent("still being made")
	if size := stat(t, other+"/pools/second.img").Size; size != 400*rig.MiB {
		t.Errorf("the other pool has %d bytes", size)
	}
	n.Disarm("pool.make.formatted")
	sandbox.Await(t, "the pool is ready", func() bool { _, err := n.TryCreate(inPool("trial")); return err == nil })
	n.wantWhole(320 * rig.MiB)
}

func TestAPoolOnADiskThatHangsIsMountedOnceItAnswers(t *testing.T) {
	t.Parallel()
	sandbox.NeedTools(t, "bindfs")
	n := newNode(t).with("fast=320Mi:other")
	backing, front := sandbox.Disk(t, "ext4", rig.GiB), sandbox.Dir(t)
	n.CleanUpPools(backing)
	n.Args = []string{"--disk", "other=" + backing}
	v := n.start().volumeInUse("db")
	n.ReleasePools(backing)

	// Without caching, every look at the disk reaches the server.
	server := exec.Command("bindfs", "-f", "-o", "attr_timeout=0,entry_timeout=0", backing, front)
	rig.Check(t, server.Start())
	t.Cleanup(func() {
		_ = server.Process.Signal(syscall.SIGCONT)
		n.ReleasePools(front)
		sandbox.Release(front)
		_ = server.Process.Kill()
		_ = server.Wait()
	})
	sandbox.Await(t, "the server has mounted", func() bool { return len(sandbox.Mounts(front)) == 1 })
	rig.Check(t, server.Process.Signal(syscall.SIGSTOP))
	sandbox.Await(t, "the server has stopped", func() bool {
		threads, _ := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/stat", server.Process.Pid))
		return !slices.ContainsFunc(threads, func(stat string) bool {
			text, _ := os.ReadFile(stat)
			return !strings.Contains(string(text), ") T ")
		})
	})

	n.Args = []string{"--disk", "other=" + front}
	n.start().Create(rig.Spec{Name: "elsewhere", Bytes: 16 * rig.MiB, Params: rig.Params{"plugin": "image"}}).Mount()
	if problems := v.Problems(); problems != "DiskHung" {
		t.Fatalf("the volume has the problems %q", problems)
	}
	rig.Check(t, server.Process.Signal(syscall.SIGCONT))
	sandbox.Await(t, "the volume is well again", func() bool { return v.Problems() == "" })
	wantData(t, v)
}
