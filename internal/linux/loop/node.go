package loop

import (
	"errors"
	"fmt"
	"io/fs"
	"os"

	"golang.org/x/sys/unix"

	"github.com/hostpath-csi/hostpath-csi/internal/linux/filesystem"
)

const (
	controlPath  = "/dev/loop-control"
	controlMajor = 10
	controlMinor = 237
)

// Available returns nil if this process can attach loop devices, and otherwise says what to do.
func Available() error {
	control, err := openControl()
	if err != nil {
		return err
	}
	_ = control.Close()
	if _, err := os.Stat(sysBlock); err != nil {
		return fmt.Errorf("loop devices cannot be listed: %w: mount sysfs on /sys", err)
	}
	return nil
}

func openControl() (*os.File, error) {
	control, err := openNode(controlPath, os.O_RDWR, unix.S_IFCHR, unix.Mkdev(controlMajor, controlMinor))
	switch {
	case errors.Is(err, fs.ErrPermission):
		return nil, fmt.Errorf("loop devices are out of reach: %w: run the driver as root, and its container privileged", err)
	case err != nil:
		return nil, fmt.Errorf("loop devices are out of reach: %w: run \"modprobe loop\" on the host", err)
	}
	return control, nil
}

// open opens the device of this name, attached or not.
func open(name string, flag int) (*Device, error) {
	text, err := readAttribute(name, "dev")
	if err != nil {
		return nil, err
	}
	var major, minor uint32
	if _, err := fmt.Sscanf(text, "%d:%d", &major, &minor); err != nil {
		return nil, fmt.Errorf("read the number of %s from %q: %w", name, text, err)
	}
	d := &Device{Path: "/dev/" + name, Number: unix.Mkdev(major, minor), name: name}
	if d.file, err = openNode(d.Path, flag, unix.S_IFBLK, d.Number); err != nil {
		return nil, err
	}
	return d, nil
}

// OpenReader opens the loop device with a number, for reading through the page cache.
func OpenReader(number uint64) (*os.File, error) {
	name, err := filesystem.DeviceName(number)
	if err != nil {
		return nil, err
	}
	return openNode("/dev/"+name, os.O_RDONLY, unix.S_IFBLK, number)
}

// openNode makes the node if need be: a container's /dev lacks the devices that appeared after it started.
func openNode(path string, flag int, kind uint32, number uint64) (*os.File, error) {
	var stat unix.Stat_t
	err := unix.Stat(path, &stat)
	if errors.Is(err, unix.ENOENT) {
		if err := unix.Mknod(path, kind|0o600, int(number)); err != nil && !errors.Is(err, unix.EEXIST) {
			return nil, &fs.PathError{Op: "mknod", Path: path, Err: err}
		}
		err = unix.Stat(path, &stat)
	}
	if err != nil {
		return nil, &fs.PathError{Op: "stat", Path: path, Err: err}
	}
	if stat.Mode&unix.S_IFMT != kind || stat.Rdev != number {
		return nil, fmt.Errorf("%s is not device %d:%d: remove it, and it will be made anew", path, unix.Major(number), unix.Minor(number))
	}
	return os.OpenFile(path, flag, 0)
}

// gone reports an error that means that the device has been detached or removed meanwhile.
func gone(err error) bool {
	return errors.Is(err, unix.ENXIO) || errors.Is(err, unix.ENODEV) || errors.Is(err, fs.ErrNotExist)
}
