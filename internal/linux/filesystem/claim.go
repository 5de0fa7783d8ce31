package filesystem

import (
	"errors"
	"fmt"
	"os"
	"syscall"

	"golang.org/x/sys/unix"
)

// IsClaimed reports whether a block device is mounted, in any namespace, or held by a tool such as e2fsck.
func IsClaimed(device string) bool {
	// The exclusive open claims the device, and a child forked meanwhile would keep that claim until its exec.
	syscall.ForkLock.RLock()
	defer syscall.ForkLock.RUnlock()
	fd, err := unix.Open(device, unix.O_RDONLY|unix.O_EXCL|unix.O_CLOEXEC, 0)
	if err == nil {
		_ = unix.Close(fd)
	}
	return errors.Is(err, unix.EBUSY)
}

// Sequence returns the number that the kernel gives to each medium that it puts behind a block device, such as
// each file of a loop device. It is empty for a partition, for a device that is gone, and before Linux 5.15.
func Sequence(device uint64) string {
	text, _ := os.ReadFile(sysDevice(device) + "/diskseq")
	return string(text)
}

func sysDevice(device uint64) string {
	return fmt.Sprintf("/sys/dev/block/%d:%d", unix.Major(device), unix.Minor(device))
}
