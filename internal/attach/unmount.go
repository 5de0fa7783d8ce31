package attach

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"

	"github.com/hostpath-csi/hostpath-csi/internal/fault"
	"github.com/hostpath-csi/hostpath-csi/pkg/hostvol"
)

// settleTime outlasts the passing holders of a mount or a device: a stats call, udev, a child between
// its fork and its exec.
const settleTime = 2 * time.Second

// retry calls try until it reports that it is done, or settleTime has passed.
func retry(try func() (done bool)) {
	deadline := time.Now().Add(settleTime)
	for pause := time.Millisecond; !try() && time.Now().Before(deadline); pause = min(2*pause, 100*time.Millisecond) {
		time.Sleep(pause)
	}
}

// Unmount takes every layer off a target, and removes it if it is then empty. A staging directory is
// the orchestrator's to remove.
func (a *Attacher) Unmount(ctx context.Context, s hostvol.Storage, target hostvol.Target) error {
	unlock, err := a.lock(ctx, s.ID, target.Path)
	if err != nil {
		return err
	}
	defer unlock()

	n := a.notes.at(target.Path)
	if n != nil && n.Volume != s.ID && n.holds() {
		return a.detachIfUnused(s) // The target has gone on to another volume.
	}
	if n == nil || n.Volume != s.ID {
		n = &note{Target: target.Path, Staging: target.Staging, Raw: s.Raw()}
		if s.Path == "" && target.Staging {
			device, _ := look(unix.AT_FDCWD, filepath.Join(target.Path, stagedDevice))
			n.Raw = device.mounted && device.special != 0
		}
		// With no note, a known volume is taken off only where it is seen to be.
		if seen, _ := look(unix.AT_FDCWD, n.mountPoint()); s.Path != "" && seen.mounted && !shows(seen, s) {
			return a.detachIfUnused(s)
		}
	}
	if err := unmountAll(n.mountPoint()); err != nil {
		return err
	}
	fault.Point("unmount.detached")
	if !target.Staging && !target.Keep || n.Raw {
		a.removeEmpty(n.mountPoint())
	}
	a.notes.drop(target.Path)
	return a.detachIfUnused(s)
}

func unmountAll(path string) error {
	for {
		if seen, err := look(unix.AT_FDCWD, path); isAbsent(err) || err == nil && !seen.mounted {
			return nil
		}
		var err error
		retry(func() bool {
			err = unix.Unmount(path, unix.UMOUNT_NOFOLLOW)
			return !errors.Is(err, unix.EBUSY)
		})
		// A lazy unmount would let the volume be deleted under whoever is using it.
		if errors.Is(err, unix.EBUSY) {
			return hostvol.ErrPrecondition.Errorf("%q is busy: stop what has files open or mounts under it (see \"fuser -vm\"), then try again", path)
		}
		if err != nil {
			return &os.PathError{Op: "unmount", Path: path, Err: err}
		}
	}
}

// removeEmpty removes a bare target. One with anything in it is someone's data, and stays.
func (a *Attacher) removeEmpty(path string) {
	info, err := os.Lstat(path)
	if err != nil || !info.IsDir() && (!info.Mode().IsRegular() || info.Size() > 0) {
		return
	}
	if err := os.Remove(path); err != nil {
		a.log.Warn("left a target in place", "error", err)
	}
}
