package storage

import (
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"

	"google.golang.org/grpc/codes"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

// discard gives back what a mounted volume doesn't use, if its device lets it.
func discard(v rig.Volume) {
	if v.Block {
		_ = exec.Command("blkdiscard", "--force", v.Target()).Run()
	} else {
		_ = exec.Command("fstrim", v.Target()).Run()
	}
}

func wantThick(t *testing.T, v rig.Volume, when string) {
	t.Helper()
	if got := allocated(t, v.Path()); got < v.Size() {
		t.Errorf("%s, %d of its %d bytes are allocated", when, got, v.Size())
	}
}

// awaitLazyInit waits for the kernel to zero the inode tables of a mounted ext4 image, if it means to.
func awaitLazyInit(t *testing.T, v rig.Volume) {
	t.Helper()
	if v.Filesystem != "ext4" {
		return
	}
	device := sandbox.Run(t, "findmnt", "--noheadings", "--output", "SOURCE", v.Target())
	const settled = `grep -qx noinit_itable "/proc/fs/ext4/${0##*/}/options" || ! dumpe2fs "$0" | grep '^Group [0-9]' | grep -qv ITABLE_ZEROED`
	sandbox.Await(t, "the inode tables are zeroed", func() bool { return exec.Command("sh", "-c", settled, device).Run() == nil })
}

func TestThickImageStaysAllocated(t *testing.T) {
	each(t, []kind{imageExt4, imageXFS, imageRaw, imageExt4.on("xfs")}, func(t *testing.T, k kind) {
		v := k.create(t)
		wantThick(t, v, "when new")
		v.Mount()
		put(t, v, "data")
		discard(v)
		awaitLazyInit(t, v)
		v.Unmount()
		wantThick(t, v, "after use")

		spec := k.named("clone")
		spec.FromVolume = v.ID
		wantThick(t, v.Driver.Create(spec), "as a clone")

		expand(t, v, 600*mib)
		v.Mount()
		awaitLazyInit(t, v)
		v.Unmount()
		wantThick(t, v, "after growth")
	})
}

func TestThickImageMayTakeMostOfItsDisk(t *testing.T) {
	each(t, []kind{imageExt4, imageExt4.on("xfs"), imageExt4.on("btrfs")}, func(t *testing.T, k kind) {
		d := k.prepare(t, rig.GiB).Start()
		spec := k.named("large")
		largest := capacity(t, d, spec.Params).GetMaximumVolumeSize().GetValue()
		spec.Bytes = largest - 32*mib
		v := d.Create(spec)
		expand(t, v, largest-16*mib)
		wantThick(t, v, "when grown")
	})
}

func TestThinImageTakesOnlyWhatIsUsed(t *testing.T) {
	each(t, []kind{imageExt4, imageRaw}, func(t *testing.T, k kind) {
		spec := k.named("thin")
		spec.Bytes, spec.Params["thin"] = 256*mib, "true"
		v := k.prepare(t, roomy).Start().Create(spec)
		v.Mount()
		file := open(t, v)
		rig.Check(t, sandbox.Append(file, 64*mib))
		rig.Check(t, file.Close())
		used := allocated(t, v.Path())
		if used < 64*mib || used > 88*mib { // ext4 allocates its journal
			t.Errorf("%d bytes are allocated for 64 MiB of data", used)
		}
		if !v.Block {
			rig.Check(t, os.Remove(file.Name()))
			sandbox.Run(t, "sync", "--file-system", v.Target())
		}
		sandbox.Await(t, "the space comes back", func() bool {
			discard(v)
			return allocated(t, v.Path()) < used-60*mib
		})
	})
}

func TestImageHoldsOneDeviceFromFirstUseToLast(t *testing.T) {
	each(t, []kind{imageExt4, imageXFS, imageRaw}, func(t *testing.T, k kind) {
		v := k.create(t)
		d := v.Driver
		awaitNoLoops(t, d)
		v.Mount()
		put(t, v, "mine")
		rig.Check(t, v.Unstage())
		d.Restart()

		next := d.Create(k.named("next tenant"))
		next.Mount()
		put(t, next, "else")
		wantText(t, v, "mine")
		rig.Check(t, v.Stage())
		if loops := sandbox.Loops(d.DataDir); len(loops) != 2 {
			t.Errorf("two volumes have the devices %q", loops)
		}
		rig.WantError(t, v.Delete(), codes.FailedPrecondition, "mounted")
		v.Unmount()
		next.Unmount()
		awaitNoLoops(t, d)
	})
}

func TestReadOnlyBlockAccessCannotWrite(t *testing.T) {
	each(t, []kind{imageRaw, deviceRaw}, func(t *testing.T, k kind) {
		v := k.create(t)
		v.Mount()
		put(t, v, "first")
		readOnly := filepath.Join(v.Driver.Dir, "read-only")
		rig.Check(t, v.Publish(readOnly, true))
		if os.WriteFile(readOnly, []byte("oops!"), 0) == nil {
			t.Error("wrote through a read-only publish")
		}
		put(t, v, "later")
		if got := sandbox.Run(t, "head", "-c5", readOnly); got != "later" {
			t.Errorf("the reader sees %q", got)
		}
		rig.Check(t, v.Unpublish(readOnly))
		v.Unmount()
		rig.Check(t, v.Delete())
		awaitNoLoops(t, v.Driver)
	})
}

func TestBlockVolumeThatIsStillOpenIsNotDeleted(t *testing.T) {
	v := imageRaw.create(t)
	v.Mount()
	put(t, v, "mine")
	holder, err := os.Open(sandbox.Loops(v.Driver.DataDir)[0])
	rig.Check(t, err)
	v.Unmount()
	rig.WantError(t, v.Delete(), codes.FailedPrecondition, "still open")

	// The detach that was put off must not take the device from its next user.
	v.Mount()
	rig.Check(t, holder.Close())
	wantText(t, v, "mine")
	v.Unmount()
	rig.Check(t, v.Delete())
}

func TestLoopDeviceWithoutANodeInTheContainerIsReached(t *testing.T) {
	each(t, []kind{imageXFS, imageRaw}, func(t *testing.T, k kind) {
		d := k.prepare(t, roomy)
		// Each start has a fresh /dev. Only that mount is private, so targets still reach the test.
		d.Wrapper = []string{"unshare", "--mount", "--propagation", "unchanged", "sh", "-ec",
			`mount --make-rprivate /dev; mount -t tmpfs dev /dev; mknod -m 666 /dev/null c 1 3; exec "$@"`, "sh"}
		v := d.Start().Create(k.named("volume"))
		rig.Check(t, v.Stage())
		d.Restart()
		v.Mount()
		put(t, v, "data")
		d.Restart()
		rig.Check(t, v.NodeExpand(2*v.Capacity))
		if got := seenBytes(t, v); got <= v.Capacity {
			t.Errorf("the workload sees %d bytes", got)
		}
		wantText(t, v, "data")
		v.Unmount()
		awaitNoLoops(t, d)
	})
}

func TestImageThatCannotBeMadeIsRefusedAtCreate(t *testing.T) {
	d := imageExt4.prepare(t, roomy).Start()
	for name, c := range map[string]struct {
		spec rig.Spec
		code codes.Code
		word string
	}{
		"unknown filesystem": {rig.Spec{Filesystem: "ntfs"}, codes.InvalidArgument, "ext4 or xfs"},
		"small XFS":          {rig.Spec{Filesystem: "xfs", Bytes: 16 * mib, Limit: 64 * mib}, codes.OutOfRange, strconv.Itoa(leastXFS)},
		"small ext4":         {rig.Spec{Bytes: 4096, Limit: 4096}, codes.OutOfRange, "raise the limit"},
		"part of a sector":   {rig.Spec{Block: true, Bytes: 1000, Limit: 1000}, codes.OutOfRange, "sectors"},
	} {
		c.spec.Name, c.spec.Params = name, rig.Params{"plugin": "image"}
		_, err := d.TryCreate(c.spec)
		rig.WantError(t, err, c.code, c.word)
	}
	d.Stop()
	d.Env = []string{"PATH=" + d.PluginDir}
	d.Start()
	for _, k := range []kind{imageExt4, imageXFS} {
		_, err := d.TryCreate(k.named("no mkfs"))
		rig.WantError(t, err, codes.FailedPrecondition, "mkfs."+k.spec.Filesystem, "install")
	}
	if left := slices.Concat(d.List(), d.Entries("volumes")); len(left) > 0 {
		t.Errorf("left %q", left)
	}
}

func TestOddSizesGiveWorkingVolumes(t *testing.T) {
	each(t, withQuotas(imageExt4, imageXFS, imageRaw), func(t *testing.T, k kind) {
		d := k.prepare(t, roomy).Start()
		for _, size := range []struct{ least, limit int64 }{{1, 0}, {4e8, 4e8}, {0, 4e8}} {
			spec := k.named(strconv.FormatInt(size.least, 10))
			spec.Bytes, spec.Limit = size.least, size.limit
			v := d.Create(spec)
			if v.Capacity < size.least || size.limit > 0 && v.Capacity > size.limit || d.Create(spec).ID != v.ID {
				t.Errorf("%+v gave %d bytes, or another volume at a retry", size, v.Capacity)
			}
			v.Mount()
			put(t, v, "data")
			spec.Name, spec.FromSnapshot = spec.Name+" restored", snapshot(t, v, spec.Name)
			restored := d.Create(spec)
			restored.Mount()
			wantText(t, restored, "data")
		}
	})
}

func TestDamagedImageIsReportedAndLeftAsItIs(t *testing.T) {
	for damage, problem := range map[string]string{
		`dd if=/dev/zero of="$0" bs=1M count=1 conv=notrunc`: "MountFailed",
		`truncate --size 4M "$0"`:                            "ReplayFailed",
		`truncate --size 0 "$0"`:                             "ReplayFailed",
	} {
		v := imageExt4.create(t)
		expand(t, v, 2*v.Capacity) // growth must not "repair" it either
		sandbox.Run(t, "sh", "-c", damage, v.Path())
		before := sandbox.Run(t, "cksum", v.Path())
		v.Driver.Restart()
		if err := v.Stage(); err == nil {
			t.Fatalf("after %s it was mounted", damage)
		}
		if got := v.Problems(); !slices.Contains(strings.Split(got, ","), problem) {
			t.Errorf("after %s its problems are %q", damage, got)
		}
		awaitNoLoops(t, v.Driver)
		if sandbox.Run(t, "cksum", v.Path()) != before {
			t.Errorf("after %s it was changed", damage)
		}
		rig.Check(t, v.Delete())
	}
}

func TestRootHasTheModeAndOwnerAskedForUntilTheWorkloadChangesThem(t *testing.T) {
	each(t, withQuotas(imageExt4, imageXFS), func(t *testing.T, k kind) {
		spec := k.named("volume")
		spec.Params["mode"], spec.Params["uid"], spec.Params["gid"] = "2777", "1000", "2000"
		v := k.prepare(t, roomy).Start().Create(spec)
		if got := sandbox.Run(t, "stat", "-c", "%a %u %g", v.Mount()); got != "2777 1000 2000" {
			t.Errorf("the root is %s", got)
		}
		sandbox.Run(t, "sh", "-c", `chown 7:8 "$0" && chmod 00751 "$0"`, v.Target())
		v.Unmount()
		v.Driver.Restart()
		clone := k.named("clone")
		clone.FromVolume = v.ID
		for _, v := range []rig.Volume{v, v.Driver.Create(clone)} {
			if got := sandbox.Run(t, "stat", "-c", "%a %u %g", v.Mount()); got != "751 7 8" {
				t.Errorf("the root of %s is %s", v.Name, got)
			}
		}
	})
}
