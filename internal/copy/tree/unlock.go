package tree

import (
	"context"

	"golang.org/x/sys/unix"

	"github.com/hostpath-csi/hostpath-csi/internal/linux/ioctl"
)

// Unlock lifts what protects one file or directory from removal, such as "chattr +i". It follows no link.
func Unlock(path string) {
	if fd, err := unix.Open(path, unix.O_PATH|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0); err == nil {
		unlock(fd)
		closeFD(fd)
	}
}

// UnlockAll lifts the immutable and append-only flags in a whole tree, and reports whether it found any.
func UnlockAll(ctx context.Context, dir string) (found bool) {
	root, err := openRoot(dir, unix.O_PATH|unix.O_NOFOLLOW)
	if err != nil {
		return false
	}
	defer closeFD(root)
	_ = walker{opens: true}.walk(ctx, root, inspector(func(e *entry) error {
		if !e.mount && e.stat.Attributes&lockingFlags != 0 {
			found = true
			unlock(e.fd)
		}
		return nil
	}))
	return found
}

// unlock lifts what protects a file or a directory's entries from removal, as far as we are allowed to.
// What it could not lift shows when the removal is tried again.
func unlock(fd int) {
	const btrfsSetSubvolumeFlags = 0x4008941a
	var st unix.Statx_t
	if statAt(fd, "", &st) != nil || !(handle{fd, kindOf(&st)}).isOpen() {
		return
	}
	isDir := kindOf(&st) == unix.S_IFDIR
	if isDir && st.Mode&0o700 != 0o700 {
		_ = unix.Chmod(procPath(fd), uint32(st.Mode)&0o7777|0o700)
	}
	opened, err := reopen(fd, unix.O_RDONLY)
	if err != nil {
		return
	}
	defer closeFD(opened)
	var fs unix.Statfs_t
	if isDir && unix.Fstatfs(opened, &fs) == nil && uint32(fs.Type) == unix.BTRFS_SUPER_MAGIC {
		var writable uint64
		_ = ioctl.Do(opened, btrfsSetSubvolumeFlags, &writable)
	}
	if flags, err := unix.IoctlGetUint32(opened, unix.FS_IOC_GETFLAGS); err == nil && flags&lockingFlags != 0 {
		_ = unix.IoctlSetPointerInt(opened, unix.FS_IOC_SETFLAGS, int(flags&^lockingFlags))
	}
}
