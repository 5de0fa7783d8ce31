package filesystem

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

// What Check can find.
var (
	// ErrDead means that the filesystem has been shut down or has lost its server, and serves nothing.
	ErrDead = errors.New("has failed")
	// ErrHalted means that the kernel has stopped all writes after an error. Files may still be read.
	ErrHalted = errors.New("takes no more writes after an error")
	// ErrReadOnly means that the filesystem or this mount of it is read-only, which may be by design.
	ErrReadOnly = errors.New("is read-only")
)

// Check tells whether the filesystem at path works. It writes nothing, so it is safe on a frozen one.
// A path that is missing or out of reach says nothing of its filesystem, and gives nil.
func Check(path string) error {
	var stat unix.Stat_t
	var fs unix.Statfs_t
	err := unix.Stat(path, &stat)
	if err == nil {
		err = unix.Statfs(path, &fs)
	}
	isExt4 := err == nil && uint32(fs.Type) == unix.EXT4_SUPER_MAGIC
	if isExt4 {
		// An ext4 that has been shut down answers most calls from memory, but refuses this one.
		if _, xattrErr := unix.Getxattr(path, "user.hostpath-csi", nil); errors.Is(xattrErr, unix.EIO) {
			err = xattrErr
		}
	}
	switch {
	case isDead(err):
		return fmt.Errorf("%w (%w)", ErrDead, err)
	case isExt4 && isEmergencyReadOnly(stat.Dev):
		return ErrHalted
	case err == nil && fs.Flags&unix.ST_RDONLY != 0:
		return ErrReadOnly
	}
	return nil
}

func isDead(err error) bool {
	return slices.ContainsFunc([]unix.Errno{unix.EIO, unix.ENOTCONN, unix.ECONNABORTED, unix.ESTALE, unix.EUCLEAN, unix.EHOSTDOWN},
		func(errno unix.Errno) bool { return errors.Is(err, errno) })
}

// isEmergencyReadOnly reports an ext4 that refuses writes without being marked read-only, as it does since Linux 6.15.
func isEmergencyReadOnly(device uint64) bool {
	return slices.Contains(ext4Options(device), "emergency_ro")
}

// CheckForeign is Check for a filesystem that others have mounted, perhaps read-only on purpose. Only the kernel
// makes a filesystem read-only beneath a writable mount, so just that counts, as ErrHalted.
func CheckForeign(path string) error {
	if err := Check(path); !errors.Is(err, ErrReadOnly) {
		return err
	}
	if m, _ := MountOf(path); m != nil && strings.HasPrefix(m.Options, "rw") && (m.FSType == "ext4" || m.FSType == "btrfs") {
		return ErrHalted
	}
	return nil
}
