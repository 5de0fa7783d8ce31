package driver

import (
	"context"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

// gate is plugin code that waits while a file named after the volume is in the scratch directory.
const gate = `while [ -e "$DHV_PLUGIN_DIR/../gate-$DHV_VOLUME_NAME" ]; do sleep 0.02; done`

func closeGate(t *testing.T, d *rig.Driver, name string) (open func()) {
	t.Helper()
	rig.Write(t, d.Dir+"/gate-"+name, "")
	return func() { _ = syscall.Unlink(d.Dir + "/gate-" + name) }
}

func awaitCall(t *testing.T, d *rig.Driver, call string, times int) {
	t.Helper()
	sandbox.Await(t, "the plugin runs "+call, func() bool {
		return len(slices.DeleteFunc(d.Calls(), func(c string) bool { return c != call })) >= times
	})
}

func TestWorkOutlivesItsCallerAndARetryJoinsIt(t *testing.T) {
	d := scripted(t, gate, "")
	open := closeGate(t, d, "slow")
	ctx, leave := context.WithCancel(d.Context())
	left := make(chan error)
	go func() {
		_, err := d.Controller.CreateVolume(ctx, script("slow").Request())
		left <- err
	}()
	awaitCall(t, d, "create slow", 1)
	leave()
	rig.WantError(t, <-left, codes.Canceled)

	brief, cancel := context.WithTimeout(d.Context(), 50*time.Millisecond)
	defer cancel()
	_, err := d.Controller.CreateVolume(brief, script("slow").Request())
	rig.WantError(t, err, codes.DeadlineExceeded)
	if other := d.Create(script("other")); !slices.Equal(d.List(), []string{other.ID}) {
		t.Errorf("listed %q, want only the finished volume", d.List())
	}
	open()
	d.Create(script("slow"))
	wantCalls(t, d, "create slow", "create other")
}

func TestAVolumeIsNeitherListedNorMountableUntilItIsFilled(t *testing.T) {
	sandbox.NeedMounts(t)
	d := rig.Start(t)
	source := d.Create(rig.Spec{Name: "source"})
	rig.Write(t, source.Path()+"/f", "data")
	clone := rig.Spec{Name: "clone", FromVolume: source.ID}
	release := d.Hold("create.copy.before", func() error { _, err := d.TryCreate(clone); return err })

	half := rig.Volume{Driver: d, ID: slices.DeleteFunc(d.Entries("volumes"), func(e string) bool { return e == source.UUID() })[0] + "@n1"}
	rig.WantError(t, half.Stage(), codes.NotFound)
	if ids := d.List(); len(ids) != 1 {
		t.Errorf("listed %q, want only the source", ids)
	}
	// The copy pins its source against delete, and against nothing else.
	rig.WantError(t, source.Delete(), codes.FailedPrecondition, "being copied")
	_, err := d.Node.NodeGetVolumeStats(d.Context(), &csi.NodeGetVolumeStatsRequest{VolumeId: source.ID, VolumePath: source.Mount()})
	rig.Check(t, err)
	source.Unmount()

	d.Kill()
	_ = release()
	d.Start()
	d.AwaitReplay()
	rig.WantFile(t, half.Mount()+"/f", "data")
	rig.Check(t, source.Delete())
	if again := d.Create(clone); again.ID != half.ID {
		t.Errorf("a retry after the source's deletion gave %s, want %s", again.ID, half.ID)
	}
}

func TestAFailedStateWriteIsReturnedAndLosesNothing(t *testing.T) {
	for _, nth := range []string{"error 0", "error 1"} { // The intent, and the result.
		t.Run(nth, func(t *testing.T) {
			d := scripted(t, "", "")
			d.Arm("state.commit", nth)
			_, err := d.TryCreate(script("v"))
			rig.WantError(t, err, codes.Internal, "state.db")
			wantEmpty(t, d)
			v := d.Create(script("v"))
			rig.Write(t, v.Path()+"/f", "data")

			d.Arm("state.commit", nth)
			_, err = v.Expand(20 * rig.MiB)
			rig.WantError(t, err, codes.Internal, "state.db")
			if v.Size() != 10*rig.MiB {
				t.Errorf("a failed expansion reports %d bytes", v.Size())
			}
			rig.WantFile(t, v.Path()+"/f", "data")
			if resp, err := v.Expand(20 * rig.MiB); err != nil || resp.GetCapacityBytes() != 20*rig.MiB {
				t.Fatalf("the retry gave %v, %v", resp, err)
			}

			d.Arm("state.commit", nth)
			rig.WantError(t, v.Delete(), codes.Internal, "state.db")
			if !slices.Contains(d.List(), v.ID) {
				t.Error("the record is gone though its delete failed")
			}
			rig.Check(t, v.Delete())
			d.Restart()
			wantEmpty(t, d)
		})
	}
}

func TestExpansionConvergesAndAFailedOneChangesNothing(t *testing.T) {
	sandbox.NeedMounts(t)
	d := scripted(t, `case $DHV_CAPACITY_MIN_BYTES in
		$((11 << 20))) bytes=$((10 << 20)) ;;
		$((30 << 20))) echo '{"error":"pool is full"}'; exit 1 ;;
		$((40 << 20))) echo garbage; exit ;;
		esac`, "")
	v := d.Create(script("v"))
	rig.Write(t, v.Mount()+"/f", "data")
	_, err := v.Expand(11 * rig.MiB)
	rig.WantError(t, err, codes.OutOfRange, "unable to grow")
	rig.WantError(t, v.NodeExpand(30*rig.MiB), codes.Internal, "pool is full")
	_, err = v.Expand(40 * rig.MiB)
	rig.WantError(t, err, codes.Internal, "garbage")
	if again := d.Create(script("v")); again.ID != v.ID || again.Capacity != 10*rig.MiB || v.Problems() != "" {
		t.Fatalf("after failed expansions: %+v with problems %q", again, v.Problems())
	}

	// The node's expansion is enough by itself, and neither runs the plugin once the size is reached.
	rig.Check(t, v.NodeExpand(20*rig.MiB))
	rig.Check(t, v.NodeExpand(20*rig.MiB))
	if resp, err := v.Expand(15 * rig.MiB); err != nil || resp.GetCapacityBytes() != 20*rig.MiB || resp.GetNodeExpansionRequired() {
		t.Errorf("got %v, %v; want the 20 MiB that it has", resp, err)
	}
	wantCalls(t, d, slices.Repeat([]string{"create v"}, 5)...)
	rig.WantFile(t, v.Target()+"/f", "data")
}

func TestTheNextStartFinishesAnExpansionAndADelete(t *testing.T) {
	d := scripted(t, "", "")
	grown, deleted := d.Create(script("grown")), d.Create(script("deleted"))
	d.Arm("expand.intent.after", "kill")
	if _, err := grown.Expand(20 * rig.MiB); err == nil {
		t.Fatal("the driver was not killed")
	}
	d.Restart()
	d.AwaitReplay()
	d.Arm("delete.intent.after", "kill")
	if deleted.Delete() == nil {
		t.Fatal("the driver was not killed")
	}
	d.Restart()
	d.AwaitReplay()
	if grown.Size() != 20*rig.MiB || !slices.Equal(d.List(), []string{grown.ID}) || len(d.Entries("volumes")) != 1 {
		t.Errorf("size %d, volumes %q, entries %q", grown.Size(), d.List(), d.Entries("volumes"))
	}
}

func TestSIGTERMDrainsAndUnmountsNothing(t *testing.T) {
	sandbox.NeedMounts(t)
	d := scripted(t, gate, "")
	target := d.Create(rig.Spec{Name: "mounted"}).Mount()
	open := closeGate(t, d, "slow")
	created := make(chan error)
	go func() {
		_, err := d.TryCreate(script("slow"))
		created <- err
	}()
	awaitCall(t, d, "create slow", 1)
	d.Signal(syscall.SIGTERM)
	sandbox.Await(t, "the driver begins to stop", func() bool { return strings.Contains(d.Log(), "stopping") })
	open()
	rig.Check(t, <-created)
	if code := d.Wait(); code != 0 || len(sandbox.Mounts(target)) != 1 {
		t.Errorf("exit code %d, mounts %q", code, sandbox.Mounts(target))
	}
}
