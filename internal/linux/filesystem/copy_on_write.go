package filesystem

import (
	"errors"
	"os"
	"unsafe"

	"golang.org/x/sys/unix"
)

// From linux/fs.h.
const (
	ioctlGetAttributes = 0x801c581f // FS_IOC_FSGETXATTR
	ioctlSetAttributes = 0x401c5820 // FS_IOC_FSSETXATTR
	hasCopyOnWriteHint = 0x00010000 // FS_XFLAG_COWEXTSIZE
)

// fileAttributes is struct fsxattr.
type fileAttributes struct {
	flags, _, _, _, copyOnWriteHint uint32
	_                               [8]byte
}

func (a *fileAttributes) ioctl(file *os.File, request uintptr) error {
	if _, _, errno := unix.Syscall(unix.SYS_IOCTL, file.Fd(), request, uintptr(unsafe.Pointer(a))); errno != 0 {
		return &os.PathError{Op: "set the size of copies on write for", Path: file.Name(), Err: errno}
	}
	return nil
}

// CopySingleBlocks has XFS allocate just what is written when a shared block of an image is overwritten. By default it
// sets 32 blocks aside each time, and cannot take those back while the image is being written, so scattered writes
// fail long before the disk is full. Other filesystems need no asking.
func CopySingleBlocks(path string) error {
	file, err := os.OpenFile(path, os.O_RDONLY|unix.O_NOFOLLOW, 0)
	if err != nil {
		return err
	}
	defer func() { _ = file.Close() }()
	var fs unix.Statfs_t
	if err := unix.Fstatfs(int(file.Fd()), &fs); err != nil || uint32(fs.Type) != unix.XFS_SUPER_MAGIC {
		return err
	}
	var a fileAttributes
	if err := a.ioctl(file, ioctlGetAttributes); err != nil || a.copyOnWriteHint == uint32(fs.Frsize) {
		return err
	}
	a.flags, a.copyOnWriteHint = a.flags|hasCopyOnWriteHint, uint32(fs.Frsize)
	return a.ioctl(file, ioctlSetAttributes)
}

// WriteLike prepares a file that is about to become a copy of an image. btrfs shares blocks only between files that
// agree on WriteInPlace, and changes that only for an empty file, so this may drop what the file holds.
// Where the two cannot share anyway, a new copy of a thick image is written in place.
func WriteLike(file, image *os.File, thick bool) error {
	var to, from unix.Statfs_t
	if err := errors.Join(unix.Fstatfs(int(file.Fd()), &to), unix.Fstatfs(int(image.Fd()), &from)); err != nil || uint32(to.Type) != unix.BTRFS_SUPER_MAGIC {
		return err
	}
	info, err := file.Stat()
	if err != nil || !info.Mode().IsRegular() {
		return err
	}
	if source, err := image.Stat(); err != nil || !source.Mode().IsRegular() || from.Type != to.Type || from.Fsid.Val[0] != to.Fsid.Val[0] {
		if err == nil && thick && info.Size() == 0 {
			return WriteInPlace(file)
		}
		return err
	}
	wanted, err := unix.IoctlGetUint32(int(image.Fd()), unix.FS_IOC_GETFLAGS)
	if err != nil {
		return err
	}
	flags, err := unix.IoctlGetUint32(int(file.Fd()), unix.FS_IOC_GETFLAGS)
	if err != nil || (flags^wanted)&noCopyOnWrite == 0 {
		return err
	}
	if err := file.Truncate(0); err != nil {
		return err
	}
	err = unix.IoctlSetPointerInt(int(file.Fd()), unix.FS_IOC_SETFLAGS, int(wanted&noCopyOnWrite))
	return errors.Join(err, file.Truncate(info.Size()))
}
