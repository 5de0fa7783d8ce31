package tracked_test

import (
	"bytes"
	"context"
	"os"
	"path/filepath"
	"slices"
	"syscall"
	"testing"

	"github.com/hostpath-csi/hostpath-csi/internal/api/admin/adminpb"
	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

// received returns the room that a standby's files of the volume take.
func (v *volume) received(n *rig.Node) (bytes int64) {
	files, _ := filepath.Glob(filepath.Join(n.DiskDir, "moments", v.UUID(), "*"))
	for _, file := range files {
		if info, err := os.Stat(file); err == nil {
			bytes += info.Sys().(*syscall.Stat_t).Blocks * 512
		}
	}
	return bytes
}

func TestAFirstCopyThatIsResumedMissesNoWrite(t *testing.T) {
	for name, test := range map[string]struct {
		victim int
		crash  func(*testing.T, *rig.Node)
	}{"a kill of the primary": {0, kill}, "a power cut of the standby": {1, cutPower}} {
		t.Run(name, func(t *testing.T) {
			fleet := prepare(t, 2, onExt4)
			fleet.Nodes[0].Args = []string{"--sync-bandwidth", "48MiB"}
			n := fleet.Start().Nodes
			spec := image(0)
			spec.Bytes = 128 * rig.MiB
			v := create(t, spec, n[0])
			v.put(v.Target(), "large", 88*rig.MiB) // A copy goes on from each 64 MiB.
			addStandby := func(ctx context.Context) error {
				_, err := n[0].ChangeHomes(ctx, &adminpb.ChangeHomesRequest{VolumeId: v.ID, Action: add, Node: "n2"})
				return err
			}
			ctx, cancel := context.WithCancel(t.Context())
			ended := make(chan error, 1)
			go func() { ended <- addStandby(ctx) }()
			sandbox.Await(t, "most has been sent", func() bool { return v.received(n[1]) > 76*rig.MiB })
			test.crash(t, n[test.victim])
			cancel()
			<-ended
			for offset := 0; offset < 88*rig.MiB; offset += rig.MiB {
				data := v.noise(blockSize)
				v.writeAt(filepath.Join(v.Target(), "large"), 0, data, offset)
				copy(v.files["large"][offset:], data)
			}
			v.writeDurably()
			n[test.victim].Start()
			patiently.Eventually(t, func() error { return addStandby(t.Context()) })
			v.wantEverywhere(n...)
		})
	}
}

func TestABacklogThatWasSentAheadIsNotPromoted(t *testing.T) {
	n := start(t, 2, onExt4)
	v := createSynced(t, 64*rig.MiB, n...)
	before := v.files.clone()
	// With so little room, the primary sends the backlog straight from its image.
	sandbox.Run(t, "fallocate", "--length", "360MiB", filepath.Join(n[0].Disk, "filler"))
	v.write()
	v.put(v.Target(), "large", 24*rig.MiB)
	v.writeDurably()
	passed := n[1].Trace()
	dieAt(t, n[0], "replica.captured", v.trySync)
	if !slices.Contains(passed(), "stage.gathered") {
		t.Fatal("nothing has been sent ahead")
	}
	v.use(n[1])
	v.homes(promote, "n2")
	v.files = before
	v.mountAndCheck()
}

func TestDraftsThatAStandbyCouldNotApplyLeaveItsCopyAndItsRoom(t *testing.T) {
	n := start(t, 2, onExt4)
	v := createSynced(t, 256*rig.MiB, n...)
	before, filler := v.files.clone(), filepath.Join(n[1].Disk, "filler")
	sandbox.Run(t, "fallocate", "--length", "330MiB", filler)
	// This is too long for a spool. It takes next to no room as a delta, and more than the standby has in the image.
	v.files["large"] = bytes.Repeat([]byte("the same "), 16*rig.MiB)
	rig.Check(t, os.WriteFile(filepath.Join(v.Target(), "large"), v.files["large"], 0o644))
	passed := n[1].Trace()
	if err := v.trySync(n[0].Context()); err == nil || !slices.Contains(passed(), "stage.gathered") {
		t.Fatalf("the sync has returned %v, after %q", err, passed())
	}
	v.want("the standby", v.must(v.readImage(v.imageOn(n[1]))), before)
	rig.Check(t, os.Remove(filler))
	v.syncAgain()
	v.wantEverywhere(n...)
}

func TestDraftsUnderWritersAndCrashesEndInOneInstant(t *testing.T) {
	n := start(t, 2, onExt4)
	v := createSynced(t, 96*rig.MiB, n...)
	sandbox.Run(t, "fallocate", "--length", "290MiB", filepath.Join(n[0].Disk, "filler"))
	ws := startWriters(t, v.Target(), 2, 2*rig.MiB)
	for _, point := range stepsOfApplying {
		v.put(v.Target(), "large", 24*rig.MiB)
		dieAt(t, n[1], point, v.trySync)
		cutPower(t, n[1])
		n[1].Start()
		v.put(v.Target(), "large", 24*rig.MiB)
		before := ws.progress()
		v.syncAgain()
		ws.wantInstant("the standby, after "+point, v.must(v.readImage(v.imageOn(n[1]))), before, v.files)
	}
	v.stopWriters(ws)
	v.wantEverywhere(n...)
	v.wantNoFindings()
}
