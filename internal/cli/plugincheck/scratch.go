package plugincheck

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"

	"github.com/hostpath-csi/hostpath-csi/internal/copy/tree"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/fspath"
)

// scratch is the directory that stands in for the driver's. Its path is absolute and free of links.
type scratch string

func newScratch(parent string) (scratch, error) {
	dir, err := os.MkdirTemp(parent, "plugin-check-")
	if err == nil {
		dir, err = filepath.Abs(dir)
	}
	if err == nil {
		dir, err = filepath.EvalSymlinks(dir)
	}
	if err == nil {
		err = os.Mkdir(scratch(dir).volumes(), 0o700)
	}
	if err != nil {
		return "", fmt.Errorf("make a scratch directory: %w", err)
	}
	return scratch(dir), nil
}

func (s scratch) volumes() string { return filepath.Join(string(s), "volumes") }

func (s scratch) runs() string { return filepath.Join(string(s), "runs") }

func (s scratch) holds(path string) bool { return fspath.Within(path, string(s)) }

// files lists what is among the volumes besides directories.
func (s scratch) files() []string {
	var files []string
	_ = filepath.WalkDir(s.volumes(), func(path string, entry fs.DirEntry, err error) error {
		if err == nil && !entry.IsDir() {
			files = append(files, path)
		}
		return nil
	})
	return files
}

// mountsUnder has one entry for each layer, oldest first.
func mountsUnder(dir string) []string {
	infos, _ := mountinfo.GetMounts(mountinfo.PrefixFilter(dir))
	var points []string
	for _, info := range infos {
		points = append(points, info.Mountpoint)
	}
	return points
}

// layers counts the mounts at a path.
func layers(path string) int {
	return len(slices.DeleteFunc(mountsUnder(path), func(point string) bool { return point != path }))
}

func (s scratch) backs(device string) bool {
	file, _ := os.ReadFile("/sys/block/" + filepath.Base(device) + "/loop/backing_file")
	return strings.HasPrefix(string(file), string(s)+"/")
}

func (s scratch) loops() []string {
	devices, _ := filepath.Glob("/dev/loop[0-9]*")
	return slices.DeleteFunc(devices, func(device string) bool { return !s.backs(device) })
}

// attachments lists the mount points in the directory, and the loop devices for its files.
func (s scratch) attachments() []string { return append(mountsUnder(string(s)), s.loops()...) }

// lastingAttachments gives loop devices, which detach in the background, a moment to go.
func (s scratch) lastingAttachments() []string {
	for deadline := time.Now().Add(2 * time.Second); len(s.loops()) > 0 && time.Now().Before(deadline); {
		time.Sleep(10 * time.Millisecond)
	}
	// A device that is set to detach on its last close is not counted against the plugin: another mount namespace may
	// hold it.
	return append(mountsUnder(string(s)), slices.DeleteFunc(s.loops(), func(device string) bool {
		flag, _ := os.ReadFile("/sys/block/" + filepath.Base(device) + "/loop/autoclear")
		return string(flag) != "0\n"
	})...)
}

// release does to the attachments what a reboot would.
func (s scratch) release() error {
	for _, point := range slices.Backward(mountsUnder(string(s))) {
		if err := unix.Unmount(point, unix.UMOUNT_NOFOLLOW); err != nil {
			return fmt.Errorf("unmount %q: %w", point, err)
		}
	}
	var errs []error
	for _, path := range s.loops() {
		device, err := os.Open(path)
		if err != nil {
			continue // It is detaching by itself.
		}
		// While it is open, the device cannot pass to someone else's file.
		if s.backs(path) {
			if err := unix.IoctlSetInt(int(device.Fd()), unix.LOOP_CLR_FD, 0); err != nil && !errors.Is(err, unix.ENXIO) {
				errs = append(errs, fmt.Errorf("detach %s: %w", path, err))
			}
		}
		_ = device.Close()
	}
	s.lastingAttachments()
	return errors.Join(errs...)
}

func (s scratch) remove(ctx context.Context) error {
	if err := errors.Join(s.release(), tree.Remove(ctx, string(s))); err != nil {
		return fmt.Errorf("the scratch directory %s is left over: %w", s, err)
	}
	return nil
}
