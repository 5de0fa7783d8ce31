package delta

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"

	"github.com/hostpath-csi/hostpath-csi/internal/copy/tree"
)

// blockSize is the unit in which data is compared, and found to be zeros.
const blockSize = 4096

// A change is a regular file in two moments.
type change struct {
	base, target   *os.File // base is nil if the receiver's file may hold anything
	baseSize, size int64
	// from is the offset before which the receiver has everything.
	from int64
	// position names an offset in a checkpoint.
	position func(offset int64) int64
}

// ranges gives visit, in order, all the parts of the target that the receiver may lack. It reads no data.
func (c change) ranges(ctx context.Context, visit func(tree.Difference) error) error {
	// Past the base's end the receiver has zeros, even within a block that the two moments share.
	common := c.size
	if c.baseSize < c.size {
		common = c.baseSize - c.baseSize%blockSize
	}
	if c.from < common {
		err := tree.Differences(ctx, c.base, c.target, func(d tree.Difference) error {
			start, stop := max(d.Offset, c.from), min(d.Offset+d.Length, common)
			if start >= stop {
				return nil
			}
			d.Offset, d.Length = start, stop-start
			return visit(d)
		})
		if err != nil {
			return err
		}
	}
	done := max(c.from, common)
	holeUntil := func(offset int64) error {
		if offset <= done {
			return nil
		}
		return visit(tree.Difference{Offset: done, Length: offset - done, Zeros: true})
	}
	err := tree.DataRanges(ctx, c.target, done, c.size, func(offset, length int64) error {
		if err := holeUntil(offset); err != nil {
			return err
		}
		done = offset + length
		return visit(tree.Difference{Offset: offset, Length: length})
	})
	if err != nil {
		return err
	}
	return holeUntil(c.size)
}

var errDifferent = errors.New("they differ")

// compare returns errDifferent unless both files hold the same bytes.
func (c change) compare(ctx context.Context) error {
	if c.base == nil || c.baseSize != c.size {
		return errDifferent
	}
	was, is := buffers.Get().(*buffer), buffers.Get().(*buffer)
	defer buffers.Put(was)
	defer buffers.Put(is)
	return c.ranges(ctx, func(d tree.Difference) error {
		return inPieces(ctx, d, func(piece tree.Difference) error {
			was, is := was[:piece.Length], is[:piece.Length]
			if err := errors.Join(readAt(c.base, was, piece.Offset), readAt(c.target, is, piece.Offset)); err != nil {
				return err
			}
			if !bytes.Equal(was, is) {
				return errDifferent
			}
			return nil
		})
	})
}

// inPieces cuts a range into pieces that fit a buffer.
func inPieces(ctx context.Context, d tree.Difference, visit func(tree.Difference) error) error {
	for stop := d.Offset + d.Length; d.Offset < stop; d.Offset += d.Length {
		if err := ctx.Err(); err != nil {
			return err
		}
		d.Length = min(stop-d.Offset, maxPayload-d.Offset%maxPayload)
		if err := visit(d); err != nil {
			return err
		}
	}
	return nil
}

func readAt(file *os.File, into []byte, offset int64) error {
	_, err := file.ReadAt(into, offset)
	if errors.Is(err, io.EOF) {
		return fmt.Errorf("%w: %q has shrunk", tree.ErrChanged, file.Name())
	}
	return err
}

// inRuns cuts so many bytes into blocks, and gives visit each run of neighbours that fall into the same class.
func inRuns[Class comparable](length int, classOf func(start, stop int) Class, visit func(class Class, start, stop int) error) error {
	var class Class
	first := 0
	for start := 0; start < length; start += blockSize {
		next := classOf(start, min(start+blockSize, length))
		if start > 0 && next != class {
			if err := visit(class, first, start); err != nil {
				return err
			}
			first = start
		}
		class = next
	}
	return visit(class, first, length)
}
