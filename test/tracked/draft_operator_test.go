package tracked_test

import (
	"fmt"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

// leaveFree fills a node's disk but for some bytes, and returns the file that does so.
func leaveFree(t *testing.T, n *rig.Node, bytes int64) string {
	t.Helper()
	var st unix.Statfs_t
	rig.Check(t, unix.Statfs(n.Disk, &st))
	filler := filepath.Join(n.Disk, "filler")
	sandbox.Run(t, "fallocate", "--length", fmt.Sprint(int64(st.Bavail)*st.Frsize-bytes), filler)
	return filler
}

// createSynced makes a volume of a size, whose standby is up to date.
func createSynced(t *testing.T, bytes int64, n ...*rig.Node) *volume {
	t.Helper()
	spec := image(1)
	spec.Bytes = bytes
	v := create(t, spec, n...)
	v.sync()
	return v
}

// writeLongBacklog writes more than the primary can spool, so that the next sync begins with a draft on any link.
func (v *volume) writeLongBacklog() (filler string) {
	v.t.Helper()
	v.put(v.Target(), "large", 30*rig.MiB)
	v.writeDurably()
	return leaveFree(v.t, v.primary, 100*rig.MiB)
}

// draftsOn returns the deltas of the drafts that a node has staged.
func (v *volume) draftsOn(n *rig.Node) []string {
	found, _ := filepath.Glob(filepath.Join(n.DiskDir, "moments", v.UUID(), "*-draft*.on.*", "*"))
	return found
}

func (v *volume) wantDraft(n *rig.Node) string {
	v.t.Helper()
	found := v.draftsOn(n)
	if len(found) == 0 {
		v.t.Fatal("nothing has been sent ahead")
	}
	return found[0]
}

func TestADraftThatIsDamagedOnTheStandbyIsMadeUpForInTheSameSync(t *testing.T) {
	n := start(t, 2, onExt4)
	v := createSynced(t, 96*rig.MiB, n...)
	filler := v.writeLongBacklog()
	release := n[0].Hold("replica.captured", func() error { return v.trySync(n[0].Context()) })
	rig.Check(t, os.Remove(filler))
	v.writeAt(v.wantDraft(n[1]), 0, v.noise(blockSize), 20*rig.MiB)
	rig.Check(t, release())
	v.wantStandby(n[1])
	v.wantEverywhere(n...)
}

func TestAPromotionFreesTheRoomOfDrafts(t *testing.T) {
	n := start(t, 2, onExt4)
	v := createSynced(t, 96*rig.MiB, n...)
	before := v.files.clone()
	v.writeLongBacklog()
	dieAt(t, n[0], "replica.captured", v.trySync)
	v.wantDraft(n[1])
	v.use(n[1])
	v.homes(promote, "n2")
	v.files = before
	v.mountAndCheck()
	if left := v.draftsOn(n[1]); len(left) > 0 {
		t.Fatalf("the new primary still has %q", left)
	}
}

// Only a quick link gets drafts of this backlog, so on a slow machine the test passes in any case.
func TestAStandbyWithRoomForItsBacklogOnceIsSyncedUnderAWriter(t *testing.T) {
	fleet := prepare(t, 1, rig.OnPlain)
	disk := sandbox.Dir(t)
	rig.Check(t, unix.Mount("tmpfs", disk, "tmpfs", 0, "size=400m"))
	standby := fleet.Add(rig.OnPlain)
	standby.Disk, standby.DataDir, standby.DiskDir = disk, filepath.Join(disk, "data"), filepath.Join(disk, "data")
	v := createSynced(t, 96*rig.MiB, fleet.Start().Nodes...)
	v.put(v.Target(), "large", 40*rig.MiB)
	file, err := os.OpenFile(filepath.Join(v.Target(), "large"), os.O_WRONLY|unix.O_DIRECT, 0)
	rig.Check(t, err)
	defer func() { _ = file.Close() }()
	data := v.files["large"]
	rewrite := func() {
		if _, err := file.WriteAt(data, 0); err != nil {
			t.Errorf("the workload has failed: %v", err)
		}
	}
	for range 4 { // These show the primary how quick the link is.
		rewrite()
		v.sync()
	}
	sandbox.Await(t, "the standby has freed its deltas", func() bool { v.imageOn(standby); return len(standby.Entries("trash")) == 0 })
	leaveFree(t, standby, 80*rig.MiB)
	rewrite()
	v.sync() // Without a writer, the room is enough.

	var running sync.WaitGroup
	var isStopped atomic.Bool
	var rewrites atomic.Int64
	defer func() { isStopped.Store(true); running.Wait() }()
	running.Go(func() {
		for !isStopped.Load() && !t.Failed() {
			rewrite()
			rewrites.Add(1)
		}
	})
	for range 3 {
		before := rewrites.Load()
		sandbox.Await(t, "the file is written again", func() bool { return rewrites.Load() > before+1 })
		v.sync()
	}
}

func TestAStandbyIsVerifiedThoughTheVolumesFilesystemHasShutDown(t *testing.T) {
	n := start(t, 2, rig.OnPlain)
	v := createSynced(t, 96*rig.MiB, n...)
	sandbox.CutPower(t, v.Target())
	v.wantNoFindings()
}
