package attach

import (
	"errors"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// identity is how the kernel knows a mount's root.
type identity struct {
	Device uint64 `json:"device"`
	Inode  uint64 `json:"inode"`
}

// sight is what is at a path.
type sight struct {
	identity
	mounted bool
	isDir   bool
	special uint64 // the number of a block device
}

func look(dirFD int, path string) (sight, error) {
	var sx unix.Statx_t
	const flags = unix.AT_EMPTY_PATH | unix.AT_SYMLINK_NOFOLLOW | unix.AT_NO_AUTOMOUNT | unix.AT_STATX_DONT_SYNC
	if err := unix.Statx(dirFD, path, flags, unix.STATX_INO|unix.STATX_TYPE, &sx); err != nil {
		return sight{}, &os.PathError{Op: "stat", Path: path, Err: err}
	}
	return sight{
		identity: identity{unix.Mkdev(sx.Dev_major, sx.Dev_minor), sx.Ino},
		mounted:  sx.Attributes&unix.STATX_ATTR_MOUNT_ROOT != 0,
		isDir:    sx.Mode&unix.S_IFMT == unix.S_IFDIR,
		special:  unix.Mkdev(sx.Rdev_major, sx.Rdev_minor),
	}, nil
}

func isAbsent(err error) bool { return errors.Is(err, unix.ENOENT) || errors.Is(err, unix.ENOTDIR) }

// bootID tells this boot from any other. Mounts and device numbers last no longer.
var bootID = sync.OnceValue(func() string {
	id, _ := os.ReadFile("/proc/sys/kernel/random/boot_id")
	return string(id)
})

// patience is how long teardown waits for a step that it can do without, since the storage may hang.
const patience = 3 * time.Second

// finishes runs fn, and reports whether it has returned in time. If not, it goes on in the background.
func finishes(fn func()) bool {
	done := make(chan struct{})
	go func() {
		defer close(done)
		fn()
	}()
	select {
	case <-done:
		return true
	case <-time.After(patience):
		return false
	}
}
