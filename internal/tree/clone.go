package tree

import (
	"context"
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"
)

// probeBytes is a multiple of every filesystem's block size, and less than any image.
const probeBytes = 64 << 10

// A Clone is a copy of an image that shares its blocks.
type Clone struct{ from, to *os.File }

// NewClone begins a clone. It returns errors.ErrUnsupported, and has changed nothing, if the files cannot share blocks.
func NewClone(from, to *os.File) (*Clone, error) {
	err := unix.IoctlFileCloneRange(int(to.Fd()), &unix.FileCloneRange{Src_fd: int64(from.Fd()), Src_length: probeBytes})
	switch {
	case err == nil:
		return &Clone{from: from, to: to}, nil
	case errors.Is(err, errors.ErrUnsupported), errors.Is(err, unix.EXDEV), errors.Is(err, unix.EINVAL), errors.Is(err, unix.ENOTTY):
		return nil, errors.ErrUnsupported
	}
	return nil, fmt.Errorf("clone image %q: %w", from.Name(), err)
}

// Finish makes the clone equal to its source.
func (c *Clone) Finish(ctx context.Context) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	if err := unix.IoctlFileClone(int(c.to.Fd()), int(c.from.Fd())); err != nil {
		return fmt.Errorf("clone image %q: %w", c.from.Name(), err)
	}
	return nil
}
