package tracked_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/api/admin/adminpb"
	vol "github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

// dieAt makes a call that takes a node to a fault point, and returns once the node has been killed there.
func dieAt(t *testing.T, n *rig.Node, point string, call func(context.Context) error) {
	t.Helper()
	t.Log(n.NodeID, "dies at", point)
	n.Arm(point, "kill")
	ctx, cancel := context.WithCancel(t.Context())
	ended := make(chan error, 1)
	go func() { ended <- call(ctx) }()
	hasDied := patiently.Holds(func() bool { return !n.Running() })
	cancel()
	if err := <-ended; !hasDied {
		t.Fatalf("%s has not come to %s, and the call has returned %v", n.NodeID, point, err)
	}
}

// recoverFrom ends a crash of the primary, and checks the volume. If it was in use, it still is after a mere kill.
func (v *volume) recoverFrom(crash func(*testing.T, *rig.Node)) {
	v.t.Helper()
	crash(v.t, v.primary)
	v.primary.Start()
	v.mountAndCheck()
}

func TestAPrimaryThatCrashesInASyncOrASnapshotLosesNothing(t *testing.T) {
	for name, crash := range crashes {
		t.Run(name, func(t *testing.T) {
			n := start(t, 2, onExt4)
			v := create(t, image(1), n...)
			v.sync()
			for _, point := range []string{"read.round", "layer.written", "layer.named", "tracking.save.before", "tracking.save.after"} {
				v.writeDurably()
				name := v.newName()
				dieAt(t, n[0], point, func(context.Context) error { _, err := v.Snapshot(name, nil); return err })
				v.recoverFrom(crash)
				_, err := v.trySnapshot(name)
				rig.Check(t, err)
			}
			for _, point := range []string{"read.round", "tracking.save.before", "tracking.save.after", "replica.captured"} {
				v.writeDurably()
				dieAt(t, n[0], point, v.trySync)
				v.recoverFrom(crash)
				v.write()
				v.syncAgain()
				v.wantStandby(n[1])
			}

			v.writeDurably()
			dieAt(t, n[0], "tracking.unmounted", func(context.Context) error { return errors.Join(v.Unpublish(v.Target()), v.Unstage()) })
			v.recoverFrom(crash)
			v.syncAgain()
			v.writeDurably()
			dieAt(t, n[0], "replica.compare", func(ctx context.Context) error {
				n[0].Arm("tracking.count", "error")
				return v.trySync(ctx)
			})
			v.recoverFrom(crash)
			dieAt(t, n[0], "layer.compare", func(context.Context) error { _, err := v.Snapshot("compared", nil); return err })
			v.recoverFrom(crash)
			v.write()
			v.snapshot()
			v.wantEverywhere(n...)
			v.wantNoFindings()
		})
	}
}

var stepsOfApplying = []string{"stage.written", "stage.gathered", "apply.before", "apply.after", "apply.renamed"}

func TestAStandbyThatCrashesInASyncCatchesUp(t *testing.T) {
	for name, crash := range crashes {
		t.Run(name, func(t *testing.T) {
			n := start(t, 2, onExt4)
			v := create(t, image(1), n...)
			v.sync()
			for _, point := range slices.Concat(stepsOfApplying, []string{"tracking.save.before", "copy.intent.after", "layer.written", "layer.named", "copy.ready.before", "copy.ready.after"}) {
				v.imageOn(n[1])
				v.write()
				dieAt(t, n[1], point, func(ctx context.Context) error {
					if strings.HasPrefix(point, "copy") || strings.HasPrefix(point, "layer") {
						if _, err := v.trySnapshot(v.newName()); err != nil {
							return err
						}
					}
					return v.trySync(ctx)
				})
				crash(t, n[1])
				n[1].Start()
				v.write()
				v.syncAgain()
				v.wantStandby(n[1])
			}
			for i, point := range []string{"copy.amend.before", "copy.amend.after"} {
				dieAt(t, n[1], point, func(ctx context.Context) error {
					_, err := n[0].Admin().Give(ctx, &adminpb.GiveRequest{VolumeId: v.ID, Owner: []string{"team", "*"}[i]})
					return errors.Join(err, v.trySync(ctx))
				})
				crash(t, n[1])
				n[1].Start()
				v.syncAgain()
			}
			v.wantEverywhere(n...)
			v.wantNoFindings()
		})
	}
}

func TestAStandbyThatLosesPowerInASyncIsOneWholeMoment(t *testing.T) {
	for _, point := range stepsOfApplying {
		t.Run(point, func(t *testing.T) {
			n := start(t, 2, onExt4)
			v := create(t, image(1), n...)
			v.sync()
			v.imageOn(n[1])
			before := v.files.clone()
			v.write()
			dieAt(t, n[1], point, v.trySync)
			switchOff(t, n[0])
			cutPower(t, n[1])
			v.use(n[1].Start())
			v.homes(promote, "n2")
			if strings.HasPrefix(point, "apply") { // The sync has been recorded by then.
				before = v.files
			}
			v.mountAsOneOf(before, v.files)
		})
	}
}

func TestACrashInAMergeOrARevertSpoilsNoSnapshot(t *testing.T) {
	for name, crash := range crashes {
		t.Run(name, func(t *testing.T) {
			n := start(t, 2, onExt4)
			v := create(t, image(1), n...)
			ids := v.history(9)
			v.syncAgain()
			for i, step := range []struct {
				point string
				index int
			}{
				{"merge.base.before", 0}, {"merge.base.after", 0}, {"merge.written", 0}, {"merge.replaced", 0},
				{"merge.written", 1}, {"merge.replaced", 1}, {"layer.drop", 2},
			} {
				id, victim := ids[step.index], n[i%2]
				ids = slices.Delete(ids, step.index, step.index+1)
				v.writeDurably()
				dieAt(t, victim, step.point, func(context.Context) error { return victim.DeleteSnapshot(id) })
				crash(t, victim)
				victim.Start()
				v.mountAndCheck()
				patiently.Eventually(t, func() error { return victim.DeleteSnapshot(id) })
				delete(v.taken, id)
				neighbour := ids[min(step.index, len(ids)-1)]
				v.want("its neighbour", v.must(v.export(victim, neighbour)), v.taken[neighbour])
				for _, node := range n {
					v.awaitMerges(node, id)
				}
			}

			v.Unmount()
			v.syncAgain()
			dieAt(t, n[0], "revert.layers.written", func(context.Context) error { _, err := v.Revert(ids[0]); return err })
			crash(t, n[0])
			n[0].Start()
			for _, id := range snapshotsOn(t, n[0]) {
				if v.taken[id] == nil {
					v.taken[id] = v.files.clone() // It has what the revert has replaced.
				}
			}
			v.mountAsOneOf(v.files, v.taken[ids[0]])
			v.write()
			v.snapshot()
			v.wantEverywhere(n...)
			v.wantNoFindings()
		})
	}
}

// layerOf returns the file of a snapshot on a node.
func (v *volume) layerOf(n *rig.Node, id string) string {
	name, _, _ := strings.Cut(id, "@")
	return filepath.Join(n.DiskDir, "layers", v.UUID(), name)
}

// awaitMerges waits until a node has freed the layer of a deleted snapshot.
func (v *volume) awaitMerges(n *rig.Node, id string) {
	v.t.Helper()
	patiently.Eventually(v.t, func() error {
		if left, _ := filepath.Glob(v.layerOf(n, id) + "*"); len(left) > 0 {
			return errors.Join(fmt.Errorf("%s still has %q", n.NodeID, left), v.trySync(v.Driver.Context()))
		}
		return nil
	})
}

func TestASyncAfterARestartEndsOnlyOnceTheStandbyHasTheSnapshots(t *testing.T) {
	n := start(t, 2, rig.OnPlain)
	v := create(t, image(1), n...)
	v.history(1)
	v.sync()
	for range 3 {
		n[0].Kill()
		n[1].Restart()
		sandbox.Await(t, "the primary is missed", func() bool { return n[1].Reaches() == 1 })
		n[0].Start()
		v.history(1)
		v.syncAgain()
		v.wantSnapshots(n[1])
	}
}

// killSomewhere kills a node at one of the next fault points that it passes in a call, or else after the call.
func (v *volume) killSomewhere(n *rig.Node, call func(context.Context) error) {
	passed, steps := n.Trace(), 1+v.random.IntN(12)
	ctx, cancel := context.WithCancel(v.t.Context())
	ended := make(chan error, 1)
	go func() { ended <- call(ctx) }()
	sandbox.Await(v.t, "the call gets on", func() bool { return len(ended) > 0 || len(passed()) >= steps })
	n.Kill()
	v.t.Log(n.NodeID, "was killed after", passed())
	cancel()
	<-ended // It uses the connection that a start replaces.
	n.Start()
}

func TestKillsAtRandomUnderWritersLoseNothing(t *testing.T) {
	n := start(t, 2, rig.OnPlain)
	v := create(t, image(1), n...)
	ws := startWriters(t, v.Target(), 2, 2*rig.MiB)
	for range 10 {
		v.write()
		name, before := v.newName(), ws.progress()
		v.killSomewhere(n[v.random.IntN(2)], func(ctx context.Context) error {
			_, err := v.Snapshot(name, nil)
			return errors.Join(err, v.trySync(ctx))
		})
		var id string
		patiently.Eventually(t, func() (err error) { id, err = v.Snapshot(name, nil); return err })
		v.taken[id] = v.must(v.export(n[0], id))
		ws.wantInstant("the snapshot", v.taken[id], before, v.files)
		before = ws.progress()
		v.syncAgain()
		ws.wantInstant("the standby", v.must(v.readImage(v.imageOn(n[1]))), before, v.files)
	}
	v.stopWriters(ws)
	v.wantEverywhere(n...)
	v.wantNoFindings()
}

// stopWriters adds the files that the writers have left to the workload's.
func (v *volume) stopWriters(ws *writers) {
	v.t.Helper()
	before := ws.progress()
	ws.stop()
	got := v.must(readContent(v.Target()))
	ws.wantInstant("the volume", got, before, v.files)
	v.files = got
}

func TestAStartLetsGoOfAnImageThatOnlyTheKilledDriverHadMounted(t *testing.T) {
	n := start(t, 1, rig.OnPlain)
	v := create(t, image(0, "snapshot-schedule", "1000h=2"), n[0])
	v.history(1)
	// This is what a kill leaves while the driver has the files of an unused volume mounted, as to grow it.
	private := filepath.Join(n[0].DataDir, "run/mounts/in-1", vol.VisitedName)
	rig.Check(t, os.MkdirAll(private, 0o700))
	sandbox.Run(t, "mount", "--bind", v.Target(), private)
	v.Unmount()
	n[0].Kill()
	n[0].Start()
	// The schedule's next snapshot would let go of it too, but only 30 s after the first mount.
	sandbox.Poller{Limit: 20 * time.Second, Interval: 10 * time.Millisecond}.Eventually(t, func() error {
		if loops := sandbox.Loops(n[0].DataDir); len(loops) > 0 {
			return fmt.Errorf("it still has %v", loops)
		}
		return nil
	})
	v.mountAndCheck()
	v.history(1)
	v.wantSnapshots(n[0])
}
