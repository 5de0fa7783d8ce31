package tree

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"runtime"

	"golang.org/x/sys/unix"

	"github.com/hostpath-csi/hostpath-csi/internal/copy/tree/internal/pax"
)

// An Editor changes an image or a tree in place, and keeps its disk above a floor.
type Editor struct{ guard *guard }

// NewEditor returns an editor for an image or a tree's root, which must stay open while it is used. floor may be nil.
func NewEditor(top *os.File, floor *Floor) Editor { return Editor{newGuard(floor, int(top.Fd()))} }

// Write writes to a regular file.
func (e Editor) Write(file *os.File, offset int64, data []byte) error {
	defer runtime.KeepAlive(file)
	return e.guard.writeTo(int(file.Fd()))(offset, data)
}

// Allow runs write, which takes up to so many bytes by some other way than Write, unless they would go below the floor.
func (e Editor) Allow(bytes int64, write func() error) error { return e.guard.allow(bytes, write) }

// Zero makes a range of a regular file read as zeros: a hole, where its filesystem has them.
func (Editor) Zero(ctx context.Context, file *os.File, offset, length int64) error {
	defer runtime.KeepAlive(file)
	return (&image{fd: int(file.Fd())}).zero(ctx, pax.Extent{Offset: offset, Length: length})
}

// Erase is Zero for an image or a device, of which it leaves alone what reads as zeros already.
func (Editor) Erase(ctx context.Context, file *os.File, start, end int64) error {
	defer runtime.KeepAlive(file)
	img, err := imageOf(file)
	if err != nil {
		return err
	}
	return img.erase(ctx, start, end)
}

// Directory opens a directory whose entries are to change. It makes one, in place of anything else, if need be.
func (e Editor) Directory(ctx context.Context, parent *Node, name string) (*Node, error) {
	old, err := e.Find(parent, []string{name})
	if err != nil || old.IsDir() {
		return old, err
	}
	defer old.Close()
	if err := e.removeOld(ctx, parent, name, old); err != nil {
		return nil, err
	}
	fd, _, err := createDir(parent.fd, name)
	if err != nil {
		return nil, err
	}
	return newNode(fd, &Place{parent.place, name}, parent.depth+1)
}

// File opens a regular file that has no other name. If the name was that of a regular file, it has that file's blocks
// where the filesystem can share them, and is otherwise empty.
func (e Editor) File(ctx context.Context, parent *Node, name string) (*Node, error) {
	old, err := e.Find(parent, []string{name})
	if err != nil || old.IsRegular() && old.Names() == 1 {
		return old, err
	}
	defer old.Close()
	if err := e.removeOld(ctx, parent, name, old); err != nil {
		return nil, err
	}
	fd, err := openAt(parent.fd, name, unix.O_RDWR|unix.O_CREAT|unix.O_EXCL, 0o600)
	if err != nil {
		return nil, fmt.Errorf("create: %w", err)
	}
	if old.IsRegular() {
		// The clone only saves space, but half of one must not stay.
		if _, err := old.Open(os.O_RDONLY); err == nil && cloneFile(old.fd, fd) != nil {
			if err := unix.Ftruncate(fd, 0); err != nil {
				closeFD(fd)
				return nil, fmt.Errorf("empty it after a failed clone: %w", err)
			}
		}
	}
	n, err := newNode(fd, &Place{parent.place, name}, parent.depth+1)
	if err == nil {
		n.file = os.NewFile(uintptr(fd), name)
	}
	return n, err
}

// Special makes a symbolic link, FIFO, socket or device, in place of anything else.
func (e Editor) Special(ctx context.Context, parent *Node, name string, a *Attributes) error {
	if err := e.guard.allowEntry(); err != nil {
		return err
	}
	if err := e.Remove(ctx, parent, name); err != nil {
		return err
	}
	if err := createNode(parent.fd, name, a); err != nil {
		return err
	}
	// It may have inherited an ACL.
	n, err := parent.Child(name)
	if n == nil {
		return cmp.Or(err, ErrChanged)
	}
	defer n.Close()
	return e.SetAttributes(n, a)
}

// Link gives a file in the tree at root a further name, in place of anything else.
func (e Editor) Link(ctx context.Context, parent *Node, name string, root, file *Node) error {
	old, err := parent.Child(name)
	if err != nil {
		return err
	}
	defer old.Close()
	if old != nil && old.ID() == file.ID() {
		return nil
	}
	if err := e.removeOld(ctx, parent, name, old); err != nil {
		return err
	}
	return createLink(parent.fd, name, root.fd, file.place.Names())
}

// Move gives a file in the tree at root another name, in place of anything but a directory.
func (e Editor) Move(parent *Node, name string, root, file *Node) error {
	old, err := e.Find(parent, []string{name})
	if err != nil {
		return err
	}
	old.Close()
	from := root
	if file.place.parent != nil {
		if from, err = e.Find(root, file.place.parent.Names()); from == nil {
			return cmp.Or(err, ErrChanged)
		}
		defer from.Close()
	}
	if err := unix.Renameat(from.fd, file.place.name, parent.fd, name); err != nil {
		return fmt.Errorf("rename: %w", err)
	}
	return nil
}

// Remove removes a file or a tree, if it exists.
func (Editor) Remove(ctx context.Context, parent *Node, name string) error {
	fd, err := openAt(parent.fd, ".", unix.O_PATH|unix.O_DIRECTORY, 0)
	if err != nil {
		return err
	}
	r := remover{levels: []level{{fd: fd, pending: []Listed{{Name: name}}, outside: true}}}
	return r.run(ctx)
}

// SetAttributes gives a finished file exactly these attributes. A regular file must have been opened.
func (Editor) SetAttributes(n *Node, a *Attributes) error { return handle{n.fd, n.kind()}.replace(a) }

// Find is Node.Find for a file that is to change.
func (e Editor) Find(root *Node, names []string) (*Node, error) {
	n, err := root.Find(names)
	if n != nil {
		e.Unlock(n)
	}
	return n, err
}

// Unlock lifts the flags that keep a file from changing, such as "chattr +i". No copy carries them, but a snapshot does.
func (Editor) Unlock(n *Node) {
	if n.stat.Attributes&lockingFlags != 0 {
		unlock(n.fd)
	}
}

// removeOld prepares for a new entry, by removing the old one if there is any.
func (e Editor) removeOld(ctx context.Context, parent *Node, name string, old *Node) error {
	if err := e.guard.allowEntry(); err != nil || old == nil {
		return err
	}
	return e.Remove(ctx, parent, name)
}
