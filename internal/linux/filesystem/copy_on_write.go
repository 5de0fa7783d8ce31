package filesystem

import (
	"errors"
	"os"

	"golang.org/x/sys/unix"

	"github.com/hostpath-csi/hostpath-csi/internal/linux/ioctl"
)

// TryReflink returns nil if files in a directory can share their blocks. It works
// on files without a name, which cannot be left behind.
func TryReflink(dir string) error {
	var files [2]*os.File
	for i := range files {
		file, err := os.OpenFile(dir, os.O_RDWR|unix.O_TMPFILE, 0o600)
		if err != nil {
			return err
		}
		defer func() { _ = file.Close() }()
		files[i] = file
	}
	const blockBytes = 4096
	if _, err := files[0].Write(make([]byte, blockBytes)); err != nil {
		return err
	}
	return unix.IoctlFileCloneRange(int(files[1].Fd()), &unix.FileCloneRange{Src_fd: int64(files[0].Fd()), Src_length: blockBytes})
}

// UsuallyShares reports whether a directory is on XFS or btrfs, which are made with reflinks by default.
func UsuallyShares(dir string) bool {
	var fs unix.Statfs_t
	return unix.Statfs(dir, &fs) == nil && (uint32(fs.Type) == unix.XFS_SUPER_MAGIC || uint32(fs.Type) == unix.BTRFS_SUPER_MAGIC)
}

// hasCopyOnWriteHint is FS_XFLAG_COWEXTSIZE, from linux/fs.h.
const hasCopyOnWriteHint = 0x00010000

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
	var a ioctl.Attributes
	if err = a.Get(file); err == nil && a.CopyOnWriteHint != uint32(fs.Frsize) {
		a.Flags, a.CopyOnWriteHint = a.Flags|hasCopyOnWriteHint, uint32(fs.Frsize)
		err = a.Set(file)
	}
	if err != nil {
		return &os.PathError{Op: "set the size of copies on write for", Path: path, Err: err}
	}
	return nil
}

// IsWrittenInPlace reports whether a file has been given to WriteInPlace on btrfs.
func IsWrittenInPlace(file *os.File) bool {
	flags, err := unix.IoctlGetUint32(int(file.Fd()), unix.FS_IOC_GETFLAGS)
	return err == nil && flags&noCopyOnWrite != 0
}

// IsCopiedOnWrite reports whether a path is a file on btrfs that is not written in place.
func IsCopiedOnWrite(path string) bool {
	file, err := os.OpenFile(path, os.O_RDONLY|unix.O_NOFOLLOW, 0)
	if err != nil {
		return false
	}
	defer func() { _ = file.Close() }()
	info, err := file.Stat()
	return err == nil && info.Mode().IsRegular() && isOnBtrfs(file) && !IsWrittenInPlace(file)
}

func isOnBtrfs(file *os.File) bool {
	var fs unix.Statfs_t
	return unix.Fstatfs(int(file.Fd()), &fs) == nil && uint32(fs.Type) == unix.BTRFS_SUPER_MAGIC
}

// OnSameBtrfs reports whether a file and an image that is no device lie on one btrfs.
func OnSameBtrfs(file, image *os.File) bool {
	var to, from unix.Statfs_t
	source, err := image.Stat()
	if errors.Join(err, unix.Fstatfs(int(file.Fd()), &to), unix.Fstatfs(int(image.Fd()), &from)) != nil {
		return false
	}
	return source.Mode().IsRegular() && uint32(to.Type) == unix.BTRFS_SUPER_MAGIC && from.Type == to.Type && from.Fsid.Val[0] == to.Fsid.Val[0]
}

// WriteLike prepares a file that is about to become a copy of an image. btrfs shares blocks only between files that
// agree on WriteInPlace, and changes that only for an empty file, so this may drop what the file holds.
// Where the two cannot share anyway, a new copy of a thick image is written in place.
func WriteLike(file, image *os.File, thick bool) error {
	info, err := file.Stat()
	if err != nil || !info.Mode().IsRegular() {
		return err
	}
	if !OnSameBtrfs(file, image) {
		if thick && info.Size() == 0 {
			return WriteInPlace(file)
		}
		return nil
	}
	wanted, err := unix.IoctlGetUint32(int(image.Fd()), unix.FS_IOC_GETFLAGS)
	if err != nil || IsWrittenInPlace(file) == (wanted&noCopyOnWrite != 0) {
		return err
	}
	if err := file.Truncate(0); err != nil {
		return err
	}
	err = unix.IoctlSetPointerInt(int(file.Fd()), unix.FS_IOC_SETFLAGS, int(wanted&noCopyOnWrite))
	return errors.Join(err, file.Truncate(info.Size()))
}
