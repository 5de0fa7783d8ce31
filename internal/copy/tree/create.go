package tree

import (
	"errors"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/hostpath-csi/hostpath-csi/internal/copy/tree/internal/pax"
)

// createFile makes a regular file, whose data fill writes.
func createFile(dir int, name string, h *pax.Header, fill func(fd int) error) error {
	// Starting with the final mode usually saves changing it.
	fd, err := openAt(dir, name, unix.O_WRONLY|unix.O_CREAT|unix.O_EXCL, h.Mode&0o777|0o200)
	if err != nil {
		return fmt.Errorf("create: %w", err)
	}
	if err = fill(fd); err == nil {
		err = handle{fd, unix.S_IFREG}.apply(h)
	}
	if closed := unix.Close(fd); err == nil {
		err = closed
	}
	return err
}

// createNode makes a symbolic link, FIFO, socket or device.
func createNode(dir int, name string, h *pax.Header) error {
	var err error
	if h.Kind == unix.S_IFLNK {
		err = unix.Symlinkat(h.Link, dir, name)
	} else {
		err = unix.Mknodat(dir, name, h.Kind|0o600, int(unix.Mkdev(h.Major, h.Minor)))
	}
	if errors.Is(err, unix.EPERM) && (h.Kind == unix.S_IFBLK || h.Kind == unix.S_IFCHR) {
		return fmt.Errorf("create a device node, which takes the real root: %w", err)
	}
	if err != nil {
		return fmt.Errorf("create: %w", err)
	}
	fd, err := openAt(dir, name, unix.O_PATH, 0)
	if err != nil {
		return err
	}
	defer closeFD(fd)
	return handle{fd, h.Kind}.apply(h)
}

// createLink gives another name to the file that target leads to from root.
func createLink(dir int, name string, root int, target []string) error {
	last := len(target) - 1
	parent, err := openBeneath(root, target[:last])
	if err == nil {
		defer closeFD(parent)
		err = unix.Linkat(parent, target[last], dir, name, 0)
	}
	if err != nil {
		return fmt.Errorf("create hard link: %w", err)
	}
	return nil
}

// createDir opens a directory, which it first makes if need be. A new one is private until it is filled.
func createDir(dir int, name string) (fd int, isNew bool, err error) {
	err = unix.Mkdirat(dir, name, 0o700)
	if isNew = err == nil; isNew || errors.Is(err, unix.EEXIST) {
		fd, err = openAt(dir, name, unix.O_RDONLY|unix.O_DIRECTORY, 0)
	}
	if err != nil {
		return -1, false, fmt.Errorf("create directory: %w", err)
	}
	return fd, isNew, nil
}
