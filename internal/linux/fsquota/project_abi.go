package fsquota

import (
	"errors"
	"unsafe"

	"golang.org/x/sys/unix"
)

// From linux/quota.h, linux/dqblk_xfs.h and linux/fs.h.
const (
	quotaGet     = 0x800007
	quotaSet     = 0x800008
	quotaState   = 'X'<<8 | 8
	projectQuota = 2

	quotaBlockBytes  = 1024
	validBlockLimits = 1 << 0
	stateVersion     = 1
	projectsEnforced = 1 << 5

	inheritProject = 0x200
)

type quotaRecord struct {
	hardBlocks, softBlocks, usedBytes  uint64
	hardInodes, softInodes, usedInodes uint64
	_                                  [2]uint64
	valid, _                           uint32
}

type quotaStateRecord struct {
	version, _ uint8
	flags      uint16
	_          uint32
	_          [19]uint64
}

// quotactlFD is a variable so that tests can play a kernel before 5.14, which lacks the call.
var quotactlFD uintptr = unix.SYS_QUOTACTL_FD

func quotactl[T any](d disk, command uintptr, project uint32, arg *T) error {
	command = command<<8 | projectQuota
	_, _, errno := unix.Syscall6(quotactlFD, d.dir.Fd(), command, uintptr(project), uintptr(unsafe.Pointer(arg)), 0, 0)
	if errno == unix.ENOSYS {
		device, err := d.device()
		if err != nil {
			return err
		}
		path, err := unix.BytePtrFromString(device)
		if err != nil {
			return err
		}
		if unix.Access(device, unix.F_OK) != nil {
			return errors.New("its device " + device + " is not to be seen: give the driver the host's /dev")
		}
		_, _, errno = unix.Syscall6(unix.SYS_QUOTACTL, command, uintptr(unsafe.Pointer(path)), uintptr(project), uintptr(unsafe.Pointer(arg)), 0, 0)
	}
	if errno != 0 {
		return errno
	}
	return nil
}
