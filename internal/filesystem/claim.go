package filesystem

import (
	"errors"
	"syscall"

	"golang.org/x/sys/unix"
)

// IsClaimed reports whether a block device is mounted, in any namespace, or held by a tool such as e2fsck.
func IsClaimed(device string) bool {
	// Asking is itself a claim, which a child forked meanwhile would keep until its exec.
	syscall.ForkLock.RLock()
	defer syscall.ForkLock.RUnlock()
	fd, err := unix.Open(device, unix.O_RDONLY|unix.O_EXCL|unix.O_CLOEXEC, 0)
	if err == nil {
		_ = unix.Close(fd)
	}
	return errors.Is(err, unix.EBUSY)
}
