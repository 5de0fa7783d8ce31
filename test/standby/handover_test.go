package standby_test

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"google.golang.org/grpc/codes"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

func TestAVolumeFollowsItsWorkload(t *testing.T) {
	for name, kind := range map[string]struct {
		storage rig.Storage
		plugin  string
	}{"image in a pool": {rig.OnPool, "image"}, "image on btrfs": {rig.OnBtrfs, "image"}, "subvolume": {rig.OnBtrfs, "quota"}} {
		t.Run(name, func(t *testing.T) {
			n := start(t, 3, kind.storage)
			v := n[1].CreateOn(image(2, "plugin", kind.plugin), "n1")
			wantTopology(t, v, "n1", "n2", "n3")

			last := "first"
			v.On(n[0]).Store(last)
			for i, next := range []int{1, 2, 0, 2, 1} {
				here := v.On(n[next])
				file := filepath.Join(here.Mount(), "file")
				rig.WantFile(t, file, last)
				last = fmt.Sprint("turn ", i)
				rig.Write(t, file, last)
				here.Unmount()
				if ids := n[0].List(); !slices.Equal(ids, []string{v.ID}) {
					t.Fatalf("the list is %q", ids)
				}
			}
			if told := on(t, n[1], v); told.GetEpoch() != 5 || told.GetPromotions() != 0 {
				t.Fatalf("its primary tells %v", told)
			}
			wantNoDivergence(t, n...)
			if again := n[2].CreateOn(v.Spec, "n1"); again.ID != v.ID {
				t.Fatalf("a repeated create has made %s", again.ID)
			}
			rig.Check(t, v.On(n[0]).Delete())
			for _, node := range n {
				awaitNothing(t, node, v)
			}
		})
	}
}

func TestRawBlockFollowsItsWorkload(t *testing.T) {
	n := start(t, 2, rig.OnXFS)
	spec := image(1)
	spec.Block = true
	v := n[0].CreateOn(spec, "n1")
	last := make([]byte, 4096)
	for i := range 3 {
		here := v.On(n[i%2])
		device, err := os.OpenFile(here.Mount(), os.O_RDWR, 0)
		rig.Check(t, err)
		got := make([]byte, len(last))
		if _, err := device.ReadAt(got, rig.MiB); err != nil || !bytes.Equal(got, last) {
			t.Fatalf("turn %d reads other data: %v", i, err)
		}
		last = bytes.Repeat([]byte{byte('a' + i)}, len(last))
		_, err = device.WriteAt(last, rig.MiB) // Nothing syncs it but the unmount.
		rig.Check(t, errors.Join(err, device.Close()))
		here.Unmount()
	}
}

func TestAHandoverWaitsForTheLastUser(t *testing.T) {
	n := start(t, 2, rig.OnXFS)
	v := n[0].CreateOn(image(1), "n1")
	rig.Write(t, filepath.Join(v.Mount(), "file"), "kept")
	rig.WantError(t, stageWithin(v.On(n[1]), 3*time.Second), codes.FailedPrecondition, `node "n1"`, "in use", "stop the workload")

	// A container's own mount outlives the driver's.
	other := filepath.Join(n[0].Dir, "container")
	rig.Check(t, os.Mkdir(other, 0o700))
	sandbox.Run(t, "mount", "--bind", v.Target(), other)
	v.Unmount()
	staged := make(chan error, 1)
	go func() { staged <- v.On(n[1]).Stage() }()
	if _, err := v.ChangeHomes(doSync, ""); err != nil || len(staged) > 0 {
		t.Fatalf("it was handed over under a user, or could not be synced: %v", err)
	}
	rig.Write(t, filepath.Join(other, "file"), "late")
	sandbox.Run(t, "umount", other)
	rig.Check(t, <-staged)
	v.On(n[1]).WantStored("late")
}

func TestAStopHandsOverWhatHasNoPublish(t *testing.T) {
	t.Parallel()
	fleet := rig.StartFleet(t, 2, rig.OnXFS)
	n := fleet.Nodes
	staged, busy := n[0].CreateOn(image(1), "n1"), image(1)
	busy.Name = "busy"
	published := n[0].CreateOn(busy, "n1")
	published.Mount()
	rig.Write(t, filepath.Join(staged.Mount(), "file"), "drained")
	rig.Check(t, staged.Unpublish(staged.Target()))

	fleet.List(n[1]) // As on a drain, its address leaves discovery first.
	n[0].Stop()
	staged.On(n[1]).WantStored("drained")
	if role := on(t, n[1], published).GetRole(); role != "standby" {
		t.Fatalf("the volume in use has gone to a node that is now its %s", role)
	}
	rig.Write(t, filepath.Join(published.Target(), "file"), "still mounted")
}

func TestALostGrantIsDeliveredByAsking(t *testing.T) {
	n := start(t, 2, rig.OnXFS)
	v := n[0].CreateOn(image(1), "n1")
	v.Store("granted")
	n[0].Arm("replica.granted", "kill")
	// Every answer carries the record, so one that is sent between the commit and the kill delivers the grant after all.
	if err := stageWithin(v.On(n[1]), 3*time.Second); err != nil {
		rig.WantError(t, err, codes.Unavailable, "volume promote")
	} else {
		v.On(n[1]).WantStored("granted")
	}
	n[0].Wait()
	n[0].Start()
	v.On(n[0]).Store("back") // The standby takes over, and hands it back.
	v.On(n[1]).WantStored("back")
	wantNoDivergence(t, n...)
}

func TestAnOldStateGivesNoRightToMount(t *testing.T) {
	n := start(t, 2, rig.OnXFS, "--keep-deleted", "1h")
	v := n[0].CreateOn(image(0), "n1")
	moved := n[0].CreateOn(rig.Spec{Name: "moved", Bytes: rig.MiB}, "n1")
	v.Store("old")
	spec := image(0)
	spec.Name = "returned"
	returned := n[0].CreateOn(spec, "n1")
	for i := range 10 {
		rig.Check(t, returned.Modify(rig.Params{"sync-interval": fmt.Sprint(i+1, "h")}))
	}
	statePath := filepath.Join(n[0].DataDir, "state.db")
	n[0].Kill()
	old, err := os.ReadFile(statePath)
	rig.Check(t, err)
	n[0].Start()
	change(t, v, add, "n2")
	change(t, moved, move, "n2")
	v.On(n[1]).Store("new")
	// Its revisions begin anew with each stay, and the state's record may have the higher one.
	change(t, returned, move, "n2")
	change(t, returned, add, "n1")

	n[0].Kill()
	n[1].Kill()
	rig.Check(t, os.WriteFile(statePath, old, 0o600))
	n[0].Start()
	rig.WantError(t, stageWithin(v, 2*time.Second), codes.Unavailable, `node "n2"`)
	rig.WantError(t, stageWithin(returned, 2*time.Second), codes.Unavailable, `node "n2"`)
	rig.WantError(t, moved.Stage(), codes.NotFound)
	n[1].Start()
	v.WantStored("new")
}

func TestWhatIsWrittenByHandIsHandedOverToo(t *testing.T) {
	for plugin, storage := range map[string]rig.Storage{"image": rig.OnXFS, "quota": rig.OnBtrfs} {
		t.Run(plugin, func(t *testing.T) {
			n := start(t, 2, storage)
			v := n[0].CreateOn(image(1, "plugin", plugin), "n1")
			v.Store("mounted")
			change(t, v, doSync, "")

			own, how := filepath.Join(n[0].Dir, "own"), map[string]string{"image": "loop", "quota": "bind"}
			rig.Check(t, os.Mkdir(own, 0o700))
			sandbox.Run(t, "mount", "-o", how[plugin], v.Path(), own)
			rig.Write(t, filepath.Join(own, "file"), "repaired")
			if err := stageWithin(v.On(n[1]), 2*time.Second); err == nil {
				t.Fatal("it was handed over under the operator's own mount")
			}
			sandbox.Run(t, "umount", own)
			v.On(n[1]).WantStored("repaired")
			wantNoDivergence(t, n...)
		})
	}
}
