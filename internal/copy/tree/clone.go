package tree

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"runtime"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// largestBlock is a multiple of every filesystem's block size. Only whole blocks are shared, but at a file's end.
	largestBlock = 64 << 10
	// pieceExtents is the most extents that one call clones, since writes to the source wait for that call.
	pieceExtents = 64
	// piecePause is the pause between pieces, about as long as one takes. Without it, the next piece gets the file's
	// lock first, and the workload's writes nearly stop.
	piecePause = time.Millisecond
	// mostReadAhead keeps the mappings that a Clone remembers to 12 MiB. Finish reads the rest when it needs them.
	mostReadAhead = 1 << 19
)

// A Clone is a copy of an image that shares its blocks, and is made while the image is being written.
//
// The kernel can clone a whole file at one instant, but writes to it wait meanwhile, and the time grows with its
// extents. So CatchUp clones in small pieces, and Finish clones again only what has been written since. It tells that
// by the addresses: a shared block is never written in place, nor freed and used again while the clone has it.
type Clone struct {
	from, to *os.File
	onXFS    bool
	layout   *layout // of to, as CatchUp left it
}

// NewClone begins a clone into a file that nothing else uses. It returns errors.ErrUnsupported, and has changed
// nothing, if the two cannot share blocks.
func NewClone(from, to *os.File) (*Clone, error) {
	c := &Clone{from: from, to: to}
	source, target, err := imagesOf(c.from, c.to)
	if err != nil {
		return nil, c.failed(err)
	}
	var fs unix.Statfs_t
	if err := unix.Fstatfs(source.fd, &fs); err != nil {
		return nil, c.failed(err)
	}
	c.onXFS = uint32(fs.Type) == unix.XFS_SUPER_MAGIC
	// A last block that is only partly used cannot go into the middle of a longer file.
	if source.device || target.device || target.size > source.size && source.size%fs.Frsize != 0 {
		return nil, errors.ErrUnsupported
	}
	switch err := c.share(0, min(source.size, largestBlock)); {
	case err == nil:
		return c, nil
	case errors.Is(err, errors.ErrUnsupported), errors.Is(err, unix.EXDEV), errors.Is(err, unix.EINVAL), errors.Is(err, unix.ENOTTY):
		return nil, errors.ErrUnsupported
	default:
		return nil, c.failed(err)
	}
}

// CatchUp clones what has changed since it last ran, and returns how many extents that was. The source may be written
// meanwhile, so the result shows no one instant.
//
// It clones only on XFS. btrfs moves extents by itself and hides where compressed data lies, and before Linux 6.1 it
// can take minutes to map a file that shares many extents. There it only writes out what the source has in memory.
func (c *Clone) CatchUp(ctx context.Context) (extents int, err error) {
	if !c.onXFS {
		return 0, c.failed(c.from.Sync())
	}
	source, target, err := imagesOf(c.from, c.to)
	if err != nil {
		return 0, c.failed(err)
	}
	// A last block that is only partly used is left to Finish, since an expansion may put it in the middle of the file.
	if extents, err = c.shareDifferences(ctx, target, source.size-source.size%largestBlock, piecePause); err != nil {
		return 0, c.failed(err)
	}
	ahead := &layout{fd: target.fd}
	if err := ahead.readAhead(mostReadAhead); err != nil {
		return 0, c.failed(err)
	}
	c.layout = ahead
	return extents, nil
}

// Finish makes the start of the clone equal to the whole of the source, as that is at one instant. After CatchUp it is
// quick, provided that nothing writes to the source meanwhile.
func (c *Clone) Finish(ctx context.Context) error {
	if c.layout != nil {
		// A freeze can be ended by others, and a volume that was not mounted can be mounted.
		if err := c.finishInPieces(ctx); !errors.Is(err, ErrChanged) {
			return c.failed(err)
		}
	}
	if err := ctx.Err(); err != nil {
		return c.failed(err)
	}
	defer runtime.KeepAlive(c)
	return c.failed(cloneFile(int(c.from.Fd()), int(c.to.Fd())))
}

func (c *Clone) finishInPieces(ctx context.Context) error {
	source, target, err := imagesOf(c.from, c.to)
	if err != nil {
		return err
	}
	verify, err := watchImage(ctx, source, Options{})
	if err != nil {
		return err
	}
	_, err = c.shareDifferences(ctx, target, source.size, 0)
	// A change to the source may have caused that error, and has Finish clone the whole file instead.
	if changed := verify(); changed != nil {
		return changed
	}
	return err
}

// shareDifferences brings the clone's first size bytes up to date, and returns the number of differences.
func (c *Clone) shareDifferences(ctx context.Context, target *image, size int64, rest time.Duration) (count int, err error) {
	defer runtime.KeepAlive(c)
	older := cmp.Or(c.layout, &layout{fd: target.fd})
	c.layout = nil
	if target.size < size {
		if err := c.to.Truncate(size); err != nil {
			return 0, err
		}
	}
	var start, end int64
	var extents int
	flush := func() error {
		if extents == 0 {
			return nil
		}
		if (count+extents)/pieceExtents > count/pieceExtents {
			time.Sleep(rest)
		}
		count, extents = count+extents, 0
		return c.share(start, end-start)
	}
	err = differences(ctx, older, &layout{fd: int(c.from.Fd())}, size, func(d Difference) error {
		if d.Offset != end || extents == pieceExtents {
			if err := flush(); err != nil {
				return err
			}
		}
		if extents == 0 {
			start = d.Offset
		}
		end, extents = d.Offset+d.Length, extents+1
		return nil
	})
	if err == nil {
		err = flush()
	}
	return count, err
}

// share clones a range, holes included.
func (c *Clone) share(offset, length int64) error {
	defer runtime.KeepAlive(c)
	return cloneRange(int(c.from.Fd()), int(c.to.Fd()), offset, length)
}

func (c *Clone) failed(err error) error {
	if err == nil {
		return nil
	}
	if errors.Is(err, unix.EINVAL) {
		err = fmt.Errorf("%w, which is also how older kernels report a clone that stopped halfway: check that the disk has room, and read the kernel's log", err)
	}
	return fmt.Errorf("clone image %q: %w", c.from.Name(), err)
}
