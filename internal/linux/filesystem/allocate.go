package filesystem

import (
	"errors"
	"os"

	"golang.org/x/sys/unix"
)

// FillHoles allocates a file's first bytes, leaving its length alone. XFS wants free space for all of a range,
// even if the file has it already, so a refused range is tried in smaller steps.
func FillHoles(file *os.File, bytes int64) error {
	const leastStep = 256 << 10
	for offset, step := int64(0), bytes; offset < bytes; {
		switch err := unix.Fallocate(int(file.Fd()), unix.FALLOC_FL_KEEP_SIZE, offset, min(step, bytes-offset)); {
		case err == nil:
			offset += step
		case errors.Is(err, unix.ENOSPC) && step > leastStep:
			step /= 2
		default:
			return err
		}
	}
	return nil
}

// noCopyOnWrite is FS_NOCOW_FL, from linux/fs.h.
const noCopyOnWrite = 0x00800000

// WriteInPlace has an empty file keep its blocks when it is overwritten. On btrfs, an allocation would otherwise
// cover only the first write to each block. Other filesystems need no asking.
func WriteInPlace(file *os.File) error {
	var fs unix.Statfs_t
	if err := unix.Fstatfs(int(file.Fd()), &fs); err != nil || uint32(fs.Type) != unix.BTRFS_SUPER_MAGIC {
		return err
	}
	return unix.IoctlSetPointerInt(int(file.Fd()), unix.FS_IOC_SETFLAGS, noCopyOnWrite)
}
