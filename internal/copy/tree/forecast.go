package tree

import (
	"context"
	"errors"
	"fmt"
	"os"
	"runtime"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/hostpath-csi/hostpath-csi/internal/copy/tree/internal/pax"
)

const (
	// trivialBytes is copied too soon by any disk to be worth a trial.
	trivialBytes = 32 << 20
	trialTime    = 250 * time.Millisecond
)

// DataBytes returns how much of an image file is not holes. For a block device it is the whole size.
func DataBytes(ctx context.Context, file *os.File) (int64, error) {
	defer runtime.KeepAlive(file)
	img, err := imageOf(file)
	if err != nil {
		return 0, err
	}
	extents, err := img.extents(ctx)
	return (&pax.Header{Extents: extents}).DataBytes(), err
}

// Forecast estimates how long CopyImage would take without reflinks, by copying the start for a moment.
// What it writes to the destination is of no use, and CopyImage replaces it.
func Forecast(ctx context.Context, from, to *os.File, options Options) (time.Duration, error) {
	defer runtime.KeepAlive(from)
	defer runtime.KeepAlive(to)
	source, target, err := imagesOf(from, to)
	if err != nil {
		return 0, err
	}
	// An earlier trial would have left just the start in the cache, and so make this one too hopeful.
	_ = unix.Fadvise(source.fd, 0, 0, unix.FADV_DONTNEED)
	extents, err := source.extents(ctx)
	total := (&pax.Header{Extents: extents}).DataBytes()
	if err != nil || total <= trivialBytes {
		return 0, err
	}

	var done int64
	read, began := readFrom(source.fd), time.Now()
	trial, cancel := context.WithTimeout(ctx, trialTime)
	defer cancel()
	err = target.fill(trial, source.size, extents, func(offset int64, data []byte) error {
		done += int64(len(data))
		return read(offset, data)
	}, &budget{limit: options.Limit}, options.Floor)
	if err != nil && (ctx.Err() != nil || !errors.Is(err, context.DeadlineExceeded)) {
		return 0, err
	}
	// The page cache absorbs a small copy at the speed of memory. A larger one has to wait for the disk.
	if total > writeCacheBytes() {
		if err := unix.Fdatasync(target.fd); err != nil {
			return 0, fmt.Errorf("flush the copy: %w", err)
		}
	}
	return time.Duration(float64(time.Since(began)) * float64(total) / float64(max(done, bufferSize))), nil
}

// writeCacheBytes returns how much can be written before the kernel starts to send it to the disk.
func writeCacheBytes() int64 {
	text, _ := os.ReadFile("/proc/vmstat")
	_, rest, _ := strings.Cut(string(text), "nr_dirty_background_threshold ")
	var pages int64
	_, _ = fmt.Sscan(rest, &pages)
	return pages * int64(os.Getpagesize())
}
