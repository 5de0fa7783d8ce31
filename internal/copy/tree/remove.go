package tree

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"
)

var errMounted = errors.New("something is mounted here: unmount it, then try again")

// Remove removes a file or a tree, if it exists. It follows no link, and stops at a mount.
func Remove(ctx context.Context, path string) error {
	parent, name := filepath.Split(strings.TrimRight(path, "/"))
	if name == "" || name == "." || name == ".." {
		return fmt.Errorf("remove %q: the path does not end in a name", path)
	}
	fd, err := openRoot(parent+".", unix.O_PATH)
	if err != nil {
		return unlessVanished(err)
	}
	r := remover{levels: []level{{fd: fd, name: filepath.Clean(parent), pending: []Listed{{Name: name}}, outside: true}}}
	return r.run(ctx)
}

// Clear removes everything inside a directory, if that exists. It may be a mount point, but not a link.
func Clear(ctx context.Context, dir string) error {
	if dir == "" {
		return errors.New("clear: no directory was named")
	}
	dir = filepath.Clean(dir)
	fd, err := openRoot(dir, unix.O_PATH|unix.O_NOFOLLOW)
	if err != nil {
		return unlessVanished(err)
	}
	defer closeFD(fd)
	listable, err := openToEmpty(fd)
	if err != nil {
		return fmt.Errorf("open directory %q: %w", dir, err)
	}
	r := remover{levels: []level{{fd: listable, name: dir}}}
	return r.run(ctx)
}

const (
	// heldLevels are kept open. Deeper ones are found again by "..", so that no depth is too great.
	heldLevels = 32
	// maxPasses ends the race with a writer that keeps refilling a directory.
	maxPasses = 8
)

// level is a directory that is being emptied.
type level struct {
	fd      int // -1 while closed
	inode   inode
	name    string
	pending []Listed
	passes  int
	// outside marks the parent of what is to go. It is neither listed nor unlocked.
	outside bool
}

// remover keeps its own stack, since a workload can nest deeply enough to overflow a goroutine's.
type remover struct{ levels []level }

func (r *remover) top() *level { return &r.levels[len(r.levels)-1] }

func (r *remover) run(ctx context.Context) error {
	defer func() {
		for _, l := range r.levels {
			if l.fd >= 0 {
				closeFD(l.fd)
			}
		}
	}()
	for ctx.Err() == nil {
		dir := r.top()
		var name string
		var err error
		if len(dir.pending) == 0 && !dir.outside {
			dir.pending, err = readDir(dir.fd)
		}
		switch {
		case unlessVanished(err) != nil:
		case len(dir.pending) > 0:
			name, dir.pending = dir.pending[0].Name, dir.pending[1:]
			if err = dir.unlink(name, 0); errors.Is(err, unix.EISDIR) {
				err = r.descend(name, 0)
			}
		case len(r.levels) == 1:
			return nil
		default:
			name, err = r.ascend()
		}
		if unlessVanished(err) != nil {
			return fmt.Errorf("remove %w", failedAt(r.path(name), err))
		}
	}
	return ctx.Err()
}

func (r *remover) path(name string) string {
	names := make([]string, 0, len(r.levels)+1)
	for _, l := range r.levels {
		names = append(names, l.name)
	}
	return filepath.Join(append(names, name)...)
}

func (r *remover) descend(name string, passes int) error {
	parent := r.top()
	fd, err := openAt(parent.fd, name, unix.O_PATH|unix.O_DIRECTORY, 0)
	if errors.Is(err, unix.EXDEV) {
		return errMounted
	}
	if err != nil {
		return err
	}
	defer closeFD(fd)
	var st unix.Statx_t
	if err := statAt(fd, "", &st); err != nil {
		return err
	}
	listable, err := openToEmpty(fd)
	if err != nil {
		return err
	}
	if len(r.levels) > heldLevels {
		closeFD(parent.fd)
		parent.fd = -1
	}
	r.levels = append(r.levels, level{fd: listable, inode: inodeOf(&st), name: name, passes: passes})
	return nil
}

// ascend leaves an emptied directory and removes it.
func (r *remover) ascend() (name string, err error) {
	child := *r.top()
	defer closeFD(child.fd)
	r.levels = r.levels[:len(r.levels)-1]
	parent := r.top()
	if parent.fd < 0 {
		var st unix.Statx_t
		how := unix.OpenHow{Flags: unix.O_RDONLY | unix.O_DIRECTORY | unix.O_CLOEXEC, Resolve: unix.RESOLVE_NO_XDEV}
		if parent.fd, err = unix.Openat2(child.fd, "..", &how); err != nil ||
			statAt(parent.fd, "", &st) != nil || inodeOf(&st) != parent.inode {
			return child.name, errors.New("it was moved meanwhile: try again")
		}
	}
	err = parent.unlink(child.name, unix.AT_REMOVEDIR)
	if errors.Is(err, unix.ENOTEMPTY) && child.passes < maxPasses {
		err = r.descend(child.name, child.passes+1)
	}
	return child.name, err
}

func (l *level) unlink(name string, flags int) error {
	err := unix.Unlinkat(l.fd, name, flags)
	if errors.Is(err, unix.EACCES) || errors.Is(err, unix.EPERM) || errors.Is(err, unix.EROFS) {
		if !l.outside {
			unlock(l.fd)
		}
		if fd, err := openAt(l.fd, name, unix.O_PATH, 0); err == nil {
			unlock(fd)
			closeFD(fd)
		}
		err = unix.Unlinkat(l.fd, name, flags)
	}
	if errors.Is(err, unix.EBUSY) {
		return errMounted
	}
	return err
}

func openToEmpty(dir int) (int, error) {
	fd, err := openQuietly(dir, ".", unix.O_RDONLY)
	if errors.Is(err, unix.EACCES) {
		unlock(dir)
		return openQuietly(dir, ".", unix.O_RDONLY)
	}
	return fd, err
}
