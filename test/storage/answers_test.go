package storage

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"testing"
	"unsafe"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"
	mount "k8s.io/mount-utils"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

// These tests hold the driver's answers against what Kubernetes and Nomad do with them.

// The kubelet never unstages while another mount shows what the staging path shows.
func TestNoOtherMountShowsWhatTheStagingPathShows(t *testing.T) {
	tmpfs, loopfs := kind{"tmpfs", "ext4", directory.spec, "tmpfs"}, kind{"loopfs", "ext4", directory.spec, "loopfs"}
	each(t, withQuotas(directory, executable, tmpfs, loopfs, imageExt4, deviceExt4), func(t *testing.T, k kind) {
		d := k.prepare(t, roomy)
		d.Example("tmpfs")
		d.Example("loopfs")
		v := d.Start().Create(k.named("volume"))
		v.Mount()
		rig.Check(t, v.Unpublish(v.Target()))
		references, err := mount.NewWithoutSystemd("").GetMountRefs(v.Staging())
		if rig.Check(t, err); len(references) > 0 {
			t.Errorf("the kubelet would wait for %q", references)
		}
		d.Restart()
		rig.WantError(t, v.Delete(), codes.FailedPrecondition)
		rig.Check(t, errors.Join(v.Unstage(), v.Delete()))
	})
}

func TestAnExpansionWithoutRoomCanBeCorrected(t *testing.T) {
	each(t, withQuotas(imageRaw, imageXFS, kind{"loopfs", "ext4", imageXFS.spec, "loopfs"}), func(t *testing.T, k kind) {
		d := k.prepare(t, roomy)
		d.Example("loopfs")
		v := d.Start().Create(k.named("volume"))
		v.Mount()
		_, err := v.Expand(10 << 40)
		rig.WantError(t, err, codes.OutOfRange, "room")
		rig.WantError(t, v.NodeExpand(10<<40), codes.OutOfRange, "room")
		_, err = v.Expand(2 * v.Bytes)
		if rig.Check(t, errors.Join(err, v.NodeExpand(2*v.Bytes))); v.Size() != 2*v.Bytes {
			t.Errorf("it has %d bytes", v.Size())
		}
	})
}

func TestSnapshotsThatShareBlocksReserveNothing(t *testing.T) {
	each(t, []kind{quotaOn("btrfs"), imageExt4.on("btrfs"), imageExt4.on("xfs")}, func(t *testing.T, k kind) {
		d, spec := k.prepare(t, roomy).Start(), k.named("volume")
		spec.Bytes = 4 * rig.GiB
		if k.plugin == "image" {
			spec.Params["thin"] = "true"
		}
		v := d.Create(spec)
		rig.Check(t, fill(t, v.Mount(), 49*mib))
		slack := int64(0)
		if k.plugin == "quota" {
			// Its first snapshot has the room to overwrite it kept free, and each has some metadata.
			snapshot(t, v, "first")
			slack = 8 * mib
		}
		before := capacity(t, d, spec.Params).GetAvailableCapacity()
		for _, name := range []string{"one", "two", "three"} {
			snapshot(t, v, name)
		}
		d.Run("volume", "export", "volume", d.Dir+"/volume.tar")
		d.Restart()
		if after := capacity(t, d, spec.Params).GetAvailableCapacity(); after < before-slack || after > before+slack {
			t.Errorf("%d bytes were on offer, and %d are", before, after)
		}
	})
}

// Kubernetes refuses a claim that is smaller than its snapshot's size.
func TestASnapshotRestoresAtTheSizeThatWasAskedFor(t *testing.T) {
	each(t, withQuotas(directory, executable, imageExt4, imageXFS, imageRaw, deviceExt4), func(t *testing.T, k kind) {
		d, spec := k.prepare(t, roomy).Start(), k.named("volume")
		spec.Bytes = 100e6
		v := d.Create(spec)
		for _, asked := range []int64{100e6, 400e6} {
			_, err := v.Expand(asked)
			rig.Check(t, err)
			taken, err := d.Controller.CreateSnapshot(d.Context(), &csi.CreateSnapshotRequest{Name: fmt.Sprint(asked), SourceVolumeId: v.ID})
			if rig.Check(t, err); taken.GetSnapshot().GetSizeBytes() != asked {
				t.Errorf("the snapshot of a volume of %d bytes has %d", asked, taken.GetSnapshot().GetSizeBytes())
			}
			spec.Name, spec.Bytes, spec.FromSnapshot = fmt.Sprint("restored-", asked), asked, taken.GetSnapshot().GetSnapshotId()
			d.Create(spec).Mount()
		}
	})
}

func TestANewVolumeIsEmptyAndStaysSoWhenItGrows(t *testing.T) {
	each(t, withQuotas(directory, imageExt4, imageXFS, deviceExt4), func(t *testing.T, k kind) {
		v := k.create(t)
		for _, bytes := range []int64{v.Bytes, 2 * v.Bytes} {
			_, err := v.Expand(bytes)
			rig.Check(t, err)
			if entries := sandbox.Run(t, "ls", "-A", v.Mount()); entries != "" {
				t.Errorf("at %d bytes it holds %q", bytes, entries)
			}
			v.Unmount()
		}
	})
}

func TestTheLargestVolumeOnOfferFitsWithoutAReserve(t *testing.T) {
	kinds := withQuotas(imageExt4, imageExt4.on("xfs"), imageExt4.on("btrfs"), imageRaw.on("btrfs"), imageXFS.on("btrfs"))
	each(t, kinds, func(t *testing.T, k kind) {
		for _, diskBytes := range []int64{rig.GiB, roomy, 64 * rig.GiB} {
			d, spec := k.prepare(t, diskBytes, "--reserve", "0").Start(), k.named("largest")
			spec.Bytes = capacity(t, d, spec.Params).GetMaximumVolumeSize().GetValue()
			if spec.Bytes < diskBytes*3/4 {
				t.Errorf("a disk of %d bytes offers only %d", diskBytes, spec.Bytes)
			}
			v := d.Create(spec)
			v.Mount()
			put(t, v, "fits")
		}
	})
}

func TestABoundDirectoryHasItsOwnStats(t *testing.T) {
	d := directory.prepare(t, roomy)
	d.Plugin("bind", rig.Script(`mkdir -p "$dir" "$dir.real"; mountpoint -q "$dir" || mount --bind "$dir.real" "$dir"`, ""))
	v := d.Start().Create(rig.Spec{Name: "v", Bytes: 6 * rig.GiB, Params: rig.Params{"plugin": "bind"}})
	rig.Check(t, errors.Join(fill(t, v.Mount(), 4*mib), fill(t, d.DataDir, 64*mib)))
	sandbox.Await(t, "the stats are the volume's", func() bool {
		stats, err := d.Node.NodeGetVolumeStats(d.Context(), &csi.NodeGetVolumeStatsRequest{VolumeId: v.ID, VolumePath: v.Target()})
		rig.Check(t, err)
		return stats.GetUsage()[0].GetTotal() == v.Bytes && stats.GetUsage()[0].GetUsed()/mib == 4
	})
}

func TestSimpleQuotasAreRefusedWithTheFix(t *testing.T) {
	// The tools may be too old to ask for them, so this is BTRFS_IOC_QUOTA_CTL with ENABLE_SIMPLE_QUOTA.
	const quotaControl, enableSimple = 0xc0109428, 4
	d := directory.on("btrfs").prepare(t, rig.GiB)
	disk, err := os.Open(filepath.Dir(d.DataDir))
	rig.Check(t, err)
	_, _, errno := unix.Syscall(unix.SYS_IOCTL, disk.Fd(), quotaControl, uintptr(unsafe.Pointer(&[2]uint64{enableSimple})))
	if rig.Check(t, disk.Close()); errno != 0 {
		sandbox.Skip(t, "needs Linux 6.7, for simple quotas: "+errno.Error())
	}
	_, err = d.Start().TryCreate(quotaOn("btrfs").named("volume"))
	rig.WantError(t, err, codes.FailedPrecondition, "simple quotas", "btrfs quota disable")
}
