package attach

import (
	"context"
	"encoding/json"
	"errors"
	"os"
	"path/filepath"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/hostpath-csi/hostpath-csi/internal/linux/thaw"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

// The ioctl that ext4 and XFS share for shutting a filesystem down, and its flag for doing so without writing.
const ioctlShutdown, shutdownAtOnce = 0x8004587d, 2

// A hold is a freeze without a time limit, which outlives the driver. The kernel does not count freezes, so a hold and a
// snapshot's freeze share one: whichever ends last thaws.
type holds struct {
	dir string // has a freeze marker for each hold

	mu   sync.Mutex
	held map[string]*hold
}

type hold struct {
	// mu is locked while a freeze decides whether to thaw, and while a hold begins or ends.
	mu      sync.Mutex
	isOn    bool
	freezes int         // that are under way
	guard   *thaw.Guard // of the last freeze, which would end a hold if the driver died
}

func (hs *holds) of(id string) *hold {
	hs.mu.Lock()
	defer hs.mu.Unlock()
	if hs.held[id] == nil {
		_, err := os.Lstat(filepath.Join(hs.dir, id))
		hs.held[id] = &hold{isOn: err == nil}
	}
	return hs.held[id]
}

func (h *hold) countFreeze(change int) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.freezes += change
}

// newGuard returns a guard for a freeze, or nil during a hold.
func (h *hold) newGuard(root int) (_ *thaw.Guard, err error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.isOn {
		return nil, nil
	}
	h.guard, err = thaw.NewGuard(root)
	return h.guard, err
}

// releaseGuard needs h.mu.
func (h *hold) releaseGuard() {
	if h.guard != nil {
		h.guard.Release()
		h.guard = nil
	}
}

// IsHeld implements volume.Freezer.
func (fz *Freezer) IsHeld(id string) bool {
	h := fz.holds.of(id)
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.isOn
}

// HoldWrites implements volume.Freezer.
func (fz *Freezer) HoldWrites(ctx context.Context, s volume.Storage) error {
	h := fz.holds.of(s.ID)
	h.mu.Lock()
	defer h.mu.Unlock()
	var unmarked error
	if !h.isOn {
		h.isOn, unmarked = true, fz.markHold(s)
	}
	h.releaseGuard()
	return errors.Join(unmarked, fz.onMountedRoot(ctx, s, func(root int) error {
		if err := unix.IoctlSetInt(root, ioctlFreeze, 0); !errors.Is(err, unix.EBUSY) {
			return err
		}
		return nil
	}))
}

func (fz *Freezer) markHold(s volume.Storage) error {
	content, _ := json.Marshal(freezeMarker{s, attachment(s)}) // It always encodes.
	marker, err := fz.spares.writeMarker(filepath.Join(fz.holds.dir, s.ID), content)
	if err != nil {
		return err
	}
	return marker.Close()
}

// RefuseWrites implements volume.Freezer. The freeze has put all that was acknowledged into the image.
func (fz *Freezer) RefuseWrites(ctx context.Context, s volume.Storage) error {
	_ = fz.HoldWrites(ctx, s) // It fails for a filesystem that is shut down already, or whose disk has failed.
	return fz.onMountedRoot(ctx, s, func(root int) error {
		if err := unix.IoctlSetPointerInt(root, ioctlShutdown, shutdownAtOnce); err != nil {
			return err
		}
		return thawRoot(root) // The writes that have waited now fail, so that their processes can end.
	})
}

// AllowWrites implements volume.Freezer.
func (fz *Freezer) AllowWrites(ctx context.Context, s volume.Storage) error {
	h := fz.holds.of(s.ID)
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.freezes > 0 {
		return volume.ErrPending.Errorf("a copy of it is being made")
	}
	if err := fz.onMountedRoot(ctx, s, thawRoot); err != nil {
		return err
	}
	if err := os.Remove(filepath.Join(fz.holds.dir, s.ID)); err != nil && !isAbsent(err) {
		return err
	}
	h.isOn = false
	return nil
}

// onMountedRoot runs fn on the root of a volume's filesystem, unless that is mounted nowhere. It skips one that has been
// shut down and can no longer be opened, as XFS then refuses.
func (fz *Freezer) onMountedRoot(ctx context.Context, s volume.Storage, fn func(root int) error) error {
	defer fz.mounts.noteUnmounted(s)
	tree, err := fz.mounts.rootIfMounted(ctx, s)
	if err == nil && tree != nil {
		defer func() { _ = tree.Close() }()
		err = onRoot(tree, fn)
	}
	if errors.Is(err, unix.EIO) {
		return nil
	}
	return err
}
