package attach

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/hostpath-csi/hostpath-csi/internal/linux/durable"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/filesystem"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/fspath"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/holders"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/loop"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/watchdog"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

// eachLoop calls fn for each of the driver's loop devices on a volume.
func eachLoop(s volume.Storage, fn func(*loop.Device) error) error {
	if !s.Image && !s.Raw() {
		return nil
	}
	devices, err := loop.Find(s.Path)
	return errors.Join(err, eachOwnLoop(s, devices, fn))
}

// eachOwnLoop calls fn for those of a volume's loop devices that the driver has attached, and closes them all.
func eachOwnLoop(s volume.Storage, devices []*loop.Device, fn func(*loop.Device) error) error {
	var errs []error
	for _, device := range devices {
		// On a plugin's device, a writable one is someone else's.
		if s.Image || device.ReadOnly {
			errs = append(errs, fn(device))
		}
		_ = device.Close()
	}
	return errors.Join(errs...)
}

// showsVolume reports whether what is seen at a target is the volume, by asking the kernel alone.
func showsVolume(seen pathInfo, s volume.Storage) (bool, error) {
	own, err := statPath(unix.AT_FDCWD, s.Path)
	if isAbsent(err) {
		return false, nil
	}
	if err != nil || !s.Image && !s.Device {
		return err == nil && seen.identity == own.identity, err
	}
	var numbers []uint64
	if s.Device {
		numbers = append(numbers, own.blockDevice)
	}
	err = eachLoop(s, func(d *loop.Device) error {
		numbers = append(numbers, d.Number)
		return nil
	})
	if s.Raw() {
		return slices.Contains(numbers, seen.blockDevice), err
	}
	return slices.Contains(numbers, seen.Device), err
}

// showsVolumeInTime is showsVolume for a caller that holds a target's lock, and so cannot wait for storage that hangs.
func showsVolumeInTime(seen pathInfo, s volume.Storage) (bool, error) {
	return watchdog.Try(new(watchdog.Guard), teardownTimeout, func() (bool, error) { return showsVolume(seen, s) })
}

func isKnownToShowVolume(seen pathInfo, s volume.Storage) bool {
	same, _ := showsVolumeInTime(seen, s)
	return same
}

func isKnownToShowOther(seen pathInfo, s volume.Storage) bool {
	same, err := showsVolumeInTime(seen, s)
	return err == nil && !same
}

// detachIfUnused frees a raw volume's loop devices once its last target is gone. Those under a filesystem
// clear themselves. The volume's lock is held.
func (a *Attacher) detachIfUnused(s volume.Storage) error {
	if !s.Raw() || len(a.table.live(s.ID)) > 0 {
		return nil
	}
	isInDoubt := a.unaccounted.has(s.ID)
	devices, err := loop.Find(s.Path)
	if s.Image && (err != nil || fspath.IsAbsent(s.Path)) {
		// The image's disk has failed or gone, and cannot be unmounted or repaired while a loop device holds it.
		devices, err = loop.FindByName(s.Path)
		isInDoubt = true
	}
	if err != nil || len(devices) == 0 {
		return err
	}
	defer retry(loop.RemoveRetired)
	return eachOwnLoop(s, devices, func(d *loop.Device) error {
		if isInDoubt || a.atStart.OfDevice(d.Path) != nil {
			if scan, err := holders.All(); err != nil || scan.OfDevice(d.Path) != nil {
				return err
			}
		}
		return d.Retire()
	})
}

// Inspect tells what a plugin's device holds.
func (a *Attacher) Inspect(s volume.Storage) (blank bool, found string, err error) {
	return filesystem.Inspect(s.Path)
}

// Format makes a volume's filesystem.
func (a *Attacher) Format(ctx context.Context, s volume.Storage) error {
	kind, err := filesystem.Lookup(s.Filesystem)
	if err != nil {
		return volume.ErrInvalid.Errorf("%w", err)
	}
	if err := kind.CanMake(); err != nil {
		return volume.ErrPrecondition.Errorf("%w", err)
	}
	return kind.Make(ctx, s.Path, s.Thin, s.SectorBytes)
}

// Grow makes a volume's loop devices and filesystem as large as its storage.
func (a *Attacher) Grow(ctx context.Context, s volume.Storage) error {
	unlock, err := a.volumeLocks.Lock(ctx, s.ID)
	if err != nil {
		return err
	}
	defer unlock()
	if s.Raw() {
		return eachLoop(s, (*loop.Device).Refresh)
	}
	defer a.noteUnmounted(s)
	return a.withDevice(s, func(kind filesystem.Type, device string) error {
		// Growing while mounted comes first even for an unused volume: it is journalled, so a crash cannot
		// damage the filesystem, and one that doesn't mount is left untouched.
		tree, err := a.openRoot(s, false, nil)
		if err != nil {
			return err
		}
		hadLostAndFound := true
		mountedErr := a.private.visit(tree, func(dir string) error {
			hadLostAndFound = filesystem.HasLostAndFound(dir)
			if err := kind.GrowMounted(device, dir); err != nil {
				return err
			}
			return durable.SyncFilesystem(dir)
		})
		if mountedErr == nil {
			return nil
		}
		if len(a.table.live(s.ID)) > 0 {
			return fmt.Errorf("grow its filesystem while in use (ext4 needs CAP_SYS_RESOURCE for that; it will grow at its next mount): %w", mountedErr)
		}
		if err := kind.GrowUnmounted(device); errors.Is(err, errors.ErrUnsupported) {
			return mountedErr
		} else if err != nil || hadLostAndFound {
			return err
		}
		if tree, err = a.openRoot(s, false, nil); err != nil {
			return err
		}
		return a.private.visit(tree, func(dir string) error {
			filesystem.RemoveLostAndFound(dir) // The check before the growth has made it.
			return nil
		})
	})
}
