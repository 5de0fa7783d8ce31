package undo

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

func TestFailuresThatNoCallerSeesAreProblems(t *testing.T) {
	t.Run("the data of a snapshot is gone", func(t *testing.T) {
		t.Parallel()
		d := rig.Start(t)
		id := snapshot(t, d.Create(directory.named("db")), "monday")
		local, _, _ := strings.Cut(id, "@")
		rig.Check(t, os.Remove(filepath.Join(d.DataDir, "snapshots", local)))
		d.Restart()
		d.AwaitOutput("status", "SnapshotGone")
		rig.Check(t, d.DeleteSnapshot(id))
		d.AwaitOutput("status", "No problems")
	})
	t.Run("a deleted volume cannot be purged", func(t *testing.T) {
		t.Parallel()
		d := rig.Start(t, "--keep-deleted", "1s")
		v := d.Create(directory.named("db"))
		d.Arm("delete.intent.before", "error")
		rig.Check(t, v.Delete())
		d.AwaitOutput("status", "RemovalFailed")
		d.Disarm("delete.intent.before")
		rig.Check(t, v.Purge())
		d.AwaitOutput("status", "No problems")
	})
	t.Run("a static volume is ignored", func(t *testing.T) {
		t.Parallel()
		d := rig.Start(t)
		d.Create(directory.named("media"))
		d.Args = append(d.Args, "--static", "media="+sandbox.Dir(t))
		d.Restart()
		d.AwaitOutput("status", "StaticIgnored")
	})
	t.Run("the record log cannot be written", func(t *testing.T) {
		t.Parallel()
		d := rig.Start(t)
		d.Create(directory.named("db"))
		d.Stop()
		log := filepath.Join(d.DataDir, "labels")
		rig.Check(t, os.Remove(log))
		rig.Check(t, os.Mkdir(log, 0o700))
		d.Start().AwaitOutput("status", "RecordLogFailed")
	})
}
