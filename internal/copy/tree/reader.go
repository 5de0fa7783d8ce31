package tree

import (
	"context"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/hostpath-csi/hostpath-csi/internal/copy/tree/internal/pax"
)

// reader is the side of Copy and Pack that reads the source, watches it for changes, and holds it to the limit.
type reader struct {
	ctx     context.Context
	options Options
	budget  budget
	watch   *watch
}

func newReader(ctx context.Context, options Options) *reader {
	return &reader{ctx: ctx, options: options, budget: budget{limit: options.Limit, dataOnly: options.DataOnly}}
}

// walk visits a tree, and fails if that has changed meanwhile. The visitor must note each entry with the watch.
func (r *reader) walk(dir string, w walker, v visitor) error {
	root, err := openRoot(dir, unix.O_PATH)
	if err != nil {
		return err
	}
	defer closeFD(root)
	if r.watch, err = watchTree(r.ctx, root, r.options); err != nil {
		return err
	}
	if err := w.walk(r.ctx, root, v); err != nil {
		return err
	}
	return r.watch.verify(r.ctx, root)
}

// header describes an entry, and charges for all but its data.
func (r *reader) header(e *entry, fd int) (*pax.Header, error) {
	h, err := describe(e, fd)
	if err != nil {
		return nil, err
	}
	return h, r.budget.spendOverhead(overhead(h))
}

// read describes an entry, charges for it, and hands it to use. If the header has extents, fd is open to read them.
func (r *reader) read(e *entry, use func(h *pax.Header, fd int) error) error {
	if e.kind() != unix.S_IFREG {
		h, err := r.header(e, e.fd)
		if err != nil {
			return err
		}
		return use(h, -1)
	}
	if e.mount {
		return use(headerOf(&e.stat), -1)
	}
	fd, err := reopen(e.fd, unix.O_RDONLY)
	if err != nil {
		return fmt.Errorf("open: %w", err)
	}
	defer closeFD(fd)
	h, err := r.header(e, fd)
	if err != nil {
		return err
	}
	if r.watch != nil && h.Size > 0 {
		exposeMappedWrites(fd)
	}
	if h.Extents, err = dataExtents(r.ctx, fd, &e.stat); err != nil {
		return err
	}
	if err := r.budget.spendData(h.DataBytes()); err != nil {
		return err
	}
	return use(h, fd)
}
