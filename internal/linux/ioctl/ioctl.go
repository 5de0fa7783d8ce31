// Package ioctl makes the requests that golang.org/x/sys has no wrapper for.
package ioctl

import (
	"os"
	"runtime"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Do makes a request whose argument is a struct, and repeats it if a signal interrupts it.
func Do[T any](fd int, request uintptr, arg *T) error {
	for {
		_, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(fd), request, uintptr(unsafe.Pointer(arg)))
		if errno == 0 {
			return nil
		} else if errno != unix.EINTR {
			return errno
		}
	}
}

// The directions of an argument, in the encoding of amd64, arm64 and most others.
const (
	Write = 1 << 30
	Read  = 2 << 30
)

// Sized is Do for a request whose number still lacks the size of its argument.
func Sized[T any](file *os.File, request uintptr, arg *T) error {
	defer runtime.KeepAlive(file)
	return Do(int(file.Fd()), request|unsafe.Sizeof(*arg)<<16, arg)
}

// Attributes is struct fsxattr, from linux/fs.h.
type Attributes struct {
	Flags, _, _, Project, CopyOnWriteHint uint32
	_                                     [8]byte
}

// Get is FS_IOC_FSGETXATTR.
func (a *Attributes) Get(file *os.File) error { return Sized(file, 'X'<<8|31|Read, a) }

// Set is FS_IOC_FSSETXATTR.
func (a *Attributes) Set(file *os.File) error { return Sized(file, 'X'<<8|32|Write, a) }
