package tree

import (
	"fmt"
	"os"

	"golang.org/x/sys/unix"
)

// keptFlags are the flags of chattr that mean the same on every filesystem: immutable, append-only and no-dump. statx
// and FS_IOC_SETFLAGS give them the same bits.
const keptFlags = unix.STATX_ATTR_IMMUTABLE | unix.STATX_ATTR_APPEND | unix.STATX_ATTR_NODUMP

// lockingFlags are those that keep a file from being changed, moved or removed.
const lockingFlags = unix.STATX_ATTR_IMMUTABLE | unix.STATX_ATTR_APPEND

// flaggedFile is a file that has some of the keptFlags.
type flaggedFile struct {
	place *Place
	flags uint32
}

// setIn gives the file's copy its flags.
func (f flaggedFile) setIn(root *Node) (err error) {
	copied := root
	if f.place != nil {
		if copied, err = root.Find(f.place.Names()); copied == nil {
			return err
		}
		defer copied.Close()
	}
	file, err := copied.Open(os.O_RDONLY)
	if err != nil {
		return err
	}
	has, err := unix.IoctlGetUint32(int(file.Fd()), unix.FS_IOC_GETFLAGS)
	if err == nil {
		err = unix.IoctlSetPointerInt(int(file.Fd()), unix.FS_IOC_SETFLAGS, int(has&^keptFlags|f.flags))
	}
	if err != nil {
		return f.place.Failed(fmt.Errorf("set the flags of chattr: %w", err))
	}
	return nil
}
