package storage

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/hostpath-csi/hostpath-csi/internal/linux/durable"
	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

func capacity(t *testing.T, d *rig.Driver, params rig.Params) *csi.GetCapacityResponse {
	t.Helper()
	resp, err := d.Controller.GetCapacity(d.Context(), &csi.GetCapacityRequest{Parameters: params})
	rig.Check(t, err)
	return resp
}

func thin(name string, bytes int64) rig.Spec {
	return rig.Spec{Name: name, Bytes: bytes, Block: true, Params: rig.Params{"plugin": "image", "thin": "true"}}
}

func TestRacingCreatesNeverOverpromiseADisk(t *testing.T) {
	each(t, withQuotas(imageRaw), func(t *testing.T, k kind) {
		const size = 100 * mib
		d := k.prepare(t, rig.GiB, "--reserve", "30%").Start()
		params := k.named("").Params
		room := capacity(t, d, params).GetAvailableCapacity()
		var made atomic.Int64
		var wg sync.WaitGroup
		for i := range 20 {
			wg.Go(func() {
				spec := k.named(strconv.Itoa(i))
				spec.Bytes = size
				if _, err := d.TryCreate(spec); err == nil {
					made.Add(1)
				} else if status.Code(err) != codes.ResourceExhausted {
					t.Error(err)
				}
			})
		}
		wg.Wait()
		if made.Load() < room/size || made.Load()*size > rig.GiB*7/10 {
			t.Errorf("%d volumes were made where %d MiB were offered", made.Load(), room/mib)
		}
		d.Restart()
		if left := capacity(t, d, params).GetMaximumVolumeSize().GetValue(); left >= size {
			t.Errorf("after a restart %d bytes are offered", left)
		}
		for _, id := range d.List() {
			rig.Check(t, rig.Volume{ID: id, Driver: d}.Delete())
		}
		sandbox.Await(t, "the room returns", func() bool { return capacity(t, d, params).GetAvailableCapacity() >= room-4*mib })
	})
}

func TestLargestVolumeOnOfferCanBeMadeAndNoLarger(t *testing.T) {
	each(t, withQuotas(imageExt4, imageExt4.on("btrfs")), func(t *testing.T, k kind) {
		d := k.prepare(t, rig.GiB).Start()
		spec := k.named("largest")
		d.AwaitReplay()
		largest := capacity(t, d, spec.Params).GetMaximumVolumeSize().GetValue()
		spec.Bytes = largest + 8*mib
		_, err := d.TryCreate(spec)
		rig.WantError(t, err, codes.ResourceExhausted, `"default"`)
		spec.Bytes = largest
		d.Create(spec)
	})
}

// A filesystem such as btrfs shows what a volume has taken only later, and the driver must not promise it again.
func TestRoomThatWasJustTakenIsNotPromisedAgain(t *testing.T) {
	each(t, []kind{imageRaw.on("btrfs"), imageRaw.on("xfs"), imageRaw.on("ext4")}, func(t *testing.T, k kind) {
		const size = 16 * mib
		d := k.prepare(t, rig.GiB).Start()
		// With this file, the free space is the limit, and not the sum of what has been promised.
		sandbox.Run(t, "fallocate", "--length", "500M", filepath.Join(filepath.Dir(d.DataDir), "other"))
		rig.Check(t, durable.SyncFilesystem(d.DataDir))
		d.AwaitReplay()
		offered := func() int64 { return capacity(t, d, k.named("").Params).GetMaximumVolumeSize().GetValue() }
		first := offered()
		for i := range int64(8) {
			spec := k.named(fmt.Sprint("volume-", i))
			spec.Bytes = size
			d.Create(spec)
			if got, want := offered(), first-(i+1)*size; got > want+4*mib || got < want-8*mib {
				t.Fatalf("%d MiB are offered after %d volumes, want %d", got/mib, i+1, want/mib)
			}
		}
	})
}

func TestBlocksThatBtrfsHasReplacedDoNotCountAgainstARequest(t *testing.T) {
	t.Parallel()
	k := imageRaw.on("btrfs")
	d := k.prepare(t, rig.GiB).Start()
	overwrite := func() {
		other := filepath.Join(filepath.Dir(d.DataDir), "other")
		sandbox.Run(t, "dd", "if=/dev/zero", "of="+other, "bs=1M", "count=100", "conv=notrunc,fsync")
	}
	for range 2 {
		overwrite()
		rig.Check(t, durable.SyncFilesystem(d.DataDir))
	}
	d.AwaitReplay()
	spec := k.named("largest")
	spec.Bytes = capacity(t, d, spec.Params).GetMaximumVolumeSize().GetValue()
	overwrite()
	d.Create(spec)
}

func TestOvercommitAndCopiedSnapshotsAreCounted(t *testing.T) {
	d := imageRaw.prepare(t, rig.GiB, "--overcommit", "2", "--reserve", "0").Start()
	v := d.Create(thin("first", 1200*mib))
	v.Mount()
	device := open(t, v)
	rig.Check(t, errors.Join(sandbox.Append(device, 200*mib), device.Close()))
	id := snapshot(t, v, "snapshot")
	_, err := d.TryCreate(thin("second", 700*mib))
	rig.WantError(t, err, codes.ResourceExhausted)

	d.Create(rig.Spec{Name: "advisory", Bytes: roomy})
	rig.Check(t, d.DeleteSnapshot(id))
	d.Create(thin("second", 700*mib))
}

func TestVolumesGoToTheDiskThatIsNamedOrHasRoomOrCanEnforce(t *testing.T) {
	quotas := sandbox.QuotaDisk(t, sandbox.QuotaKinds()[0], 2*rig.GiB)
	d := imageRaw.prepare(t, 256*mib, "--disk", "large="+quotas).Start()
	onLarge := func(v rig.Volume) bool { return exists(filepath.Join(quotas, "volumes", v.UUID())) }

	all, small := capacity(t, d, thin("", 0).Params), capacity(t, d, rig.Params{"plugin": "image", "disk": "default"})
	if rest := all.GetAvailableCapacity() - all.GetMaximumVolumeSize().GetValue(); rest/(4*mib)-small.GetAvailableCapacity()/(4*mib) > 1 || rest == 0 {
		t.Errorf("all disks offer %v, and the small one %v", all, small)
	}
	named := thin("named", mib)
	named.Params["disk"] = "large"
	if onLarge(d.Create(thin("small", mib))) || !onLarge(d.Create(thin("big", 400*mib))) || !onLarge(d.Create(named)) {
		t.Error("an image is on the wrong disk")
	}
	spec := rig.Spec{Name: "quota", Bytes: 8 * mib, Params: rig.Params{"plugin": "quota"}}
	if !onLarge(d.Create(spec)) {
		t.Error("the quota volume is on the wrong disk")
	}
	spec.Name, spec.Params["disk"] = "unenforced", "default"
	_, err := d.TryCreate(spec)
	rig.WantError(t, err, codes.FailedPrecondition, "tune2fs")
	if got := capacity(t, d, spec.Params).GetAvailableCapacity(); got != 0 {
		t.Errorf("a disk without quotas offers %d bytes", got)
	}
	spec.Params["disk"] = "other"
	_, err = d.TryCreate(spec)
	rig.WantError(t, err, codes.InvalidArgument, "default, large")
}

func TestDisksOnOneFilesystemShareItsRoom(t *testing.T) {
	for filesystem, mkdir := range map[string][]string{"ext4": {"mkdir"}, "btrfs": {"btrfs", "subvolume", "create"}} {
		d := imageRaw.on(filesystem).prepare(t, rig.GiB)
		second := filepath.Join(filepath.Dir(d.DataDir), "second")
		sandbox.Run(t, mkdir[0], append(mkdir[1:], second)...)
		d.Args = []string{"--disk", "second=" + second}
		d.Start().Create(thin("first", 600*mib))
		if _, err := d.TryCreate(thin("second", 600*mib)); status.Code(err) != codes.ResourceExhausted {
			t.Errorf("on %s the same room was promised twice: %v", filesystem, err)
		}
	}
}

func TestQuotaPluginWithoutQuotasSaysHowToEnableThem(t *testing.T) {
	d := directory.on("btrfs").prepare(t, rig.GiB).Start()
	spec := quotaOn("btrfs").named("volume")
	_, err := d.TryCreate(spec)
	rig.WantError(t, err, codes.FailedPrecondition, "btrfs quota enable")
	sandbox.Run(t, "btrfs", "quota", "enable", d.DataDir)
	d.Signal(unix.SIGHUP)
	sandbox.Await(t, "the plugin is healthy", func() bool {
		_, err := d.TryCreate(spec)
		return err == nil
	})
}

func TestFullDiskStillDeletesAndTheSpaceReturns(t *testing.T) {
	each(t, withQuotas(imageExt4, imageExt4.on("xfs"), directory), func(t *testing.T, k kind) {
		d := k.prepare(t, 400*mib).Start()
		spec := k.named("volume")
		spec.Bytes = 96 * mib
		v := d.Create(spec)
		rig.Check(t, fill(t, v.Mount(), 64*mib))
		exhaust(t, filepath.Dir(d.DataDir), 0)
		if got := v.Problems(); got != "DiskFull" || storageProblems(t, d) != "DiskFull" {
			t.Errorf("its problems are %q, and the node's %q", got, storageProblems(t, d))
		}
		if k.plugin != "mkdir" {
			_, err := d.TryCreate(k.named("more"))
			rig.WantError(t, err, codes.ResourceExhausted)
		}
		v.Unmount()
		rig.Check(t, v.Delete())
		sandbox.Await(t, "the space returns", func() bool {
			_, err := d.TryCreate(k.named("more"))
			return err == nil && storageProblems(t, d) == ""
		})
	})
}

func TestThickImageTakesWritesOnAFullDisk(t *testing.T) {
	v := imageExt4.prepare(t, 128*mib).Start().Create(imageExt4.named("volume"))
	v.Mount()
	hog := exhaust(t, filepath.Dir(v.Driver.DataDir), 0)
	rig.Check(t, fill(t, v.Target(), 20*mib))
	rig.Check(t, os.Remove(hog))
	v.Unmount()
	awaitNoLoops(t, v.Driver)
	sandbox.Run(t, "e2fsck", "-fn", v.Path())
}
