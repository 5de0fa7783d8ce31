package delta

import (
	"os"
	"slices"
	"strings"

	"github.com/cespare/xxhash/v2"
	"golang.org/x/sys/unix"

	"github.com/hostpath-csi/hostpath-csi/internal/copy/tree"
)

// edit applies the records of a tree.
type edit struct {
	*receiver
	root *tree.Node
	// at is the file that was opened last, for the message of an error.
	at *tree.Place
}

func (r *receiver) tree(path string) (err error) {
	root, err := tree.OpenTree(path)
	if err != nil {
		return err
	}
	defer root.Close()
	top, err := root.Open(os.O_RDONLY)
	if err != nil {
		return err
	}
	defer r.awaitCheckpoint(&err)
	r.editor, r.sync = tree.NewEditor(top, r.options.Floor), func() error { return unix.Syncfs(int(top.Fd())) }
	r.editor.Unlock(root)
	e := &edit{receiver: r, root: root}
	last, err := e.all()
	if err != nil {
		return e.at.Failed(err)
	}
	return r.finish(last)
}

// all applies the moves and the root directory, and returns the record that follows them.
func (e *edit) all() (record, error) {
	for {
		path, next, err := e.nextWithPath()
		switch {
		case err != nil:
		case next.kind == move && next.number > 0 && next.number < int64(len(path)):
			err = e.move(path[:next.number], path[next.number:])
		case len(path) > 0:
			err = unexpected(next)
		case next.kind == enter && len(next.payload) == 0:
			if err = e.directory(e.root); err == nil {
				return e.next()
			}
		default:
			return next, nil
		}
		if err != nil {
			return record{}, err
		}
	}
}

// nextWithPath returns the next record that is not a step, and the steps before it.
func (e *edit) nextWithPath() (path []string, _ record, _ error) {
	for {
		next, err := e.next()
		if err != nil || next.kind != step {
			return path, next, err
		}
		name, err := nameIn(next)
		if err != nil {
			return nil, record{}, err
		}
		if path = append(path, name); len(path) > 2*(tree.MaxDepth+1) {
			return nil, record{}, damaged("a path is too long")
		}
	}
}

// nameIn is the only source of names, and so is what keeps every change inside the tree.
func nameIn(r record) (string, error) {
	name := string(r.payload)
	if name == "" || name == "." || name == ".." || len(name) > unix.NAME_MAX || strings.ContainsAny(name, "/\x00") {
		return "", damaged("%.300q is not the name of a file", name)
	}
	return name, nil
}

func (e *edit) move(source, destination []string) error {
	file, err := e.editor.Find(e.root, source)
	if file == nil {
		return err // Without an error, an earlier attempt has moved it.
	}
	defer file.Close()
	e.at = file.Place()
	if !file.IsRegular() {
		return errNotTheBase
	}
	dir, last := e.root, len(destination)-1
	release := func() {
		if dir != e.root {
			dir.Close()
		}
	}
	defer release()
	for _, name := range destination[:last] {
		inner, err := e.editor.Directory(e.ctx, dir, name)
		if err != nil {
			return err
		}
		release()
		dir = inner
	}
	return e.editor.Move(dir, destination[last], e.root, file)
}

var errNotTheBase = damaged("it needs a file that the copy lacks, so the copy is not of its base")

// directory applies all that follows a directory's enter record.
func (e *edit) directory(dir *tree.Node) error {
	var listed []uint64
	for {
		e.at = dir.Place()
		path, next, err := e.nextWithPath()
		switch {
		case err != nil:
		case (next.kind == link) != (len(path) > 0):
			err = unexpected(next)
		case next.kind == listing:
			for rest := next.payload; len(rest) >= 8; rest = rest[8:] {
				listed = append(listed, order.Uint64(rest))
			}
		case next.kind == prune:
			listed, err = nil, e.prune(dir, listed)
		case next.kind == xattr || next.kind == status:
			return e.setAttributes(dir, next, unix.S_IFDIR)
		default:
			err = e.entry(dir, next, path)
		}
		if err != nil {
			return err
		}
	}
}

func (e *edit) prune(dir *tree.Node, listed []uint64) error {
	slices.Sort(listed)
	return dir.List(func(l tree.Listed) error {
		if _, stays := slices.BinarySearch(listed, xxhash.Sum64String(l.Name)); stays {
			return nil
		}
		return e.editor.Remove(e.ctx, dir, l.Name)
	})
}

func (e *edit) entry(dir *tree.Node, r record, path []string) error {
	name, err := nameIn(r)
	if err != nil {
		return err
	}
	switch r.kind {
	case remove:
		return e.editor.Remove(e.ctx, dir, name)
	case enter:
		inner, err := e.editor.Directory(e.ctx, dir, name)
		if err != nil {
			return err
		}
		defer inner.Close()
		return e.directory(inner)
	case oldFile:
		return e.file(e.editor.Find(dir, []string{name}))
	case newFile:
		return e.file(e.editor.File(e.ctx, dir, name))
	case special:
		return e.special(dir, name)
	case link:
		return e.link(dir, name, path)
	default:
		return unexpected(r)
	}
}

// file takes the result of opening a regular file, and applies its content and attributes.
func (e *edit) file(n *tree.Node, err error) error {
	if err != nil {
		return err
	}
	defer n.Close()
	if !n.IsRegular() {
		return errNotTheBase
	}
	e.at = n.Place()
	file, err := n.Open(os.O_RDWR)
	if err != nil {
		return err
	}
	next, err := e.content(file)
	if err != nil {
		return err
	}
	return e.setAttributes(n, next, unix.S_IFREG)
}

func (e *edit) special(dir *tree.Node, name string) error {
	next, err := e.next()
	if err != nil {
		return err
	}
	attributes, err := e.attributes(next, unix.S_IFLNK, unix.S_IFIFO, unix.S_IFSOCK, unix.S_IFCHR, unix.S_IFBLK)
	if err != nil {
		return err
	}
	return e.editor.Special(e.ctx, dir, name, attributes)
}

func (e *edit) link(dir *tree.Node, name string, path []string) error {
	file, err := e.editor.Find(e.root, path)
	if err != nil {
		return err
	}
	defer file.Close()
	if file == nil || file.IsDir() {
		return errNotTheBase
	}
	return e.editor.Link(e.ctx, dir, name, e.root, file)
}

func (e *edit) setAttributes(n *tree.Node, first record, kind uint32) error {
	attributes, err := e.attributes(first, kind)
	if err != nil {
		return err
	}
	return e.editor.SetAttributes(n, attributes)
}
