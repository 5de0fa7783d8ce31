package filesystem

import (
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/google/uuid"
	"golang.org/x/sys/unix"

	"github.com/hostpath-csi/hostpath-csi/internal/linux/ioctl"
)

// Room is how much a filesystem can still take.
type Room struct {
	Total int64
	// Free is what is sure to be free.
	Free int64
	// Unsettled is what btrfs has handed out since its last commit, and is not part of Free. As far as it has replaced
	// other blocks, that much is free again after the next commit, which FlushFrees brings about.
	Unsettled int64
	// Doubtful is as much of Free as the filesystem may refuse when it is nearly full.
	Doubtful int64
	NoInodes bool
}

// MeasureRoom returns the room on the filesystem of a directory. Whoever gives room away must ask this and not statfs,
// in which btrfs shows a write or a preallocation only after its next commit, up to 30 seconds later.
func MeasureRoom(dir string) (Room, error) {
	var st unix.Statfs_t
	var unsettled int64
	err := unix.Statfs(dir, &st)
	if err == nil && uint32(st.Type) == unix.BTRFS_SUPER_MAGIC {
		// In this order, bytes that are committed in between are counted twice, and never missed.
		unsettled = unsettledOnBtrfs(dir)
		err = unix.Statfs(dir, &st)
	}
	if err != nil {
		return Room{}, &fs.PathError{Op: "statfs", Path: dir, Err: err}
	}
	available := int64(st.Bavail) * st.Frsize
	unsettled = min(unsettled, available)
	room := Room{Total: int64(st.Blocks) * st.Frsize, Free: available - unsettled, Unsettled: unsettled, NoInodes: st.Files > 0 && st.Ffree == 0}
	if uint32(st.Type) == unix.XFS_SUPER_MAGIC {
		// On some kernels, 0.8% of its size less 32 MiB shows as free until the end, and cannot be allocated.
		room.Doubtful = max(room.Total/100-16<<20, 0)
	}
	return room, nil
}

// btrfsInfo is struct btrfs_ioctl_fs_info_args, from linux/btrfs.h.
type btrfsInfo struct {
	_  [16]byte
	id uuid.UUID
	_  [992]byte
}

const ioctlBtrfsInfo = 0x94<<8 | 31 | ioctl.Read // BTRFS_IOC_FS_INFO

// unsettledOnBtrfs returns the bytes of data that are not committed yet, as far as the kernel tells them.
func unsettledOnBtrfs(dir string) (bytes int64) {
	root, err := os.Open(dir)
	if err != nil {
		return 0
	}
	defer func() { _ = root.Close() }()
	var info btrfsInfo
	if ioctl.Sized(root, ioctlBtrfsInfo, &info) != nil {
		return 0
	}
	// A filesystem has either groups for data, or mixed groups for data and metadata.
	for _, groups := range []string{"data", "mixed"} {
		// A write is first promised its bytes, and then has its blocks reserved.
		for _, counter := range []string{"bytes_may_use", "bytes_reserved"} {
			text, _ := os.ReadFile(filepath.Join("/sys/fs/btrfs", info.id.String(), "allocation", groups, counter))
			n, _ := strconv.ParseInt(strings.TrimSpace(string(text)), 10, 64)
			bytes += n
		}
	}
	return bytes
}
