package tree

import (
	"context"
	"os"

	"golang.org/x/sys/unix"
)

// Usage is what a tree takes up on its disk.
type Usage struct{ Bytes, Inodes int64 }

// Measure adds up the allocated bytes and the inodes of dir and all under it but mounts. A file with
// several names counts once. The tree may change meanwhile.
func Measure(ctx context.Context, dir string) (Usage, error) {
	var usage Usage
	err := measureEach(ctx, dir, walker{}, func(e *entry) error {
		usage.Bytes += int64(e.stat.Blocks) * 512
		usage.Inodes++
		return nil
	})
	if err != nil {
		return Usage{}, err
	}
	return usage, nil
}

// measureEach gives add each file of a tree once, however many names it has. It leaves out mounts.
func measureEach(ctx context.Context, dir string, w walker, add inspector) (err error) {
	root, err := openRoot(dir, unix.O_PATH)
	if err != nil {
		return err
	}
	defer closeFD(root)
	defer annotate(&err, "measure", dir)
	var seen Links[struct{}]
	return w.walk(ctx, root, inspector(func(e *entry) error {
		if _, again := seen.meet(e, struct{}{}); again || e.mount {
			return nil
		}
		return add(e)
	}))
}

// Sharing says how many bytes of a file's or a tree's blocks are its own, and how many it shares with other files.
type Sharing struct {
	Shared    int64
	Written   int64 // its own, and holding data
	Unwritten int64 // its own, and only allocated
}

// Own returns the bytes that a removal would free.
func (s Sharing) Own() int64 { return s.Written + s.Unwritten }

// MeasureSharing reads the map of extents of an image, or of each file in a tree. Both may change meanwhile.
func MeasureSharing(ctx context.Context, path string) (s Sharing, err error) {
	batch := new(fiemap)
	if info, err := os.Stat(path); err == nil && !info.IsDir() {
		err = withImage(path, unix.O_RDONLY, func(fd int) error {
			// What overwrites a shared block and is still in memory has taken its room, and would be counted again.
			_ = unix.SyncFileRange(fd, 0, 0, unix.SYNC_FILE_RANGE_WRITE_AND_WAIT)
			return eachExtent(ctx, fd, batch, s.add)
		})
		return s, err
	}
	err = measureEach(ctx, path, walker{opens: true}, func(e *entry) error {
		if e.kind() != unix.S_IFREG || e.stat.Blocks == 0 {
			s.Written += int64(e.stat.Blocks) * 512
			return nil
		}
		fd, err := reopen(e.fd, unix.O_RDONLY)
		if err != nil {
			return err
		}
		defer closeFD(fd)
		return eachExtent(ctx, fd, batch, s.add)
	})
	return s, err
}

func (s *Sharing) add(_, length int64, flags uint32) error {
	switch {
	case flags&extentShared != 0:
		s.Shared += length
	case flags&extentUnwritten != 0:
		s.Unwritten += length
	default:
		s.Written += length
	}
	return nil
}

// unsharePiece bounds one call of Unshare to the kernel, since writes to the image wait for it.
const unsharePiece = 8 << 20

// Unshare gives an image on XFS its own copy of each block that it shares. Its content stays as it is, and it may be
// in use. Other filesystems return errors.ErrUnsupported.
func Unshare(ctx context.Context, path string) error {
	return withImage(path, unix.O_RDWR, func(fd int) error {
		return eachExtent(ctx, fd, new(fiemap), func(offset, length int64, flags uint32) error {
			for end := offset + length; flags&extentShared != 0 && offset < end; offset += unsharePiece {
				if err := ctx.Err(); err != nil {
					return err
				}
				if err := unix.Fallocate(fd, unix.FALLOC_FL_UNSHARE_RANGE|unix.FALLOC_FL_KEEP_SIZE, offset, min(unsharePiece, end-offset)); err != nil {
					return err
				}
			}
			return nil
		})
	})
}

func withImage(path string, access int, fn func(fd int) error) (err error) {
	defer annotate(&err, "image", path)
	fd, err := unix.Open(path, access|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer closeFD(fd)
	return fn(fd)
}

// eachExtent visits a file's extents as they are on the disk, without writing out what is still in memory.
func eachExtent(ctx context.Context, fd int, batch *fiemap, visit func(offset, length int64, flags uint32) error) error {
	for next := int64(0); ; {
		if err := ctx.Err(); err != nil {
			return err
		}
		if err := batch.read(fd, next, 0); err != nil || batch.mapped == 0 {
			return err
		}
		for _, e := range batch.extents[:batch.mapped] {
			start, end := max(int64(e.logical), next), int64(e.logical+e.length)
			if end <= start {
				return nil // An inline extent is given again when the rest of its block is asked for.
			}
			if err := visit(start, end-start, e.flags); err != nil || e.flags&extentLast != 0 {
				return err
			}
			next = end
		}
	}
}
