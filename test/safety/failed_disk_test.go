package safety

import (
	"errors"
	"fmt"
	"os"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

func TestAThinImageThatAFullDiskHasStoppedIsAProblem(t *testing.T) {
	t.Parallel()
	disk := sandbox.Disk(t, "ext4", 128*rig.MiB)
	d := newDriver(t, "--disk", "small="+disk+"/csi").Start()
	v := d.Create(rig.Spec{Name: "thin", Bytes: 64 * rig.MiB, Params: rig.Params{"plugin": "image", "thin": "true", "disk": "small"}})
	// The unused journal becomes a hole, as it is in a restored volume.
	sandbox.Run(t, "cp", "--sparse=always", disk+"/csi/volumes/"+v.UUID(), disk+"/sparse")
	rig.Check(t, os.Rename(disk+"/sparse", disk+"/csi/volumes/"+v.UUID()))
	file, err := os.Create(v.Mount() + "/file")
	rig.Check(t, err)
	rig.Check(t, file.Sync())
	wantProblems(t, v, "")

	hog, err := os.Create(disk + "/hog")
	rig.Check(t, err)
	for bytes := int64(128 * rig.MiB); bytes >= 1024; bytes /= 2 {
		for end, _ := hog.Seek(0, 2); unix.Fallocate(int(hog.Fd()), 0, end, bytes) == nil; {
			end += bytes
		}
	}
	sandbox.Await(t, "a commit of the journal fails", func() bool { return errors.Join(file.Chmod(0o600), file.Sync()) != nil })
	rig.Check(t, errors.Join(file.Close(), hog.Close(), os.Remove(hog.Name())))
	sandbox.Run(t, "sync", "--file-system", disk)

	wantProblems(t, v, "FilesystemFailed")
	if err := os.WriteFile(v.Target()+"/after", nil, 0o600); !errors.Is(err, syscall.EROFS) {
		t.Fatalf("a write gave %v, want EROFS", err)
	}
	wantProblems(t, v, "FilesystemFailed")
	v.Unmount()
	sandbox.Await(t, "it mounts anew", func() bool { return v.Stage() == nil && v.Problems() == "" })
	put(t, v.Mount()+"/after", "written")
}

func TestAnErrorInAnImagesExt4IsNotPassedOver(t *testing.T) {
	t.Parallel()
	v := newDriver(t).Start().Create(ext4Image.named("volume"))
	sandbox.Run(t, "sh", "-c", `echo test >"/sys/fs/ext4/$(basename "$(findmnt -nfo SOURCE "$0")")/trigger_fs_error"`, v.Mount())
	wantProblems(t, v, "FilesystemFailed")
}

func TestARawImageLetsGoOfADiskThatHasFailed(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		filesystem string
		fail       func(t *testing.T, disk string, v rig.Volume)
	}{
		"xfs shut down":  {"xfs", func(t *testing.T, disk string, _ rig.Volume) { shutDown(t, disk) }},
		"ext4 shut down": {"ext4", func(t *testing.T, disk string, _ rig.Volume) { shutDown(t, disk) }},
		"image removed": {"ext4", func(t *testing.T, disk string, v rig.Volume) {
			rig.Check(t, os.Remove(disk+"/csi/volumes/"+v.UUID()))
		}},
	} {
		for _, restart := range []bool{false, true} {
			t.Run(fmt.Sprint(name, ", restart ", restart), func(t *testing.T) {
				t.Parallel()
				disk := sandbox.Disk(t, c.filesystem, 512*rig.MiB)
				d := newDriver(t, "--disk", "other="+disk+"/csi").Start()
				v := d.Create(rig.Spec{Name: "raw", Bytes: 16 * rig.MiB, Block: true, Params: rig.Params{"disk": "other"}})
				put(t, v.Mount(), "data")
				rig.Check(t, v.Publish(d.Dir+"/reader", true))
				if c.fail(t, disk, v); restart {
					d.Restart()
				}
				rig.Check(t, v.Unpublish(d.Dir+"/reader"))
				if len(sandbox.Loops(disk)) == 0 {
					t.Fatal("a device that is still published was detached")
				}
				v.Unmount()
				sandbox.Await(t, "the disk can be unmounted", func() bool { return unix.Unmount(disk, 0) == nil })
			})
		}
	}
}
