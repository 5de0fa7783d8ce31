// Package delta sends the changes between two moments of a volume as a stream, and applies such a stream to a copy of
// the older moment. A moment is an image or a directory tree that nothing writes to.
//
// The sender finds the changes by asking where the two moments keep their data, so it reads only what it sends. The
// receiver's copy has the same content, but other addresses and inode numbers, so the stream mentions neither.
//
// Every record of a stream says what shall be, and may be applied again. That is what lets a transfer go on from a
// checkpoint, however much of what came after it had reached the disk.
package delta

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"

	"golang.org/x/sys/unix"

	"github.com/hostpath-csi/hostpath-csi/internal/copy/tree"
)

// ErrDamaged means that a stream is cut, damaged or unsafe.
var ErrDamaged = errors.New("the stream of changes is damaged")

// Options control Apply.
type Options struct {
	// Floor, if set, stops Apply with tree.ErrBelowFloor before it leaves too little of the disk free.
	Floor *tree.Floor
	// Checkpoint, if set, is called about every 64 MiB, once all before that position is verified and durable.
	// The calls come one at a time, from another goroutine, and have ended when Apply returns.
	// A position means something only to Send, and is no count of bytes.
	Checkpoint func(position int64) error
	// Touched, if set, is told of each range of a regular file before it is changed.
	Touched func(offset, length int64)
}

// Send writes what turns base into target. With an empty base it writes the whole, which turns any content into target.
// from is 0, or a position that Apply's Checkpoint gave for the same base and target: what came before it is left out.
func Send(ctx context.Context, w io.Writer, base, target string, from int64) error {
	if err := describe(ctx, &sender{writer: newWriter(w)}, base, target, from); err != nil {
		return fmt.Errorf("send %q: %w", target, err)
	}
	return nil
}

// Size estimates, without reading data, how many bytes Send would write.
func Size(ctx context.Context, base, target string, from int64) (int64, error) {
	var e estimate
	if err := describe(ctx, &e, base, target, from); err != nil {
		return 0, fmt.Errorf("measure the changes in %q: %w", target, err)
	}
	return e.bytes, nil
}

// Equal reports whether two images or two trees have the same content. It reads data only where blocks are not shared,
// and stops at the first difference. One may be an idle live volume. Access times are not compared.
func Equal(ctx context.Context, a, b string) (bool, error) {
	err := describe(ctx, comparison{}, a, b, 0)
	if err != nil && !errors.Is(err, errDifferent) {
		return false, fmt.Errorf("compare %q with %q: %w", a, b, err)
	}
	return err == nil, nil
}

// Apply changes path in place, and makes it durable. path is a clone of the base, or what an interrupted Apply of the
// same changes left. For a whole it may hold anything, and its blocks stay shared where the data is equal.
//
// It returns nil only if the stream was whole, undamaged and read to its end. It applies nothing that it has not
// verified, so after any error path can be discarded or resumed.
func Apply(ctx context.Context, r io.Reader, path string, o Options) error {
	if err := apply(ctx, r, path, o); err != nil {
		return fmt.Errorf("apply changes to %q: %w", path, err)
	}
	return nil
}

func describe(ctx context.Context, out output, base, target string, from int64) error {
	if from < 0 {
		return fmt.Errorf("%d is not a position", from)
	}
	info, err := os.Lstat(target)
	if err != nil {
		return err
	}
	if info.IsDir() {
		return describeTree(ctx, out, base, target, from)
	}
	return describeImage(ctx, out, base, target, from)
}

func describeImage(ctx context.Context, out output, base, target string, from int64) error {
	var c change
	var err error
	if c.target, c.size, err = openImage(target, os.O_RDONLY); err != nil {
		return err
	}
	defer closeFile(c.target)
	if base != "" {
		if c.base, c.baseSize, err = openImage(base, os.O_RDONLY); err != nil {
			return err
		}
		defer closeFile(c.base)
	}
	c.from, c.position = from, func(offset int64) int64 { return offset }
	if err := out.put(record{kind: beginImage, number: version}); err != nil {
		return err
	}
	if err := out.content(ctx, c); err != nil {
		return err
	}
	return out.put(record{kind: end})
}

func openImage(path string, flags int) (_ *os.File, size int64, _ error) {
	info, err := os.Lstat(path)
	if err != nil {
		return nil, 0, err
	}
	if !info.Mode().IsRegular() {
		return nil, 0, fmt.Errorf("%q is not an image file", path)
	}
	file, err := os.OpenFile(path, flags|unix.O_NOFOLLOW, 0)
	return file, info.Size(), err
}

// closeFile is for files that were only read, or whose writes a sync reports on.
func closeFile(file *os.File) { _ = file.Close() }
