package tree

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"runtime"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/hostpath-csi/hostpath-csi/internal/copy/tree/internal/pax"
)

const bufferSize = 256 << 10

var (
	buffers = sync.Pool{New: func() any { return new([bufferSize]byte) }}
	zeros   [bufferSize]byte
)

// extentList collects extents in order. To stay within pax.MaxExtents it gives up on ever larger holes.
type extentList struct {
	extents []pax.Extent
	bridged int64 // holes up to this size count as data
}

func (l *extentList) add(e pax.Extent) {
	if n := len(l.extents); n > 0 && e.Offset-l.extents[n-1].End() <= l.bridged {
		l.extents[n-1].Length = e.End() - l.extents[n-1].Offset
		return
	}
	l.extents = append(l.extents, e)
	if len(l.extents) >= pax.MaxExtents {
		all := l.extents
		l.extents, l.bridged = nil, max(2*l.bridged, blockSize)
		for _, e := range all {
			l.add(e)
		}
	}
}

// dataExtents finds the parts of a regular file that are not holes. It does so before any is read, since
// read-ahead makes space that is only reserved look like data.
func dataExtents(ctx context.Context, fd int, st *unix.Statx_t) ([]pax.Extent, error) {
	size := int64(st.Size)
	if size > 0 && size <= 16*blockSize && int64(st.Blocks)*512 >= size {
		return []pax.Extent{{Length: size}}, nil
	}
	var list extentList
	err := seekData(ctx, fd, 0, size, func(offset, length int64) error {
		list.add(pax.Extent{Offset: offset, Length: length})
		return nil
	})
	return list.extents, err
}

// DataRanges gives visit, in order, the parts of a regular file between two offsets that are not holes.
func DataRanges(ctx context.Context, file *os.File, from, to int64, visit func(offset, length int64) error) error {
	defer runtime.KeepAlive(file)
	return seekData(ctx, int(file.Fd()), from, to, visit)
}

func seekData(ctx context.Context, fd int, from, to int64, visit func(offset, length int64) error) error {
	for from < to {
		if err := ctx.Err(); err != nil {
			return err
		}
		var end int64
		start, err := unix.Seek(fd, from, unix.SEEK_DATA)
		if err == nil && start < to {
			end, err = unix.Seek(fd, start, unix.SEEK_HOLE)
		}
		switch {
		case errors.Is(err, unix.ENXIO), err == nil && start >= to:
			return nil
		case errors.Is(err, unix.EINVAL):
			return visit(from, to-from)
		case err != nil:
			return fmt.Errorf("find holes: %w", err)
		}
		if err := visit(start, min(end, to)-start); err != nil {
			return err
		}
		from = end
	}
	return nil
}

// sink takes a piece of a file. Pieces come in order, and the bytes are valid only during the call.
type sink func(offset int64, data []byte) error

// pump moves the extents from a source, which fills the buffer that it is given, to a sink.
func pump(ctx context.Context, extents []pax.Extent, from, to sink) error {
	buffer := buffers.Get().(*[bufferSize]byte)
	defer buffers.Put(buffer)
	for _, e := range extents {
		for offset := e.Offset; offset < e.End(); {
			if err := ctx.Err(); err != nil {
				return err
			}
			data := buffer[:min(bufferSize, e.End()-offset)]
			if err := from(offset, data); err != nil {
				return err
			}
			if err := to(offset, data); err != nil {
				return err
			}
			offset += int64(len(data))
		}
	}
	return nil
}

// readFrom reads a file. If that has shrunk, the rest is zeros: noticing changes is the watch's job.
func readFrom(fd int) sink {
	return func(offset int64, data []byte) error {
		for len(data) > 0 {
			n, err := unix.Pread(fd, data, offset)
			switch {
			case errors.Is(err, unix.EINTR):
			case err != nil:
				return fmt.Errorf("read: %w", err)
			case n == 0:
				clear(data)
				return nil
			default:
				data, offset = data[n:], offset+int64(n)
			}
		}
		return nil
	}
}

func writeTo(fd int) sink {
	return func(offset int64, data []byte) error {
		for len(data) > 0 {
			n, err := unix.Pwrite(fd, data, offset)
			switch {
			case errors.Is(err, unix.EINTR):
			case err != nil:
				return fmt.Errorf("write: %w", err)
			default:
				data, offset = data[n:], offset+int64(n)
			}
		}
		return nil
	}
}

// skipZeros passes on only the blocks that hold something.
func skipZeros(to sink) sink {
	return func(offset int64, data []byte) error {
		span := func(from int, blank bool) int {
			for from < len(data) {
				block := data[from:min(from+blockSize, len(data))]
				if bytes.Equal(block, zeros[:len(block)]) != blank {
					break
				}
				from += len(block)
			}
			return from
		}
		for start := span(0, true); start < len(data); {
			end := span(start, false)
			if err := to(offset+int64(start), data[start:end]); err != nil {
				return err
			}
			start = span(end, true)
		}
		return nil
	}
}

// extendOverHole gives its full size to a file that ends in a hole.
func extendOverHole(fd int, extents []pax.Extent, size int64) error {
	if n := len(extents); size == 0 || n > 0 && extents[n-1].End() == size {
		return nil
	}
	if err := unix.Ftruncate(fd, size); err != nil {
		return fmt.Errorf("extend to %d bytes: %w", size, err)
	}
	return nil
}
