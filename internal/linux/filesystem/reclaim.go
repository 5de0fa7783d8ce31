package filesystem

import (
	"os"

	"golang.org/x/sys/unix"

	"github.com/hostpath-csi/hostpath-csi/internal/linux/ioctl"
)

const (
	ioctlBtrfsSync    = 0x9408     // _IO(0x94, 8), from linux/btrfs.h
	ioctlXFSFreeAhead = 0x8080583a // XFS_IOC_FREE_EOFBLOCKS, from xfs/xfs_fs.h
)

// xfsFreeAhead is struct xfs_fs_eofblocks.
type xfsFreeAhead struct {
	version, flags uint32
	_              [120]byte
}

// FlushFrees has the filesystem of a directory give back the blocks of deleted files now. XFS also gives back those
// that it has set aside for writes to come. btrfs only begins to remove deleted subvolumes.
func FlushFrees(dir string) error {
	root, err := os.Open(dir)
	if err != nil {
		return err
	}
	defer func() { _ = root.Close() }()
	var fs unix.Statfs_t
	if err := unix.Fstatfs(int(root.Fd()), &fs); err != nil {
		return err
	}
	switch uint32(fs.Type) {
	case unix.BTRFS_SUPER_MAGIC:
		return unix.IoctlSetInt(int(root.Fd()), ioctlBtrfsSync, 0)
	case unix.XFS_SUPER_MAGIC:
		const waitForBusyFiles = 1
		return ioctl.Do(int(root.Fd()), ioctlXFSFreeAhead, &xfsFreeAhead{version: 1, flags: waitForBusyFiles})
	}
	return nil
}
