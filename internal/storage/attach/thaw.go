package attach

import (
	"context"
	"encoding/json"
	"errors"
	"os"
	"path/filepath"

	"github.com/hashicorp/go-hclog"
	"golang.org/x/sys/unix"

	"github.com/hostpath-csi/hostpath-csi/internal/linux/filesystem"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/loop"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

// freezeMarker says that a filesystem was about to be frozen.
type freezeMarker struct {
	Storage    volume.Storage `json:"storage"`
	Attachment string         `json:"attachment"`
}

// attachment identifies a plugin's device, whose name may go to another device later, as after a reboot.
func attachment(s volume.Storage) string {
	seen, err := statPath(unix.AT_FDCWD, s.Path)
	if !s.Device || err != nil {
		return ""
	}
	return filesystem.BootID() + sequenceOf(seen)
}

// ThawLeftovers thaws what a killed driver had frozen, and reports whether that has succeeded. It needs nothing but the
// run directory, so it can come before all that might refuse a start. Where nothing was frozen, it writes nothing.
func ThawLeftovers(runDir string, log hclog.Logger) bool {
	a := New(runDir, log)
	if markers, _ := os.ReadDir(a.freezer.dir); len(markers) == 0 {
		return true
	}
	_, _ = a.table.load(func(string) bool { return true }) // Without the mount table, the filesystem is mounted anew.
	return a.freezer.thawLeftovers()
}

func (fz *Freezer) thawLeftovers() (succeeded bool) {
	entries, _ := os.ReadDir(fz.dir)
	succeeded = true
	for _, entry := range entries {
		if err := fz.thawLeftover(filepath.Join(fz.dir, entry.Name())); err != nil && !isAbsent(err) {
			fz.log.Error("a filesystem may still be frozen", "id", entry.Name(), "error", err)
			fz.thawLater(entry.Name())
			succeeded = false
		}
	}
	return succeeded
}

// thawLater makes a failed thaw a problem of its volume, until another try succeeds.
func (fz *Freezer) thawLater(id string) {
	fz.cleanups.add(id, func() *volume.Problem {
		if err := fz.thawLeftover(filepath.Join(fz.dir, id)); err != nil && !isAbsent(err) {
			return volume.NewProblem(volume.StillFrozen, "its filesystem was frozen for a snapshot, and may still hold up all writes (%v): remove the cause, or run \"fsfreeze -u\" on its mount", err)
		}
		return nil
	})
}

func (fz *Freezer) thawLeftover(markerPath string) error {
	file, err := os.Open(markerPath)
	if err != nil {
		return err
	}
	defer func() { _ = file.Close() }()
	// A killed driver's lock lasts until its last system call has returned.
	retry(func() bool {
		err = unix.Flock(int(file.Fd()), unix.LOCK_EX|unix.LOCK_NB)
		return !errors.Is(err, unix.EWOULDBLOCK)
	})
	if errors.Is(err, unix.EWOULDBLOCK) {
		return errors.New("another driver is freezing it now")
	}
	var marker freezeMarker
	if json.NewDecoder(file).Decode(&marker) != nil || marker.Attachment != attachment(marker.Storage) || fz.IsHeld(marker.Storage.ID) {
		return os.Remove(markerPath)
	}
	tree, err := fz.mounts.rootIfMounted(context.Background(), marker.Storage)
	if err != nil {
		return err
	}
	if tree == nil {
		return os.Remove(markerPath)
	}
	defer func() { _ = tree.Close() }()
	_, err = thawMarked(tree, markerPath)
	return err
}

// isMounted reports whether the kernel holds a volume's filesystem. A frozen one outlives its last mount.
func isMounted(s volume.Storage) bool {
	mounted := s.Device && filesystem.IsClaimed(s.Path)
	_ = eachLoop(s, func(d *loop.Device) error {
		mounted = mounted || filesystem.IsClaimed(d.Path)
		return nil
	})
	return mounted
}
