package tree

import (
	"context"
	"errors"
	"runtime"
	"sync"

	"golang.org/x/sys/unix"
)

// entry is a file met on a walk.
type entry struct {
	place *Place
	stat  unix.Statx_t
	// fd is an O_PATH descriptor, or a readable one for a directory. It is -1 for a mount, and for
	// other files on a walk that only looks.
	fd int
	// mount marks a mount point, which shows as an empty directory or file.
	mount bool
}

func (e *entry) kind() uint32 { return kindOf(&e.stat) }

// visitor receives the entries of one directory.
type visitor interface {
	// file receives anything but a directory.
	file(e *entry) error
	// directory calls descend with the visitor for what is inside.
	directory(e *entry, descend func(visitor) error) error
}

// walker visits a tree. Entries that vanish meanwhile are passed over.
type walker struct {
	// opens asks for a descriptor with every entry.
	opens bool
	// parallel allows concurrent calls of the visitors.
	parallel bool

	ctx     context.Context
	fail    context.CancelCauseFunc
	mountID uint64
	slots   chan struct{} // one element for each goroutine at work
}

func (w walker) walk(ctx context.Context, root int, v visitor) error {
	w.ctx, w.fail = context.WithCancelCause(ctx)
	defer w.fail(nil)
	workers := 1
	if w.parallel {
		workers = min(runtime.GOMAXPROCS(0), 4)
	}
	w.slots = make(chan struct{}, workers)
	w.slots <- struct{}{}

	e := entry{fd: root}
	if err := statAt(root, "", &e.stat); err != nil {
		return err
	}
	w.mountID = e.stat.Mnt_id
	w.report(nil, w.enter(&e, v, 0))
	if err := ctx.Err(); err != nil {
		return err
	}
	return context.Cause(w.ctx)
}

// report ends the walk at its first error.
func (w *walker) report(at *Place, err error) {
	if err != nil && w.ctx.Err() == nil {
		w.fail(at.Failed(err))
	}
}

func (w *walker) enter(e *entry, v visitor, depth int) error {
	if e.mount {
		return v.directory(e, func(visitor) error { return nil })
	}
	if depth > MaxDepth {
		return errTooDeep
	}
	dir := *e
	var err error
	if dir.fd, err = openQuietly(e.fd, ".", unix.O_RDONLY); err != nil {
		return unlessVanished(err)
	}
	defer closeFD(dir.fd)
	if depth > 0 {
		closeFD(e.fd)
		e.fd = -1
	}
	return v.directory(&dir, func(inner visitor) error {
		w.list(&dir, inner, depth+1)
		return w.ctx.Err()
	})
}

func (w *walker) list(dir *entry, v visitor, depth int) {
	var others sync.WaitGroup
	shared := false
	visit := func(entries []Listed) {
		for _, d := range entries {
			if w.ctx.Err() != nil {
				return
			}
			at := &Place{dir.place, d.Name}
			w.report(at, w.visit(dir.fd, at, v, depth))
		}
	}
	share := func(entries []Listed) {
		select {
		case w.slots <- struct{}{}:
			shared = true
			others.Go(func() {
				visit(entries)
				<-w.slots
			})
		default:
			visit(entries)
		}
	}
	for w.ctx.Err() == nil {
		entries, err := readDir(dir.fd)
		if len(entries) == 0 {
			w.report(dir.place, unlessVanished(err))
			break
		}
		var files []Listed
		for i, d := range entries {
			if d.IsDir {
				share(entries[i : i+1])
			} else {
				files = append(files, d)
			}
		}
		share(files)
	}
	if shared {
		<-w.slots
		others.Wait()
		w.slots <- struct{}{}
	}
}

func (w *walker) visit(dir int, at *Place, v visitor, depth int) error {
	e := entry{place: at, fd: -1}
	defer func() {
		if e.fd >= 0 {
			closeFD(e.fd)
		}
	}()
	if err := w.examine(dir, &e); err != nil {
		return unlessVanished(err)
	}
	if e.kind() == unix.S_IFDIR {
		return w.enter(&e, v, depth)
	}
	return v.file(&e)
}

func (w *walker) examine(dir int, e *entry) error {
	// Without DONT_SYNC, looking at the mount point of a dead server would hang.
	const quick = unix.AT_SYMLINK_NOFOLLOW | unix.AT_NO_AUTOMOUNT | unix.AT_STATX_DONT_SYNC
	look := func() error {
		return unix.Statx(dir, e.place.name, quick, unix.STATX_BASIC_STATS|unix.STATX_BTIME|unix.STATX_MNT_ID, &e.stat)
	}
	if !w.opens && look() == nil && e.stat.Mnt_id == w.mountID && e.kind() != unix.S_IFDIR {
		return nil
	}
	fd, err := openAt(dir, e.place.name, unix.O_PATH, 0)
	if errors.Is(err, unix.EXDEV) {
		if look() != nil {
			e.stat = unix.Statx_t{Mode: unix.S_IFDIR | 0o700}
		}
		if e.kind() != unix.S_IFDIR {
			e.stat.Mode = e.stat.Mode&0o777 | unix.S_IFREG
		}
		e.mount, e.stat.Size, e.stat.Blocks, e.stat.Nlink = true, 0, 0, 1
		return nil
	}
	if err != nil {
		return err
	}
	e.fd = fd
	return statAt(fd, "", &e.stat)
}

func unlessVanished(err error) error {
	if errors.Is(err, unix.ENOENT) {
		return nil
	}
	return err
}

// inspector is a visitor that treats all entries alike. It sees a directory after its contents.
type inspector func(e *entry) error

func (f inspector) file(e *entry) error { return f(e) }

func (f inspector) directory(e *entry, descend func(visitor) error) error {
	if err := descend(f); err != nil || e.mount {
		return err
	}
	// A rename during the listing can hide an entry, but then shows in this later look.
	if err := statAt(e.fd, "", &e.stat); err != nil {
		return err
	}
	return f(e)
}
