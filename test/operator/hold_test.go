package operator_test

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc/codes"

	"github.com/hostpath-csi/hostpath-csi/internal/api/admin/adminpb"
	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

// The orchestrator takes n1 for alive in these tests, so nothing is promoted.

func TestAHoldOutlastsCopiesAndRestartsAndLosesNothing(t *testing.T) {
	t.Parallel()
	for _, filesystem := range []string{"ext4", "xfs"} {
		t.Run(filesystem, func(t *testing.T) {
			c := start(t)
			n, v := c.nodes, c.create(filesystem)
			w := c.startWriter(v)
			reconnect := c.cutOff(refused)
			c.awaitHold(v)
			held := w.awaitStall()

			snapshot, err := v.Snapshot("held", nil)
			rig.Check(t, err)
			w.wantStalledAt(held, "after a snapshot")
			if _, err := v.ChangeHomes(adminpb.ChangeHomesRequest_SYNC, ""); err == nil {
				t.Fatal("a standby that is cut off has been synced")
			}
			w.wantStalledAt(held, "after a sync")
			n[0].Kill()
			w.wantStalledAt(held, "after a kill")
			n[0].Start()
			w.wantStalledAt(held, "after a start")
			n[0].Stop()
			w.wantStalledAt(held, "after a stop")
			n[0].Start()
			c.awaitHold(v)
			w.wantStalledAt(held, "after a second start")

			reconnect()
			written := w.finish()
			v.Unmount()
			wantLog(t, v.On(n[1]), written)
			wantLog(t, n[0].CreateOn(rig.Spec{Name: "copy", Filesystem: filesystem, FromSnapshot: snapshot}, "n1"), held)
		})
	}
}

func TestAHoldThatBeginsDuringASnapshotOutlastsIt(t *testing.T) {
	t.Parallel()
	for _, end := range []string{"the snapshot ends", "the driver is killed"} {
		t.Run(end, func(t *testing.T) {
			c := start(t)
			n, v := c.nodes, c.create("ext4")
			w := c.startWriter(v)
			reconnect := c.cutOff(refused)
			// A freeze has a time limit, so it must begin shortly before the lease ends.
			sandbox.Await(t, "the lease is about to end", func() bool { return c.drivers.Load().Node("n1").SilentFor > 9*time.Second })
			release := n[0].Hold("freeze.frozen", func() error { _, err := v.Snapshot("slow", nil); return err })
			c.awaitHold(v)
			held := w.awaitStall()
			if end == "the driver is killed" {
				n[0].Kill()
			}
			_ = release() // It may have run out of time.
			w.wantStalledAt(held, "when "+end)
			if !n[0].Running() {
				n[0].Start()
			}
			reconnect()
			written := w.finish()
			v.Unmount()
			wantLog(t, v.On(n[1]), written)
		})
	}
}

func TestAHeldVolumeCanBeUnmountedAndDeleted(t *testing.T) {
	t.Parallel()
	for _, filesystem := range []string{"ext4", "xfs"} {
		t.Run(filesystem, func(t *testing.T) {
			c := start(t)
			n, v := c.nodes, c.create(filesystem)
			rig.Check(t, os.WriteFile(filepath.Join(v.Target(), "file"), []byte("not even synced"), 0o644))
			reconnect := c.cutOff(refused)
			c.awaitHold(v)
			rig.WantError(t, v.Delete(), codes.FailedPrecondition)
			v.Unmount()
			sandbox.Await(t, "no frozen filesystem keeps a loop device", func() bool { return len(sandbox.Loops(n[0].DataDir)) == 0 })
			rig.WantError(t, v.Stage(), codes.Unavailable, "failover=manual")
			snapshot, err := v.Snapshot("last", nil)
			rig.Check(t, err)
			rig.Check(t, v.Delete())
			reconnect()
			sandbox.Await(t, "the standby has gone", func() bool { return c.on(n[1], v) == nil })
			n[0].CreateOn(rig.Spec{Name: "copy", Filesystem: filesystem, FromSnapshot: snapshot}, "n1").WantStored("not even synced")
		})
	}
}

func TestManualFailoverEndsAHold(t *testing.T) {
	t.Parallel()
	const alone, after, during = "alone", "after an expansion was asked for", "that has begun during an expansion"
	for _, name := range []string{alone, after, during} {
		t.Run(name, func(t *testing.T) {
			c := start(t)
			n, v := c.nodes, c.create("xfs")
			w := c.startWriter(v)
			var resume func() error
			if name == during {
				_, err := v.Expand(2 * v.Bytes)
				rig.Check(t, err)
				resume = n[0].Hold("freeze.exclude", func() error { return v.NodeExpand(2 * v.Bytes) })
			}
			reconnect := c.cutOff(refused)
			c.awaitHold(v)
			held := w.awaitStall()
			if name == after {
				// It may fail or wait, but must not bar the way out.
				ended := make(chan struct{})
				go func() {
					defer close(ended)
					_, _ = v.Expand(2 * v.Bytes)
					_ = v.NodeExpand(2 * v.Bytes)
				}()
				select {
				case <-ended:
				case <-time.After(3 * time.Second):
				}
				w.wantStalledAt(held, "during an expansion")
			}
			var out strings.Builder
			modify := n[0].Command("volume", "modify", v.ID, "--param", "failover=manual")
			modify.Stdout, modify.Stderr = &out, &out
			rig.Check(t, modify.Start())
			defer time.AfterFunc(20*time.Second, func() { _ = modify.Process.Kill() }).Stop()
			if err := modify.Wait(); err != nil {
				// The driver cannot be killed while it waits for the frozen filesystem.
				reconnect()
				w.awaitProgress()
				t.Fatalf("the command that WritesHeld gives has failed: %v\n%s", err, &out)
			}
			if name == during {
				rig.WantError(t, resume(), codes.FailedPrecondition, "its writes are held")
				sandbox.Await(t, "the filesystem grows", func() bool { return v.NodeExpand(2*v.Bytes) == nil })
			}
			written := w.finish()
			reconnect()
			sandbox.Await(t, "n1 reaches n2", func() bool { return n[0].Reaches() == 2 })
			v.Unmount()
			wantLog(t, v.On(n[1]), written)
		})
	}
}

// A container has mounts of its own, which stay if its volume is unpublished before it has ended.
func TestAHoldLastsWhileAContainerHasTheFilesystem(t *testing.T) {
	c := start(t)
	v := c.create("ext4")
	container := v
	container.ID = "container"
	rig.Check(t, os.Mkdir(container.Target(), 0o755))
	sandbox.Run(t, "mount", "--bind", "--make-private", v.Target(), container.Target())
	w := c.startWriter(container)
	c.cutOff(refused)
	c.awaitHold(v)
	held := w.awaitStall()
	if v.Unpublish(v.Target()) == nil {
		_ = v.Unstage() // It may refuse.
	}
	w.wantStalledAt(held, "after the unmount")
}
