package tree

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/hostpath-csi/hostpath-csi/internal/copy/tree/internal/pax"
)

// Copy copies the directory from, with its own attributes, into the empty directory to. It keeps owners,
// modes, times, links, holes, special files and extended attributes. A mount becomes an empty directory.
func Copy(ctx context.Context, from, to string, options Options) (err error) {
	defer annotate(&err, "copy", from)
	c := &copier{reader: newReader(ctx, options)}
	if c.root, err = openRoot(to, unix.O_RDONLY); err != nil {
		return err
	}
	defer closeFD(c.root)
	c.guard = newGuard(options.Floor, c.root)
	if err := statAt(c.root, "", &c.rootStat); err != nil {
		return err
	}
	if err := dropACLs(c.root); err != nil {
		return err
	}
	return c.walk(from, walker{opens: true, parallel: true}, copyInto{c, c.root})
}

type copier struct {
	*reader
	root     int
	rootStat unix.Statx_t
	guard    *guard
	links    Links[*original]
	// noKernelCopy is set once the kernel has declined to copy between these two filesystems.
	noKernelCopy atomic.Bool
}

// original is the copy of a file's first name.
type original struct {
	place *Place
	done  chan struct{}
	err   error
}

// copyInto is the visitor that fills one directory of the destination.
type copyInto struct {
	*copier
	dir int
}

func (c copyInto) directory(e *entry, descend func(visitor) error) error {
	if inodeOf(&e.stat) == inodeOf(&c.rootStat) && !e.mount {
		return errors.New("the destination lies inside the source")
	}
	if err := c.watch.note(e); err != nil {
		return err
	}
	h, err := c.header(e, e.fd)
	if err != nil {
		return err
	}
	if e.place != nil {
		if err := c.guard.allowEntry(); err != nil {
			return err
		}
		if c.dir, _, err = createDir(c.dir, e.place.name); err != nil {
			return c.explain(err)
		}
		defer closeFD(c.dir)
	}
	if err := descend(c); err != nil {
		return err
	}
	return handle{c.dir, unix.S_IFDIR}.apply(h)
}

func (c copyInto) file(e *entry) error {
	if err := c.watch.note(e); err != nil {
		return err
	}
	if err := c.guard.allowEntry(); err != nil {
		return err
	}
	if e.place.parent == nil && e.place.name == "lost+found" {
		_ = unix.Unlinkat(c.dir, e.place.name, unix.AT_REMOVEDIR) // If it stays, creating the file says so.
	}
	return c.explain(c.copyOrLink(e))
}

// explain interprets the error for a name that is already taken. A directory that is being changed may list a name
// twice.
func (c *copier) explain(err error) error {
	switch {
	case !errors.Is(err, unix.EEXIST) && !errors.Is(err, unix.ENOTDIR) && !errors.Is(err, unix.ELOOP):
		return err
	case c.watch == nil:
		return nil
	default:
		return fmt.Errorf("%w, or the destination was not empty", ErrChanged)
	}
}

func (c copyInto) copyOrLink(e *entry) error {
	if e.stat.Nlink < 2 {
		return c.copyFile(e)
	}
	first, again := c.links.meet(e, &original{place: e.place, done: make(chan struct{})})
	if !again {
		defer close(first.done)
		first.err = c.copyFile(e)
		return first.err
	}
	<-first.done
	if first.err != nil {
		return c.copyFile(e)
	}
	return createLink(c.dir, e.place.name, c.root, first.place.Names())
}

func (c copyInto) copyFile(e *entry) error {
	return c.read(e, func(h *pax.Header, from int) error {
		if h.Kind != unix.S_IFREG {
			return createNode(c.dir, e.place.name, h)
		}
		return createFile(c.dir, e.place.name, h, func(to int) error {
			for _, extent := range h.Extents {
				if err := c.copyExtent(from, to, extent); err != nil {
					return err
				}
			}
			return extendOverHole(to, h.Extents, h.Size)
		})
	})
}

// copyExtent lets the kernel copy, which shares the blocks where the filesystem can.
func (c *copier) copyExtent(from, to int, extent pax.Extent) error {
	const step = 16 << 20 // between looks at the context
	offset := extent.Offset
	for offset < extent.End() && !c.noKernelCopy.Load() {
		if err := c.ctx.Err(); err != nil {
			return err
		}
		var n int
		in, out, length := offset, offset, min(step, extent.End()-offset)
		err := c.guard.allow(length, func() (err error) {
			n, err = unix.CopyFileRange(from, &in, to, &out, int(length), 0)
			return err
		})
		if errors.Is(err, unix.EXDEV) || errors.Is(err, unix.ENOTSUP) || errors.Is(err, unix.ENOSYS) {
			c.noKernelCopy.Store(true)
		}
		if n <= 0 {
			break // A real fault shows again below, with the side that it is on.
		}
		offset += int64(n)
	}
	if offset == extent.End() {
		return nil
	}
	return pump(c.ctx, []pax.Extent{{Offset: offset, Length: extent.End() - offset}}, readFrom(from), c.guard.writeTo(to))
}
