package tree

import (
	"errors"
	"os"

	"golang.org/x/sys/unix"
)

// Rename is renameat2, also for a directory that a workload has made immutable or append-only. The kernel refuses to
// move such a one, so its flags are lifted for the moment.
func Rename(from, to string, flags uint) error {
	err := unix.Renameat2(unix.AT_FDCWD, from, unix.AT_FDCWD, to, flags)
	if errors.Is(err, unix.EPERM) {
		defer liftFlags(from)()
		if flags&unix.RENAME_EXCHANGE != 0 {
			defer liftFlags(to)()
		}
		err = unix.Renameat2(unix.AT_FDCWD, from, unix.AT_FDCWD, to, flags)
	}
	if err != nil {
		return &os.LinkError{Op: "rename", Old: from, New: to, Err: err}
	}
	return nil
}

// liftFlags lifts the lockingFlags of a directory until restore is called. What it cannot lift shows in the rename.
func liftFlags(dir string) (restore func()) {
	fd, err := openRoot(dir, unix.O_RDONLY|unix.O_NOFOLLOW)
	if err != nil {
		return func() {}
	}
	flags, err := unix.IoctlGetUint32(fd, unix.FS_IOC_GETFLAGS)
	isLifted := err == nil && flags&lockingFlags != 0 && unix.IoctlSetPointerInt(fd, unix.FS_IOC_SETFLAGS, int(flags&^lockingFlags)) == nil
	return func() {
		if isLifted {
			_ = unix.IoctlSetPointerInt(fd, unix.FS_IOC_SETFLAGS, int(flags)) // The rename counts all the same.
		}
		closeFD(fd)
	}
}
