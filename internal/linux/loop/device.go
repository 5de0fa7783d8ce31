// Package loop drives loop devices by ioctl. A device is known by the device and inode of its backing
// file, because paths differ from one container to the next.
package loop

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"
)

// Options says how a file is to be attached.
type Options struct {
	ReadOnly bool
	// AutoClear detaches the device when its last opener, such as a mount or the Device itself, is gone.
	AutoClear bool
	// Discard passes discards on as holes in the file. Without it they are refused, so a thick image stays thick.
	Discard bool
	// Unique asks for a device number that has not been given out since the boot. Let go of it with Retire.
	Unique bool
	// SectorBytes must be the same each time for a file, since what was made for small sectors may not work on
	// large ones. Zero means 512.
	SectorBytes int
}

// Device is an attached loop device, held open: it cannot be detached or given to another file until Close.
type Device struct {
	Path     string
	Number   uint64 // its dev_t
	ReadOnly bool

	name string // as in /sys/block
	// file is read-only, since some kernels refuse to mount a device that is open for writing.
	file *os.File
}

func (d *Device) fd() int { return int(d.file.Fd()) }

// Refresh makes the device as large as its backing file is now.
func (d *Device) Refresh() error {
	if err := unix.IoctlSetInt(d.fd(), unix.LOOP_SET_CAPACITY, 0); err != nil {
		return fmt.Errorf("resize %s: %w", d.Path, err)
	}
	return nil
}

// Sync writes what the device has cached through to the disk under its backing file.
func (d *Device) Sync() error { return d.file.Sync() }

// Detach frees the device and closes it. If someone else holds it, it is freed when they let go.
func (d *Device) Detach() error {
	if err := unix.IoctlSetInt(d.fd(), unix.LOOP_CLR_FD, 0); err != nil && !errors.Is(err, unix.ENXIO) {
		return errors.Join(fmt.Errorf("detach %s: %w", d.Path, err), d.Close())
	}
	return d.Close()
}

// Close lets go of the device. It may be called again, and after Detach.
func (d *Device) Close() error {
	if err := d.file.Close(); !errors.Is(err, os.ErrClosed) {
		return err
	}
	return nil
}

func (d *Device) setAutoClear(on bool) error {
	info, err := unix.IoctlLoopGetStatus64(d.fd())
	if err == nil && (info.Flags&unix.LO_FLAGS_AUTOCLEAR != 0) != on {
		info.Flags ^= unix.LO_FLAGS_AUTOCLEAR
		err = unix.IoctlLoopSetStatus64(d.fd(), info)
	}
	if err != nil {
		return fmt.Errorf("set autoclear on %s: %w", d.Path, err)
	}
	return nil
}
