package attach

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/hostpath-csi/hostpath-csi/internal/durable"
	"github.com/hostpath-csi/hostpath-csi/internal/filesystem"
	"github.com/hostpath-csi/hostpath-csi/internal/loop"
	"github.com/hostpath-csi/hostpath-csi/pkg/hostvol"
)

// eachLoop calls fn for each of the driver's loop devices on a volume.
func eachLoop(s hostvol.Storage, fn func(*loop.Device) error) error {
	if !s.Image && !s.Raw() {
		return nil
	}
	devices, err := loop.Find(s.Path)
	errs := []error{err}
	for _, device := range devices {
		// On a plugin's device, a writable one is someone else's.
		if s.Image || device.ReadOnly {
			errs = append(errs, fn(device))
		}
		_ = device.Close()
	}
	return errors.Join(errs...)
}

// shows reports whether what is seen at a target is the volume, by asking the kernel alone.
func shows(seen sight, s hostvol.Storage) bool {
	own, err := look(unix.AT_FDCWD, s.Path)
	if err != nil {
		return false
	}
	if !s.Image && !s.Device {
		return seen.identity == own.identity
	}
	var numbers []uint64
	if s.Device {
		numbers = append(numbers, own.special)
	}
	_ = eachLoop(s, func(d *loop.Device) error {
		numbers = append(numbers, d.Number)
		return nil
	})
	if s.Raw() {
		return slices.Contains(numbers, seen.special)
	}
	return slices.Contains(numbers, seen.Device)
}

// detachIfUnused frees a raw volume's loop devices once its last target is gone. Those under a filesystem
// clear themselves.
func (a *Attacher) detachIfUnused(s hostvol.Storage) error {
	if !s.Raw() || len(a.notes.live(s.ID)) > 0 {
		return nil
	}
	return eachLoop(s, (*loop.Device).Detach)
}

// Release lets go of a volume that is about to be deleted.
func (a *Attacher) Release(ctx context.Context, s hostvol.Storage) error {
	unlock, err := a.volumeLocks.Lock(ctx, s.ID)
	if err != nil {
		return err
	}
	defer unlock()
	if live := a.notes.live(s.ID); len(live) > 0 {
		return hostvol.ErrPrecondition.Errorf("it is still mounted at %q: stop the workload, then delete again", live[0].Target)
	}
	var held string
	retry(func() bool {
		held = ""
		err = eachLoop(s, func(d *loop.Device) error {
			held = d.Path
			return d.Detach()
		})
		if s.Device && filesystem.IsClaimed(s.Path) {
			held = s.Path
		}
		return held == "" || err != nil
	})
	if err != nil {
		return err
	}
	if held != "" {
		return hostvol.ErrPrecondition.Errorf("its device %s is still open, or mounted in another namespace: stop what uses it, then delete again", held)
	}
	for _, n := range a.notes.of(s.ID) {
		a.dropStale(ctx, n)
	}
	return nil
}

func (a *Attacher) dropStale(ctx context.Context, n *note) {
	unlock, err := a.targetLocks.Lock(ctx, n.Target)
	if err != nil {
		return
	}
	defer unlock()
	if a.notes.at(n.Target) == n {
		a.notes.drop(n.Target)
	}
}

// Inspect tells what a plugin's device holds.
func (a *Attacher) Inspect(s hostvol.Storage) (blank bool, found string, err error) {
	return filesystem.Inspect(s.Path)
}

// Format makes a volume's filesystem.
func (a *Attacher) Format(ctx context.Context, s hostvol.Storage) error {
	kind, err := filesystem.Lookup(s.Filesystem)
	if err != nil {
		return hostvol.ErrInvalid.Errorf("%w", err)
	}
	if err := kind.CanMake(); err != nil {
		return hostvol.ErrPrecondition.Errorf("%w", err)
	}
	return kind.Make(ctx, s.Path, s.Thin)
}

// Grow makes a volume's loop devices and filesystem as large as its storage.
func (a *Attacher) Grow(ctx context.Context, s hostvol.Storage) error {
	unlock, err := a.volumeLocks.Lock(ctx, s.ID)
	if err != nil {
		return err
	}
	defer unlock()
	if s.Raw() {
		return eachLoop(s, (*loop.Device).Refresh)
	}
	return withDevice(s, func(kind filesystem.Type, device string) error {
		// Growing while mounted comes first even for an unused volume: it is journalled, so a crash cannot
		// damage the filesystem, and one that doesn't mount is left untouched.
		tree, err := a.openRoot(s, false, nil)
		if err != nil {
			return err
		}
		mountedErr := a.visitTree(tree, func(dir string) error {
			if err := kind.GrowMounted(device, dir); err != nil {
				return err
			}
			return durable.SyncFilesystem(dir)
		})
		if mountedErr == nil {
			return nil
		}
		if len(a.notes.live(s.ID)) > 0 {
			return fmt.Errorf("grow its filesystem while in use (ext4 needs CAP_SYS_RESOURCE for that; it will grow at its next mount): %w", mountedErr)
		}
		// This is not journalled, so a snapshot taken halfway would be damaged.
		unlock, err := a.freezeLocks.Lock(ctx, s.ID)
		if err != nil {
			return err
		}
		defer unlock()
		if err := kind.GrowUnmounted(device); !errors.Is(err, errors.ErrUnsupported) {
			return err
		}
		return mountedErr
	})
}
