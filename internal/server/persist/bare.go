package persist

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/hostpath-csi/hostpath-csi/internal/linux/fspath"
)

// immutableFlag is FS_IMMUTABLE_FL in linux/fs.h, which "chattr +i" sets.
const immutableFlag = 0x10

// protect makes a bare mount point refuse all writes, even root's, so that a workload which starts without its volume
// fails. The flag is on the disk, so it also holds at a boot, before the driver runs. Mounts on top are not affected.
// A mount point that holds anything is left as it is, since the user has to move that away.
func protect(target string) error {
	return onBare(target, func(bare string) error {
		if vacant, err := fspath.IsVacant(bare); err != nil || !vacant {
			return err
		}
		if setImmutable(bare, true) == nil {
			return nil
		}
		// The filesystem has no such flag, or the driver may not set it. The mode still keeps out all but root.
		info, err := os.Stat(bare)
		if err != nil {
			return err
		}
		return os.Chmod(bare, info.Mode()&^0o222)
	})
}

// unprotect lets a bare mount point be removed.
func unprotect(target string) error {
	return onBare(target, func(bare string) error { return setImmutable(bare, false) })
}

// onBare runs fn on a path to the mount point itself, beneath whatever is mounted on it.
func onBare(target string, fn func(bare string) error) error {
	// A copy of the parent's mount has none of the mounts inside it.
	parent, err := unix.OpenTree(unix.AT_FDCWD, filepath.Dir(target), unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC)
	if err != nil {
		return fmt.Errorf("look beneath the mount: %w", err)
	}
	defer func() { _ = unix.Close(parent) }()
	bare, err := unix.Openat2(parent, filepath.Base(target), &unix.OpenHow{Flags: unix.O_PATH | unix.O_CLOEXEC, Resolve: unix.RESOLVE_NO_SYMLINKS})
	if err != nil {
		return err
	}
	defer func() { _ = unix.Close(bare) }()
	if err := fn(fmt.Sprint("/proc/self/fd/", bare)); !errors.Is(err, unix.EROFS) { // That takes no writes anyway.
		return err
	}
	return nil
}

func setImmutable(path string, on bool) error {
	file, err := os.OpenFile(path, os.O_RDONLY|unix.O_NONBLOCK, 0)
	if err != nil {
		return err
	}
	defer func() { _ = file.Close() }()
	flags, err := unix.IoctlGetUint32(int(file.Fd()), unix.FS_IOC_GETFLAGS)
	if err != nil || (flags&immutableFlag != 0) == on {
		return err
	}
	if err := unix.IoctlSetPointerInt(int(file.Fd()), unix.FS_IOC_SETFLAGS, int(flags^immutableFlag)); err != nil {
		return err
	}
	return file.Sync()
}
