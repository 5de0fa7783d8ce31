package fsquota

import (
	"os"

	"golang.org/x/sys/unix"
)

// IsPlainOnBtrfs reports whether a path is a directory on btrfs that is no subvolume, and so can have no limit. A restore
// from an archive turns every subvolume into one.
func IsPlainOnBtrfs(path string) bool {
	var fs unix.Statfs_t
	info, err := os.Lstat(path)
	return err == nil && info.IsDir() && unix.Statfs(path, &fs) == nil && uint32(fs.Type) == unix.BTRFS_SUPER_MAGIC && !IsSubvolume(path)
}
