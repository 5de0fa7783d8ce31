package standby_test

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	mathrand "math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/hostpath-csi/hostpath-csi/internal/api/admin/adminpb"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

func TestAStandbyThatIsDownBlocksNothing(t *testing.T) {
	n := start(t, 2, rig.OnXFS)
	spec := image(1)
	spec.Filesystem, spec.Bytes = "xfs", 320*rig.MiB
	v := n[0].CreateOn(spec, "n1")
	spec.Name = "gone"
	gone := n[0].CreateOn(spec, "n1")
	change(t, v, doSync, "")
	n[1].Kill()

	n[0].Restart()
	v.Store("alone")
	_, err := v.Expand(400 * rig.MiB)
	rig.Check(t, errors.Join(err, v.Modify(rig.Params{"failover": "auto"}), gone.Delete(), gone.Delete()))
	_, err = v.ChangeHomes(doSync, "")
	rig.WantError(t, err, codes.Unavailable, `"n2"`)

	n[1].Start()
	awaitNothing(t, n[1], gone)
	there := v.On(n[1])
	rig.WantFile(t, filepath.Join(there.Mount(), "file"), "alone")
	usage, err := volume.StatFilesystem(there.Target())
	rig.Check(t, err)
	if told := on(t, n[1], v); told.GetBytes() != 400*rig.MiB || usage.TotalBytes < 320*rig.MiB || told.GetParameters()["failover"] != "auto" {
		t.Fatalf("the standby has not caught up: %v, with a filesystem of %d bytes", told, usage.TotalBytes)
	}
	wantNoDivergence(t, n...)
}

func TestAStandbyIsSyncedEachInterval(t *testing.T) {
	n := start(t, 2, rig.OnXFS)
	v := n[0].CreateOn(image(1), "n1")
	rig.Check(t, v.Modify(rig.Params{"hostpath.csi.local/sync-interval": "1s"}))
	rig.Check(t, os.WriteFile(filepath.Join(v.Mount(), "file"), []byte("never synced by its writer"), 0o600))
	written := time.Now()
	sandbox.Await(t, "the standby has the write", func() bool { return on(t, n[1], v).GetHomes()[1].GetAsOf() > written.UnixMilli() })
	switchOff(n[0])
	change(t, v.On(n[1]), promote, "n2")
	v.On(n[1]).WantStored("never synced by its writer")
	n[0].Start()
	sandbox.Await(t, "each home of the idle volume keeps one moment", func() bool {
		return !slices.ContainsFunc(n, func(node *rig.Node) bool {
			kept, _ := filepath.Glob(filepath.Join(node.DiskDir, "moments", v.UUID(), "*-*"))
			return len(kept) != 1
		})
	})
}

func TestAMountedVolumeThatNothingWritesToIsLeftAlone(t *testing.T) {
	for name, storage := range map[string]rig.Storage{"xfs": rig.OnXFS, "btrfs": rig.OnBtrfs} {
		t.Run(name, func(t *testing.T) {
			n := start(t, 2, storage)
			v := n[0].CreateOn(image(1, "sync-interval", "1s"), "n1")
			awaitSync := func() {
				since := time.Now().UnixMilli()
				sandbox.Await(t, "a sync has ended", func() bool { return on(t, n[0], v).GetHomes()[1].GetAsOf() > since })
			}
			file := filepath.Join(v.Mount(), "file")
			for _, text := range []string{"first", "never synced by its writer"} {
				rig.Check(t, os.WriteFile(file, []byte(text), 0o600))
				sandbox.Await(t, "a sync neither freezes nor sends", func() bool {
					passed := n[0].Trace()
					awaitSync()
					return !slices.Contains(passed(), "freeze.frozen") && !slices.Contains(passed(), "replica.captured")
				})
			}
			switchOff(n[0])
			change(t, v.On(n[1]), promote, "n2")
			v.On(n[1]).WantStored("never synced by its writer")
		})
	}
}

func fill(t *testing.T, path string, size int) []byte {
	t.Helper()
	data := make([]byte, size)
	_, _ = rand.Read(data)
	rig.Write(t, path, string(data))
	return data
}

func TestACutDeltaLeavesTheLastMoment(t *testing.T) {
	n := start(t, 2, rig.OnXFS)
	v := n[0].CreateOn(image(1), "n1")
	file := filepath.Join(v.Mount(), "file")
	rig.Write(t, file, "whole")
	change(t, v, doSync, "")
	fill(t, file, 4*rig.MiB)
	n[0].Arm("peer-send-chunk", "kill 8")
	if _, err := v.ChangeHomes(doSync, ""); err == nil {
		t.Fatal("the sync has outlived its driver")
	}
	switchOff(n[0])
	change(t, v.On(n[1]), promote, "n2")
	v.On(n[1]).WantStored("whole")
}

func TestAFirstCopyResumes(t *testing.T) {
	n := start(t, 2, rig.OnXFS)
	spec := image(0)
	spec.Bytes = 256 * rig.MiB
	v := n[0].CreateOn(spec, "n1")
	data := fill(t, filepath.Join(v.Mount(), "data"), 100*rig.MiB)
	n[0].Arm("peer-send-chunk", "kill 360") // of 256 KiB each
	if _, err := v.ChangeHomes(add, "n2"); err == nil {
		t.Fatal("the copy has outlived its driver")
	}
	n[0].Wait()
	rig.Write(t, filepath.Join(v.Target(), "file"), "written since")
	passed := n[0].Trace()
	n[0].Start()
	change(t, v, doSync, "")
	if chunks := len(slices.DeleteFunc(passed(), func(point string) bool { return point != "peer-send-chunk" })); chunks > 250 {
		t.Fatalf("%d chunks were sent after the restart, of a whole of 400", chunks)
	}
	v.Unmount()
	there := v.On(n[1]).Mount()
	rig.WantFile(t, filepath.Join(there, "file"), "written since")
	if got, err := os.ReadFile(filepath.Join(there, "data")); err != nil || !bytes.Equal(got, data) {
		t.Fatalf("the data differs: %v", err)
	}
}

func TestSyncsKeepToTheirBandwidthButAHandoverDoesNot(t *testing.T) {
	n := start(t, 2, rig.OnXFS, "--sync-bandwidth", "256KiB")
	v := n[0].CreateOn(image(1), "n1")
	data := fill(t, filepath.Join(v.Mount(), "file"), 40*rig.MiB) // That would take 160 s.
	ctx, cancel := context.WithTimeout(context.Background(), 3*time.Second)
	defer cancel()
	last, err := n[0].ChangeHomes(ctx, &adminpb.ChangeHomesRequest{VolumeId: v.ID, Action: doSync})
	if status.Code(err) != codes.DeadlineExceeded || last.GetBytes() > 2*rig.MiB {
		t.Fatalf("after 3 s the sync is at %v: %v", last, err)
	}
	v.Unmount()
	rig.Check(t, stageWithin(v.On(n[1]), time.Minute))
	v.On(n[1]).WantStored(string(data))
}

func TestAFullStandbyHarmsNothing(t *testing.T) {
	n := start(t, 2, rig.OnXFS)
	v := n[0].CreateOn(image(1), "n1")
	file := filepath.Join(v.Mount(), "file")
	change(t, v, doSync, "")
	filler := sandbox.LeaveFree(t, n[1].Disk, 8*rig.MiB)

	data := fill(t, file, 20*rig.MiB)
	_, err := v.ChangeHomes(doSync, "")
	rig.WantError(t, err, codes.ResourceExhausted, `"n2"`, "free some space")
	v.Unmount()
	rig.WantError(t, v.On(n[1]).Stage(), codes.ResourceExhausted, "free some space")
	v.WantStored(string(data))
	rig.Check(t, os.Remove(filler))
	sandbox.Await(t, "a sync succeeds", func() bool { _, err := v.ChangeHomes(doSync, ""); return err == nil })
	v.On(n[1]).WantStored(string(data))
}

func TestBasesAreGivenUpBeforeAWorkloadRunsOutOfRoom(t *testing.T) {
	n := start(t, 2, rig.OnXFS, rig.Untracked)
	v := n[0].CreateOn(image(1), "n1")
	file := filepath.Join(v.Mount(), "file")
	change(t, v, doSync, "")
	sandbox.LeaveFree(t, n[0].Disk, 32*rig.MiB)
	sandbox.Await(t, "its base is given up", func() bool { return strings.Contains(n[0].Log(), "gave up what the next sync") })

	// Even so, it can leave the full disk.
	rig.Write(t, file, "escaped")
	v.Unmount()
	v.On(n[1]).WantStored("escaped")
	wantNoDivergence(t, n...)
}

func TestAStandbyWithAReplacedDiskIsFilledAgain(t *testing.T) {
	n := start(t, 2, rig.OnXFS)
	v := n[0].CreateOn(image(1), "n1")
	v.Store("again")
	change(t, v, doSync, "")
	n[1].Kill()
	rig.Check(t, os.RemoveAll(n[1].DataDir))
	n[1].Start()
	change(t, v, doSync, "")
	v.On(n[1]).WantStored("again")
}

func TestADeleteWorksOnAFullDiskThatIsNotTheStates(t *testing.T) {
	t.Parallel()
	fleet := rig.NewFleet(t)
	full := sandbox.Disk(t, "xfs", 400*rig.MiB)
	n := []*rig.Node{fleet.Add(rig.OnPlain, "--disk", "fast="+full), fleet.Add(rig.OnXFS)}
	fleet.Start()
	v := n[0].CreateOn(image(1), "n1")
	change(t, v, doSync, "")
	sandbox.Run(t, "sh", "-c", `cd "$0"; for size in 16M 1M 64K 4K; do while fallocate -l $size "$(mktemp -u -p .)"; do :; done; done 2>/dev/null`, full)
	for i := range 8 { // The record log soon needs another block.
		rig.Check(t, v.Modify(rig.Params{"sync-interval": fmt.Sprint(i+1, "h")}))
	}
	rig.Check(t, v.Delete())
	awaitNothing(t, n[1], v)
}

func TestEveryPageArrivesThroughManySyncsAndHandovers(t *testing.T) {
	const page = 8192
	n := start(t, 2, rig.OnXFS)
	spec := image(1)
	spec.Bytes, spec.Block = 8*rig.MiB, true
	v := n[0].CreateOn(spec, "n1")
	random, want := mathrand.New(mathrand.NewPCG(14, 0)), make([]byte, spec.Bytes)
	for turn := range 6 {
		here := v.On(n[turn%2])
		if turn == 3 {
			want = slices.Concat(want, make([]byte, rig.MiB))
			_, err := here.Expand(int64(len(want)))
			rig.Check(t, err)
		}
		device, err := os.OpenFile(here.Mount(), os.O_RDWR, 0)
		rig.Check(t, err)
		if got, err := io.ReadAll(device); err != nil || !bytes.Equal(got, want) {
			t.Fatalf("turn %d reads other data: %v", turn, err)
		}
		for range 3 {
			for range 100 {
				at := random.IntN(len(want)/page) * page
				copy(want[at:], bytes.Repeat([]byte{byte(random.IntN(4))}, page)) // A quarter of them are zeros.
				_, err = device.WriteAt(want[at:at+page], int64(at))
				rig.Check(t, err)
			}
			change(t, v, doSync, "")
		}
		rig.Check(t, device.Close())
		here.Unmount()
	}
	wantNoDivergence(t, n...)
}
