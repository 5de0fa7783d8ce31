package attach

import (
	"context"
	"errors"
	"fmt"
	"os"

	"github.com/hashicorp/go-hclog"
	"golang.org/x/sys/unix"

	"github.com/hostpath-csi/hostpath-csi/internal/linux/filesystem"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/loop"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/mountflags"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

// cloneTree returns a bind mount of a real path that is not attached anywhere yet. A link that has been
// swapped into the path is an error.
func cloneTree(path string) (*os.File, error) {
	fd, err := unix.Openat2(unix.AT_FDCWD, path, &unix.OpenHow{Flags: unix.O_PATH | unix.O_CLOEXEC, Resolve: unix.RESOLVE_NO_SYMLINKS})
	if err != nil {
		return nil, &os.PathError{Op: "open", Path: path, Err: err}
	}
	defer func() { _ = unix.Close(fd) }()
	tree, err := unix.OpenTree(fd, "", unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC|unix.AT_EMPTY_PATH)
	if errors.Is(err, unix.EPERM) || errors.Is(err, unix.ENOSYS) {
		return nil, volume.ErrPrecondition.Errorf("bind %q: %w: the driver needs Linux 5.12 and CAP_SYS_ADMIN; without root, run it under \"unshare -rm\"", path, err)
	}
	if err != nil {
		return nil, &os.PathError{Op: "bind", Path: path, Err: err}
	}
	return os.NewFile(uintptr(tree), path), nil
}

func attachTree(tree *os.File, at string) error {
	if err := unix.MoveMount(int(tree.Fd()), "", unix.AT_FDCWD, at, unix.MOVE_MOUNT_F_EMPTY_PATH); err != nil {
		return &os.PathError{Op: "mount at", Path: at, Err: err}
	}
	return nil
}

// openRoot returns an unattached mount of a volume's directory, filesystem or device node. The volume's
// lock is held.
func (a *Attacher) openRoot(s volume.Storage, readOnly bool, options []string) (*os.File, error) {
	switch {
	case s.Filesystem != "":
		if tree := a.cloneLive(s); tree != nil {
			return tree, nil
		}
		return a.mountFilesystem(s, options)
	case s.Image || s.Device && readOnly:
		// A bind of a device node doesn't hold the device, so this one must not clear itself: its user would
		// see the next tenant's bytes. Nor does a read-only bind stop writes; a read-only device does.
		device, err := loop.Attach(s.Path, loop.Options{ReadOnly: readOnly, Discard: s.Thin, Unique: true})
		if err != nil {
			return nil, err
		}
		defer func() { _ = device.Close() }()
		return cloneTree(device.Path)
	}
	return cloneTree(s.Path)
}

// cloneLive returns nil if the volume's filesystem is not mounted at any target.
func (a *Attacher) cloneLive(s volume.Storage) *os.File {
	for _, n := range a.table.of(s.ID) {
		if !n.onTop() {
			continue
		}
		tree, err := cloneTree(n.Target)
		if err != nil {
			continue
		}
		reset := resetAttributes.Then(mountflags.Attributes{Clear: n.Attributes.Set & unix.MOUNT_ATTR_NOSYMFOLLOW})
		if seen, err := statPath(int(tree.Fd()), ""); err == nil && seen.identity == n.Root && setAttributes(tree, reset) == nil {
			return tree
		}
		_ = tree.Close()
	}
	return nil
}

// withDevice runs fn on the block device of a volume with a filesystem. A loop device then lasts for as
// long as that is mounted.
func (a *Attacher) withDevice(s volume.Storage, fn func(kind filesystem.Type, device string) error) error {
	kind, err := filesystem.Lookup(s.Filesystem)
	if err != nil {
		return err
	}
	if s.Device {
		return fn(kind, s.Path)
	}
	device, err := loop.Attach(s.Path, loop.Options{AutoClear: true, Discard: s.Thin, SectorBytes: s.SectorBytes})
	if err != nil {
		return err
	}
	defer func() { _ = device.Close() }()
	if a.watcher != nil {
		defer a.watcher.Attached(s, device.Path)()
	}
	return fn(kind, device.Path)
}

func (a *Attacher) mountFilesystem(s volume.Storage, options []string) (tree *os.File, err error) {
	err = a.withDevice(s, func(kind filesystem.Type, device string) error {
		return a.private.withDir(func(dir string) error {
			if err := kind.Mount(device, dir, options); err != nil {
				return fmt.Errorf("%w (%w), and %q was left as it is: check the mount flags and the kernel's log, and repair a copy with fsck", volume.ErrUnmountable, err, s.Path)
			}
			tree, err = cloneTree(dir)
			return err
		})
	})
	return tree, err
}

// lockedRoot is openRoot for callers that don't hold the volume's lock.
func (a *Attacher) lockedRoot(ctx context.Context, s volume.Storage) (*os.File, error) {
	unlock, err := a.volumeLocks.Lock(ctx, s.ID)
	if err != nil {
		return nil, err
	}
	defer unlock()
	return a.openRoot(s, false, nil)
}

// Visit runs fn on a mount of the driver's own.
func (a *Attacher) Visit(ctx context.Context, s volume.Storage, fn func(root string) error) error {
	defer a.noteUnmounted(s)
	tree, err := a.lockedRoot(ctx, s)
	if err != nil {
		return err
	}
	return a.private.visit(tree, fn)
}

// ViewAlone is View for a process that is no driver, and so has no run directory.
func ViewAlone(s volume.Storage, wasFrozen bool, fn func(root string) error) error {
	dir, err := os.MkdirTemp("", "hostpath-csi-")
	if err != nil {
		return err
	}
	defer func() { _ = os.Remove(dir) }()
	a := New(dir, hclog.Default())
	a.private.dir = dir
	return a.View(s, wasFrozen, fn)
}

// View mounts an image through a read-only device, so the kernel cannot write to it.
func (a *Attacher) View(s volume.Storage, wasFrozen bool, fn func(root string) error) error {
	kind, err := filesystem.Lookup(s.Filesystem)
	if err != nil {
		return err
	}
	device, err := loop.Attach(s.Path, loop.Options{ReadOnly: true, AutoClear: true, SectorBytes: s.SectorBytes})
	if err != nil {
		return err
	}
	defer func() { _ = device.Close() }()
	return a.private.withDir(func(dir string) error {
		if err := kind.MountReadOnly(device.Path, dir, wasFrozen); err != nil {
			return fmt.Errorf("%w: %w", volume.ErrNotClean, err)
		}
		return fn(dir)
	})
}

// rootIfMounted returns a mount of a volume's filesystem, or nil if it is mounted nowhere. The kernel is asked
// too, since the filesystem may be mounted where the mount table does not say.
func (a *Attacher) rootIfMounted(ctx context.Context, s volume.Storage) (*os.File, error) {
	if tree := a.cloneLive(s); tree != nil || !isMounted(s) {
		return tree, nil
	}
	return a.lockedRoot(ctx, s)
}
