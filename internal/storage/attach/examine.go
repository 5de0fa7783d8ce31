package attach

import (
	"errors"
	"fmt"
	"os"
	"strconv"
	"sync"

	"golang.org/x/sys/unix"
	mount "k8s.io/mount-utils"

	"github.com/hostpath-csi/hostpath-csi/internal/linux/filesystem"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/loop"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

// failure is why a mount does not serve its volume.
type failure struct {
	volume.Problem
	readable bool
}

// checkUsable returns an error if a failure keeps a mount from working as requested. A filesystem that can still be
// read may be staged, and published read-only, so that its files can be rescued.
func checkUsable(f *failure, n *mountEntry) error {
	if f == nil || f.readable && (n.Staging || n.Attributes.ReadOnly()) {
		return nil
	}
	return volume.ErrPrecondition.Errorf("%s", f.Message)
}

// Examine tells whether a volume's filesystem has failed or is still frozen, a target of its raw device has come to show
// another, or its loop device could not be released.
func (a *Attacher) Examine(s volume.Storage) *volume.Problem {
	if problem := a.cleanups.retry(s.ID); problem != nil {
		return problem
	}
	for _, n := range a.table.live(s.ID) {
		if f := a.examineTarget(s, n); f != nil {
			return &f.Problem
		}
		if !s.Raw() {
			break // All targets share the one filesystem.
		}
	}
	return nil
}

func (a *Attacher) examineTarget(s volume.Storage, n *mountEntry) *failure {
	seen, err := statPath(unix.AT_FDCWD, n.mountPoint())
	switch {
	case s.Raw() && err == nil && seen.blockDevice != 0 && deviceChanged(s, n, seen):
		return &failure{Problem: volume.Problem{Reason: volume.DeviceChanged, Unusable: true, Message: fmt.Sprintf(
			"the device at %q was detached and is no longer this volume's, so it may show other data: stop the workload, and start it again once it is unpublished", n.Target)}}
	case s.Filesystem == "":
		return nil // The engine checks a directory at its own path.
	case mount.IsCorruptedMnt(err):
		return filesystemFailure(fmt.Errorf("%w (%w)", filesystem.ErrDead, errors.Unwrap(err)))
	}
	// A copy of the mount is not read-only for the target's sake, and doesn't keep the target busy.
	tree := a.cloneLive(s)
	if tree == nil {
		return nil
	}
	defer func() { _ = tree.Close() }()
	return examineTree(s, tree)
}

func sequenceOf(seen pathInfo) string {
	if seen.blockDevice == 0 {
		return ""
	}
	return filesystem.Sequence(seen.blockDevice)
}

// deviceChanged reports whether the number in a target's device node has passed to other storage, or to none.
func deviceChanged(s volume.Storage, n *mountEntry, seen pathInfo) bool {
	if n.Sequence != "" {
		return n.Sequence != sequenceOf(seen)
	}
	same, err := showsVolume(seen, s)
	return !same && err == nil
}

// examineTree checks the filesystem of an image or device, through a writable mount of it.
func examineTree(s volume.Storage, tree *os.File) *failure {
	if s.Filesystem == "" {
		return nil
	}
	err := filesystem.Check("/proc/self/fd/" + strconv.Itoa(int(tree.Fd())))
	if err == nil && s.Filesystem == "ext4" && isJournalAborted(s, tree) {
		err = filesystem.ErrHalted
	}
	return filesystemFailure(err)
}

func isJournalAborted(s volume.Storage, tree *os.File) bool {
	root, err := statPath(int(tree.Fd()), "")
	if err != nil {
		return false
	}
	var device *os.File
	if s.Image {
		device, err = loop.OpenReader(root.Device)
	} else if own, _ := statPath(unix.AT_FDCWD, s.Path); own.blockDevice == root.Device {
		device, err = os.Open(s.Path)
	}
	if device == nil || err != nil {
		return false
	}
	defer func() { _ = device.Close() }()
	_ = unix.Fadvise(int(device.Fd()), 0, 0, unix.FADV_RANDOM) // This only saves reading ahead.
	return filesystem.IsJournalAborted(device)
}

func filesystemFailure(err error) *failure {
	if err == nil {
		return nil
	}
	return &failure{readable: !errors.Is(err, filesystem.ErrDead), Problem: volume.Problem{
		Reason: volume.FilesystemFailed, Unusable: true,
		Message: fmt.Sprintf("its filesystem %v: look for the cause in the kernel's log, then stop every workload that uses the volume, so that the next mount can recover it", err),
	}}
}

// failedCleanups holds, for each volume, a clean-up that has failed where no caller could be left to repeat it: a thaw,
// or the release of a raw image's loop device. It is repeated at each health check, and is a problem until it succeeds.
type failedCleanups struct {
	byVolume sync.Map // of *cleanup
}

type cleanup struct {
	mu  sync.Mutex
	run func() *volume.Problem
}

func (f *failedCleanups) add(id string, run func() *volume.Problem) {
	f.byVolume.Store(id, &cleanup{run: run})
}

// retry repeats a volume's failed clean-up, if it has one, and returns the problem if it fails again.
func (f *failedCleanups) retry(id string) *volume.Problem {
	stored, found := f.byVolume.Load(id)
	if !found {
		return nil
	}
	c := stored.(*cleanup)
	c.mu.Lock()
	defer c.mu.Unlock()
	if now, _ := f.byVolume.Load(id); now != stored {
		return nil // Another caller has just finished it.
	}
	problem := c.run()
	if problem == nil {
		f.byVolume.CompareAndDelete(id, stored)
	}
	return problem
}
