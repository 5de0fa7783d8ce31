package filesystem

import (
	"os"

	"golang.org/x/sys/unix"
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
