package filesystem

import (
	"errors"
	"os"

	"golang.org/x/sys/unix"
)

// The sector sizes of loop devices.
const (
	SmallSector = 512
	LargeSector = 4096
)

// DirectSector returns the sector size with which a loop device on a file in dir keeps direct I/O.
func DirectSector(dir string) int {
	// XFS takes direct I/O only in whole blocks once a file has shared any, as after a snapshot.
	var fs unix.Statfs_t
	if unix.Statfs(dir, &fs) == nil && uint32(fs.Type) == unix.XFS_SUPER_MAGIC && TryReflink(dir) == nil {
		return LargeSector
	}
	file, err := os.OpenFile(dir, os.O_RDWR|unix.O_TMPFILE|unix.O_DIRECT, 0o600)
	if err != nil {
		return SmallSector
	}
	defer func() { _ = file.Close() }()
	aligned, err := unix.Mmap(-1, 0, LargeSector, unix.PROT_READ, unix.MAP_ANONYMOUS|unix.MAP_PRIVATE)
	if err != nil {
		return SmallSector
	}
	defer func() { _ = unix.Munmap(aligned) }()
	if _, err := file.WriteAt(aligned[:SmallSector], SmallSector); errors.Is(err, unix.EINVAL) {
		return LargeSector
	}
	return SmallSector
}
