package storage

import (
	"os"
	"path/filepath"
	"testing"

	"google.golang.org/grpc/codes"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

// wantThawed thaws the volume if need be, or its unmount would leave a device for good.
func wantThawed(t *testing.T, v rig.Volume) {
	t.Helper()
	if sandbox.Thaw(v.Target()) {
		t.Error("the filesystem was left frozen")
	}
}

func TestDiskThatFillsDuringACopyLeavesNothingBehind(t *testing.T) {
	each(t, []kind{imageExt4, directory}, func(t *testing.T, k kind) {
		d := k.prepare(t, 256*mib).Start()
		v := d.Create(k.named("volume"))
		rig.Check(t, fill(t, v.Mount(), 12*mib))
		release := d.Hold("snapshot.copy.before", func() error {
			_, err := v.Snapshot("snapshot", nil)
			return err
		})
		hog := exhaust(t, filepath.Dir(d.DataDir), 4*mib)
		rig.WantError(t, release(), codes.ResourceExhausted)
		wantThawed(t, v)
		wantNoSnapshot(t, d)
		rig.Check(t, os.Remove(hog))
		snapshot(t, v, "snapshot")
	})
}

func TestKillWhileFrozenIsThawedAtTheNextStart(t *testing.T) {
	each(t, []kind{imageExt4, imageXFS.on("xfs"), deviceExt4}, func(t *testing.T, k kind) {
		for _, unmounted := range []bool{false, true} {
			v := k.create(t)
			d := v.Driver
			v.Mount()
			put(t, v, "data")
			d.Arm("freeze.frozen", "kill")
			if _, err := v.Snapshot("snapshot", nil); err == nil {
				t.Fatal("the driver was not killed")
			}
			d.Kill()
			if unmounted {
				sandbox.Run(t, "umount", v.Target(), v.Staging())
			}
			d.Start()
			v.Mount()
			wantThawed(t, v)
			wantNoSnapshot(t, d)
			wantText(t, v, "data")
			v.Unmount()
			rig.Check(t, v.Delete())
		}
	})
}

func TestSomeoneElsesFreezeIsLeftInPlace(t *testing.T) {
	v := imageExt4.create(t)
	sandbox.Run(t, "fsfreeze", "--freeze", v.Mount())
	_, err := v.Snapshot("snapshot", nil)
	if !sandbox.Thaw(v.Target()) || err != nil {
		t.Errorf("it was thawed, or the snapshot failed: %v", err)
	}
}

func TestTeardownDoesNotWaitForAFrozenCopy(t *testing.T) {
	v := imageExt4.create(t)
	v.Mount()
	put(t, v, "data")
	release := v.Driver.Hold("freeze.frozen", func() error {
		_, err := v.Snapshot("snapshot", nil)
		return err
	})
	stats(t, v)
	v.Unmount()
	rig.WantError(t, v.Delete(), codes.FailedPrecondition, "being copied")
	rig.Check(t, release())
	awaitNoLoops(t, v.Driver)
}

func TestStalledCopyLetsTheWorkloadGoOn(t *testing.T) {
	v := deviceExt4.create(t)
	d := v.Driver
	v.Mount()
	release := d.Hold("freeze.frozen", func() error {
		_, err := v.Snapshot("snapshot", nil)
		return err
	})
	// The snapshot's disk stops taking writes. The volume's device is on another.
	disk := filepath.Dir(d.DataDir)
	sandbox.Run(t, "fsfreeze", "--freeze", disk)
	defer sandbox.Thaw(disk)
	d.Disarm("freeze.frozen")
	written := make(chan error, 1)
	go func() { written <- os.WriteFile(v.Target()+"/file", []byte("data"), 0o600) }()
	defer sandbox.Thaw(v.Target())
	sandbox.Await(t, "the workload's write goes through", func() bool { return len(written) > 0 })
	rig.Check(t, <-written)
	sandbox.Thaw(disk)
	// A second try, with nothing frozen, stands only if the volume then holds still.
	if err := release(); err != nil {
		rig.WantError(t, err, codes.FailedPrecondition, "changed")
		wantNoSnapshot(t, d)
		return
	}
	spec := deviceExt4.named("restored")
	spec.FromSnapshot = snapshot(t, v, "snapshot")
	rig.WantFile(t, d.Create(spec).Mount()+"/file", "data")
}
