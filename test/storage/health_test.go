package storage

import (
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

func storageProblems(t *testing.T, d *rig.Driver) string {
	t.Helper()
	resp, err := d.Node.NodeGetStorageHealth(d.Context(), &csi.NodeGetStorageHealthRequest{})
	rig.Check(t, err)
	var reasons []string
	for _, entry := range resp.GetBackendHealth() {
		reasons = append(reasons, entry.GetReason())
	}
	return strings.Join(reasons, ",")
}

// awaitProblem waits until all three calls about a volume's health give this reason alone, or none for "".
func awaitProblem(t *testing.T, v rig.Volume, reason string) {
	t.Helper()
	d := v.Driver
	sandbox.Await(t, "its problem is "+strconv.Quote(reason), func() bool { return v.Problems() == reason })
	node, err := d.Node.NodeGetVolumeHealth(d.Context(), &csi.NodeGetVolumeHealthRequest{VolumeId: v.ID})
	rig.Check(t, err)
	list, err := d.Controller.ControllerListVolumeHealth(d.Context(), &csi.ControllerListVolumeHealthRequest{})
	rig.Check(t, err)
	statuses, listed := node.GetVolumeHealth().GetHealthStatuses(), list.GetEntries()
	if reason == "" && len(statuses)+len(listed) == 0 {
		return
	}
	if len(statuses) != 1 || statuses[0].GetReason() != reason || len(listed) != 1 || listed[0].GetVolumeId() != v.ID {
		t.Errorf("want %q, but the node says %v and the list %v", reason, statuses, listed)
	}
}

func stats(t *testing.T, v rig.Volume) (bytes, inodes *csi.VolumeUsage) {
	t.Helper()
	resp, err := v.Driver.Node.NodeGetVolumeStats(v.Driver.Context(), &csi.NodeGetVolumeStatsRequest{VolumeId: v.ID, VolumePath: v.Target()})
	rig.Check(t, err)
	for _, usage := range resp.GetUsage() {
		if usage.GetUnit() == csi.VolumeUsage_BYTES {
			bytes = usage
		} else {
			inodes = usage
		}
	}
	return bytes, inodes
}

func TestStatsAreTheVolumesOwn(t *testing.T) {
	each(t, withLVM(withQuotas(directory, executable, imageExt4, imageXFS, deviceExt4), lvmExt4), func(t *testing.T, k kind) {
		v := k.create(t)
		v.Mount()
		empty, none := stats(t, v)
		rig.Check(t, fill(t, v.Driver.Create(k.named("neighbour")).Mount(), 12*mib))
		rig.Check(t, fill(t, v.Target(), 5*mib))
		for i := range 20 {
			rig.Check(t, os.WriteFile(filepath.Join(v.Target(), strconv.Itoa(i)), nil, 0o600))
		}
		sandbox.Run(t, "sync", "--file-system", v.Target())
		sandbox.Await(t, "the stats show 5 MiB and 21 files more", func() bool {
			bytes, inodes := stats(t, v)
			return (bytes.GetUsed()-empty.GetUsed()+mib/2)/mib == 5 && inodes.GetUsed()-none.GetUsed() == 21
		})
		bytes, inodes := stats(t, v)
		if bytes.GetTotal() > v.Capacity || bytes.GetTotal() < v.Capacity*7/10 || bytes.GetUsed()+bytes.GetAvailable() > bytes.GetTotal() {
			t.Errorf("a volume of %d bytes has %v", v.Capacity, bytes)
		}
		if limited := k.disk != "btrfs"; limited && (inodes.GetAvailable() == 0 || inodes.GetTotal() < inodes.GetUsed()) {
			t.Errorf("its inodes are %v", inodes)
		}
	})
}

func TestStatsOfRawBlockGiveItsSize(t *testing.T) {
	v := imageRaw.create(t)
	v.Mount()
	if bytes, inodes := stats(t, v); bytes.GetTotal() != v.Capacity || inodes != nil {
		t.Errorf("got %v and %v", bytes, inodes)
	}
}

func TestStatsDoNotWaitForAWalk(t *testing.T) {
	v := directory.create(t)
	rig.Check(t, fill(t, v.Mount(), 4*mib))
	v.Driver.Arm("usage.walk", "hold")
	if bytes, _ := stats(t, v); bytes.GetTotal() != v.Capacity || bytes.GetUsed() != 0 {
		t.Errorf("before any walk has ended it has %v", bytes)
	}
	v.Driver.Disarm("usage.walk")
	sandbox.Await(t, "the walk's figures show", func() bool {
		bytes, _ := stats(t, v)
		return bytes.GetUsed() >= 4*mib
	})
}

func TestLostDataIsReportedAndNotRemade(t *testing.T) {
	each(t, withQuotas(directory, imageExt4, imageRaw), func(t *testing.T, k kind) {
		v := k.create(t)
		v.Mount()
		put(t, v, "data")
		v.Unmount()
		awaitProblem(t, v, "")
		aside := filepath.Join(v.Driver.DataDir, "aside")
		rig.Check(t, os.Rename(v.Path(), aside))
		awaitProblem(t, v, "DataGone")
		v.Driver.Restart()
		rig.WantError(t, v.Stage(), codes.FailedPrecondition, "gone")
		if _, err := v.Expand(2 * v.Capacity); err == nil || exists(v.Path()) {
			t.Fatal("an empty volume took its place")
		}
		rig.Check(t, os.Rename(aside, v.Path()))
		v.Mount()
		wantText(t, v, "data")
		awaitProblem(t, v, "")
	})
}

func TestPluginTroubleShowsInHealth(t *testing.T) {
	v := executable.create(t)
	d := v.Driver
	rig.Check(t, os.Remove(filepath.Join(d.PluginDir, "script")))
	d.Restart()
	awaitProblem(t, v, "PluginMissing")
	d.Plugin("script", rig.Script("exit 1", ""))
	d.Restart()
	awaitProblem(t, v, "ReplayFailed")
	d.Plugin("script", rig.Script("", ""))
	v.Mount()
	awaitProblem(t, v, "")
}

func TestAdvisoryVolumeOverItsSizeIsUnhealthyUntilExpanded(t *testing.T) {
	v := directory.create(t)
	rig.Check(t, fill(t, v.Mount(), v.Capacity+mib))
	awaitProblem(t, v, "OverSize")
	expand(t, v, 2*v.Capacity)
	awaitProblem(t, v, "")
}

func TestAbsentDiskIsAnErrorAndNotAnEmptyDirectory(t *testing.T) {
	disk := sandbox.Disk(t, "ext4", 256*mib)
	d := rig.Start(t, "--disk", "extra="+disk)
	spec := imageExt4.named("volume")
	spec.Params["disk"] = "extra"
	v := d.Create(spec)
	v.Mount()
	put(t, v, "data")
	v.Unmount()
	sandbox.Await(t, "the disk unmounts", func() bool { return unix.Unmount(disk, 0) == nil })
	d.Restart()

	awaitProblem(t, v, "DiskAbsent")
	spec.Name = "another"
	_, err := d.TryCreate(spec)
	for _, err := range []error{err, v.Stage(), v.Delete()} {
		rig.WantError(t, err, codes.FailedPrecondition, `"extra"`)
	}
	if entries, _ := os.ReadDir(disk); len(entries) > 0 || storageProblems(t, d) != "DiskAbsent" || capacity(t, d, spec.Params).GetAvailableCapacity() != 0 {
		t.Errorf("its mount point holds %v, or it is offered, with the problems %q", entries, storageProblems(t, d))
	}
	sandbox.Run(t, "mount", "-o", "loop", disk+".img", disk)
	v.Mount()
	wantText(t, v, "data")
	awaitProblem(t, v, "")
}
