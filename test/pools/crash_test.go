package pools_test

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

// cutPower shuts the host disk down under the pool, and then mounts it anew as a reboot would.
func (n *node) cutPower() {
	n.t.Helper()
	sandbox.CutPower(n.t, n.disk)
	n.Kill()
	// The pool would retry its writes for ever.
	for _, device := range sandbox.Loops(n.disk) {
		limits, _ := filepath.Glob(filepath.Join("/sys/fs/xfs", filepath.Base(device), "error/metadata/*/max_retries"))
		for _, limit := range limits {
			_ = os.WriteFile(limit, []byte("0"), 0) // It may have been unmounted meanwhile.
		}
	}
	n.halt()
	unmount(n.t, n.disk)
	sandbox.Await(n.t, "the disk is detached", func() bool { return len(sandbox.Loops(filepath.Dir(n.disk))) == 0 })
	sandbox.Run(n.t, "mount", "-o", "loop", n.disk+".img", n.disk)
}

// step is one pass of a fault point.
type step struct {
	point string
	skip  int
}

// stepsOfStart starts the driver, and returns the steps that it takes from the first that is a pool's.
func (n *node) stepsOfStart() (steps []step) {
	n.t.Helper()
	trace := n.Trace()
	n.Restart()
	passed, seen := trace(), map[string]int{}
	isOfPool := func(point string) bool { return strings.HasPrefix(point, "pool.") }
	for i, point := range passed {
		if slices.ContainsFunc(passed[:i+1], isOfPool) && slices.ContainsFunc(passed[i:], isOfPool) {
			steps = append(steps, step{point, seen[point]})
		}
		seen[point]++
	}
	if len(steps) < 5 {
		n.t.Fatalf("the start has passed only %q", passed)
	}
	return steps
}

func (n *node) killAt(s step) {
	n.t.Helper()
	n.Kill()
	n.Arm(s.point, fmt.Sprint("kill ", s.skip))
	if n.TryStart() {
		n.t.Fatalf("the driver has not come to %v", s)
	}
}

// eachCrash runs a test for a kill alone, and for a kill with a power cut on each filesystem.
func eachCrash(t *testing.T, test func(t *testing.T, filesystem string, crash func(*node))) {
	t.Run("kill", func(t *testing.T) { test(t, "ext4", func(*node) {}) })
	for _, filesystem := range []string{"ext4", "xfs"} {
		t.Run("power cut on "+filesystem, func(t *testing.T) { test(t, filesystem, (*node).cutPower) })
	}
}

func TestACrashWhileAPoolIsMadeEndsInAWorkingPool(t *testing.T) {
	t.Parallel()
	for name, prepare := range map[string]func(*node){
		"first": func(*node) {},
		"after a loss": func(n *node) {
			n.start().halt()
			rig.Check(n.t, os.Remove(n.file()))
			rig.Write(n.t, n.pool+".lost", "")
		},
	} {
		t.Run(name, func(t *testing.T) {
			eachCrash(t, func(t *testing.T, filesystem string, crash func(*node)) {
				n := newNodeOn(t, filesystem)
				// Two such pools don't fit, so what a crash leaves must count as room.
				n.with("fast=1200Mi")
				prepare(n)
				for _, s := range n.stepsOfStart() {
					n.halt()
					rig.Check(t, os.RemoveAll(n.DataDir))
					sandbox.Run(t, "sync", "--file-system", n.disk)
					awaitFree(t, n.disk)
					prepare(n)
					awaitFree(t, n.disk)
					t.Log(s)
					n.killAt(s)
					crash(n)
					n.start().wantWhole(1200 * rig.MiB)
				}
			})
		})
	}
}

// awaitFree waits for XFS, which frees a removed file's blocks in the background.
func awaitFree(t *testing.T, disk string) {
	t.Helper()
	sandbox.Await(t, "the disk is free again", func() bool {
		var fs unix.Statfs_t
		return unix.Statfs(disk, &fs) == nil && fs.Bavail > fs.Blocks*3/4
	})
}

func TestACrashWhileAPoolGrowsLosesNothing(t *testing.T) {
	t.Parallel()
	eachCrash(t, func(t *testing.T, filesystem string, crash func(*node)) {
		n := newNodeOn(t, filesystem).start()
		v, size := n.volumeInUse("db"), int64(320)
		grow := func() { size += 100; n.with(fmt.Sprintf("fast=%dMi", size)) }
		grow()
		for _, s := range n.stepsOfStart() {
			t.Log(s)
			rig.Write(t, v.Mount()+"/"+s.point, "synced before")
			grow()
			n.killAt(s)
			rig.Write(t, v.Target()+"/"+s.point+" after", "synced after")
			crash(n)
			n.start().wantWhole(size * rig.MiB)
			rig.WantFile(t, v.Mount()+"/"+s.point, "synced before")
			rig.WantFile(t, v.Target()+"/"+s.point+" after", "synced after")
		}
	})
}

func TestAGrowthThatWasInterruptedCanBeTakenBack(t *testing.T) {
	n := newNode(t).start()
	n.with("fast=1Gi").killAt(step{point: "pool.file.allocated"})
	n.with("fast=320Mi").start().wantWhole(320 * rig.MiB)
}

func TestSyncedDataSurvivesAPowerCutUnderThePool(t *testing.T) {
	for _, filesystem := range []string{"ext4", "xfs"} {
		t.Run(filesystem, func(t *testing.T) {
			n := newNodeOn(t, filesystem).start()
			image := n.volumeInUse("image")
			dir := n.Create(rig.Spec{Name: "dir", Params: rig.Params{"disk": "fast"}})
			rig.Write(t, dir.Mount()+"/file", "dir")
			// Two growths, and then data in the part that only the second has added.
			for _, size := range []string{"400Mi", "900Mi"} {
				n.with("fast=" + size).Restart()
			}
			late := inPool("late")
			late.Bytes = 600 * rig.MiB
			large := n.Create(late)
			rig.Write(t, large.Mount()+"/file", "late")
			snapshot, err := image.Snapshot("s", nil)
			rig.Check(t, err)
			rig.Write(t, image.Target()+"/since", "synced")

			n.cutPower()
			n.start().wantWhole(900 * rig.MiB)
			for _, v := range []rig.Volume{image, dir, large} {
				wantData(t, v)
			}
			rig.WantFile(t, image.Target()+"/since", "synced")
			restored := inPool("restored")
			restored.FromSnapshot = snapshot
			rig.WantFile(t, n.Create(restored).Mount()+"/file", "image")
			n.halt()
			sandbox.Run(t, "xfs_repair", "-n", "-f", n.file())
		})
	}
}
