package sandbox

import (
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"
)

// From linux/fs.h.
const (
	ioctlThaw        = 0xc0045878
	ioctlShutdown    = 0x8004587d
	shutdownLosesLog = 2
)

func ioctl(dir string, request uint, value int) error {
	fd, err := unix.Open(dir, unix.O_RDONLY|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer func() { _ = unix.Close(fd) }()
	return unix.IoctlSetPointerInt(fd, request, value)
}

// Thaw reports whether a filesystem was frozen.
func Thaw(dir string) bool { return ioctl(dir, ioctlThaw, 0) == nil }

// ThawBelow thaws the filesystems that are mounted below a directory, but not its own. A frozen one would outlive its mounts.
func ThawBelow(t testing.TB, dir string) {
	t.Helper()
	var own unix.Stat_t
	if err := unix.Stat(dir, &own); err != nil {
		t.Fatal(err)
	}
	for _, point := range Mounts(dir) {
		if st := (unix.Stat_t{}); unix.Stat(point, &st) != nil || st.Dev != own.Dev {
			Thaw(point)
		}
	}
}

// ThawDevices thaws each ext4 that the kernel holds on one of the devices. One that is frozen may have no mount any more.
func ThawDevices(t testing.TB, devices []string) {
	t.Helper()
	for _, device := range devices {
		if _, err := os.Stat(filepath.Join("/sys/fs/ext4", filepath.Base(device))); err != nil {
			continue
		}
		if point := t.TempDir(); unix.Mount(device, point, "ext4", 0, "") == nil {
			Thaw(point)
			_ = unix.Unmount(point, unix.MNT_DETACH)
		}
	}
}

// CutPower makes filesystems from Disk drop all that has not been synced, and take no more.
func CutPower(t testing.TB, disks ...string) {
	t.Helper()
	for _, disk := range disks {
		if err := ioctl(disk, ioctlShutdown, shutdownLosesLog); err != nil {
			t.Fatalf("cut the power of %s: %v", disk, err)
		}
	}
}

// FailWrites has each XFS in an image below some directories give up on a write that fails. After a power cut it would
// retry for ever, and hold a driver that is freezing it past any kill.
func FailWrites(dirs ...string) {
	for _, dir := range dirs {
		for _, device := range Loops(dir) {
			limits, _ := filepath.Glob(filepath.Join("/sys/fs/xfs", filepath.Base(device), "error/metadata/*/max_retries"))
			for _, limit := range limits {
				_ = os.WriteFile(limit, []byte("0"), 0) // It may have been unmounted meanwhile.
			}
		}
	}
}

// Detach unmounts the filesystem of an image, if it is mounted, and waits until no image in its directory has a loop device.
func Detach(t testing.TB, point, image string) {
	t.Helper()
	Await(t, point+" is unmounted", func() bool { return len(Mounts(point)) == 0 || unix.Unmount(point, 0) == nil })
	Await(t, image+" is detached", func() bool { return len(Loops(filepath.Dir(image))) == 0 })
}

// Remount mounts filesystems from Disk anew, as a reboot does.
func Remount(t testing.TB, disks ...string) {
	t.Helper()
	for _, disk := range disks {
		Detach(t, disk, disk+".img")
		Run(t, "mount", "-o", "loop", disk+".img", disk)
	}
}
