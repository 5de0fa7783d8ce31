package tree

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"runtime"
	"time"

	"golang.org/x/sys/unix"

	"github.com/hostpath-csi/hostpath-csi/internal/copy/tree/internal/pax"
)

// CopyImage makes the start of to equal to the whole of from, whatever it held. Each is a regular file or
// a block device. A file that is too short is extended. The offsets of both files may move.
func CopyImage(ctx context.Context, from, to *os.File, options Options) (err error) {
	defer runtime.KeepAlive(from)
	defer runtime.KeepAlive(to)
	defer annotate(&err, "copy image", from.Name())
	if err := ctx.Err(); err != nil {
		return err
	}
	source, target, err := imagesOf(from, to)
	if err != nil {
		return err
	}
	if inodeOf(&source.stat) == inodeOf(&target.stat) {
		return errors.New("the destination is the source")
	}
	if !source.device && !target.device && source.fits(ctx, options.Limit) {
		if cloneFile(source.fd, target.fd) == nil {
			return nil
		}
		// A clone that has stopped halfway may have lengthened the destination.
		if target, err = imageOf(to); err != nil {
			return err
		}
	}
	verify, err := watchImage(ctx, source, options)
	if err != nil {
		return err
	}
	extents, err := source.extents(ctx)
	if err != nil {
		return err
	}
	if err := target.fill(ctx, source.size, extents, verifying(readFrom(source.fd), verify), &budget{limit: options.Limit}, options.Floor); err != nil {
		return err
	}
	return verify()
}

// verifying checks the source for changes during the copy, so that a long copy that would fail anyway ends early.
func verifying(read sink, verify func() error) sink {
	const interval = 100 * time.Millisecond
	due := time.Now().Add(interval)
	return func(offset int64, data []byte) error {
		if time.Now().After(due) {
			if err := verify(); err != nil {
				return err
			}
			due = time.Now().Add(interval)
		}
		return read(offset, data)
	}
}

// image is a regular file or a block device.
type image struct {
	fd     int
	stat   unix.Statx_t
	size   int64
	device bool
}

func imageOf(file *os.File) (*image, error) {
	img := &image{fd: int(file.Fd())}
	err := statAt(img.fd, "", &img.stat)
	switch {
	case err != nil:
	case kindOf(&img.stat) == unix.S_IFREG:
		img.size = int64(img.stat.Size)
	case kindOf(&img.stat) == unix.S_IFBLK:
		img.device = true
		img.size, err = file.Seek(0, io.SeekEnd)
	default:
		err = errors.New("not a regular file or a block device")
	}
	return img, failedAt(file.Name(), err)
}

func imagesOf(from, to *os.File) (source, target *image, err error) {
	if source, err = imageOf(from); err == nil {
		target, err = imageOf(to)
	}
	return source, target, err
}

// extents returns the parts that may hold data.
func (img *image) extents(ctx context.Context) ([]pax.Extent, error) {
	if !img.device {
		return dataExtents(ctx, img.fd, &img.stat)
	}
	// A mounted filesystem writes past the device's own cache, which may thus be stale.
	if err := unix.Fadvise(img.fd, 0, 0, unix.FADV_DONTNEED); err != nil {
		return nil, fmt.Errorf("drop the device's cache: %w", err)
	}
	return []pax.Extent{{Length: img.size}}, nil
}

// fits tells whether the data is known to be within the limit without reading it.
func (img *image) fits(ctx context.Context, limit int64) bool {
	if limit <= 0 || img.size <= limit {
		return true
	}
	extents, err := img.extents(ctx)
	return err == nil && (&pax.Header{Extents: extents}).DataBytes() <= limit
}

// fill makes the first size bytes hold the given extents, and zeros between them.
func (img *image) fill(ctx context.Context, size int64, extents []pax.Extent, from sink, b *budget, floor *Floor) error {
	if img.size < size {
		if img.device {
			return fmt.Errorf("%w: the image has %d bytes and the device only %d", ErrTooLarge, size, img.size)
		}
		if err := unix.Ftruncate(img.fd, size); err != nil {
			return fmt.Errorf("extend the destination to %d bytes: %w", size, err)
		}
	}
	var done int64
	write := newGuard(floor, img.fd).writeTo(img.fd)
	err := pump(ctx, extents, from, skipZeros(func(offset int64, data []byte) error {
		if err := b.spendData(int64(len(data))); err != nil {
			return err
		}
		if err := img.erase(ctx, done, offset); err != nil {
			return err
		}
		done = offset + int64(len(data))
		return write(offset, data)
	}))
	if err != nil {
		return err
	}
	return img.erase(ctx, done, size)
}

// erase makes a range read as zeros. Space that a file has reserved but never written stays reserved.
func (img *image) erase(ctx context.Context, start, end int64) error {
	const step = 256 << 20 // between looks at the context
	end = min(end, img.size)
	for start < end {
		if err := ctx.Err(); err != nil {
			return err
		}
		stop := end
		if !img.device {
			data, err := unix.Seek(img.fd, start, unix.SEEK_DATA)
			if errors.Is(err, unix.ENXIO) || err == nil && data >= end {
				return nil
			}
			if err == nil {
				start = data
			}
			if hole, err := unix.Seek(img.fd, start, unix.SEEK_HOLE); err == nil && hole > start {
				stop = min(hole, end)
			}
		}
		// Devices zero only whole blocks, so ragged ends go by themselves.
		stop = min(stop, start+step)
		if ragged := start % blockSize; ragged != 0 {
			stop = min(stop, start+blockSize-ragged)
		} else if stop-start > blockSize {
			stop -= stop % blockSize
		}
		if err := img.zero(ctx, pax.Extent{Offset: start, Length: stop - start}); err != nil {
			return err
		}
		start = stop
	}
	return nil
}

func (img *image) zero(ctx context.Context, e pax.Extent) error {
	for _, mode := range []uint32{unix.FALLOC_FL_PUNCH_HOLE, unix.FALLOC_FL_ZERO_RANGE} {
		if unix.Fallocate(img.fd, mode|unix.FALLOC_FL_KEEP_SIZE, e.Offset, e.Length) == nil {
			return nil
		}
	}
	blank := func(_ int64, data []byte) error {
		clear(data)
		return nil
	}
	return pump(ctx, []pax.Extent{e}, blank, writeTo(img.fd))
}

// FillImage writes so many bytes of a stream over an image or a device, and leaves holes for their zeros.
func FillImage(ctx context.Context, from io.Reader, size int64, to *os.File, floor *Floor) error {
	defer runtime.KeepAlive(to)
	target, err := imageOf(to)
	if err != nil {
		return err
	}
	read := func(_ int64, data []byte) error {
		_, err := io.ReadFull(from, data)
		return err
	}
	return target.fill(ctx, size, []pax.Extent{{Length: size}}, read, &budget{}, floor)
}

// EraseFrom makes an image or a device read as zeros from an offset to its end.
func EraseFrom(ctx context.Context, file *os.File, offset int64) error {
	defer runtime.KeepAlive(file)
	img, err := imageOf(file)
	if err != nil {
		return err
	}
	return img.erase(ctx, offset, img.size)
}
