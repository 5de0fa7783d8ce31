package backing

import (
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/hostpath-csi/hostpath-csi/internal/linux/fspath"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// findRecorded tells whether a path leads to the directory that a record describes.
func (x *external) findRecorded(rec *state.Volume, path string) finding {
	path = fspath.Resolve(path)
	if x.node.checkOutsideDriver(path, true) != nil || x.node.paths.check(rec.ID, path) != nil {
		return taken
	}
	r, err := fspath.Stat(path)
	if err == nil && !(volume.Location{RealPath: path, Info: r}).Replaces(rec) {
		return ours
	}
	return findEmpty(path)
}

// findAnswered judges the storage that a plugin has answered a first create with.
func (x *external) findAnswered(rec *state.Volume) finding {
	if rec.Kind == state.Device {
		if rec.Claimed {
			return ours
		}
		switch blank, _, err := x.node.cfg.Inspect(x.node.Storage(rec)); {
		case errors.Is(err, fs.ErrNotExist):
			return absent
		case blank:
			return empty
		}
		return foreign
	}
	switch found := x.findRecorded(rec, rec.Path); {
	case found != ours || rec.Claimed:
		return found
	case madeSince(rec.RealPath, rec.Begun()):
		return ours
	}
	return findEmpty(rec.RealPath)
}

// findUnderID judges what a plugin has named after a new volume's ID in the volumes directory. That shows
// a plugin which goes by the ID, and no data from before can have that name.
func (x *external) findUnderID(rec *state.Volume) finding {
	dir := x.node.cfg.Disks.Named(rec.Disk).VolumesDir()
	entries, err := os.ReadDir(dir)
	if err != nil {
		return foreign
	}
	found := absent
	for _, entry := range entries {
		if !strings.HasPrefix(entry.Name(), rec.ID) {
			continue
		}
		// The plugin may have linked, bound or moved older data there.
		path := filepath.Join(dir, entry.Name())
		r, err := fspath.Stat(path)
		undated := err == nil && r.Birth == 0 && !r.MountRoot && entry.Type() != fs.ModeSymlink
		if path = fspath.Resolve(path); !undated && !madeSince(path, rec.Begun()) && findEmpty(path) == foreign {
			return foreign
		}
		found = ours
	}
	return found
}

// findEmpty returns absent, empty or foreign. A new filesystem's lost+found counts for nothing.
func findEmpty(path string) finding {
	names, err := firstNames(path, 2)
	if err == nil && len(names) == 1 && names[0] == "lost+found" {
		names, err = firstNames(filepath.Join(path, names[0]), 1)
	}
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return absent
	case err == nil && len(names) == 0:
		return empty
	}
	return foreign
}

func firstNames(path string, count int) ([]string, error) {
	dir, err := os.OpenFile(path, os.O_RDONLY|unix.O_DIRECTORY, 0)
	if err != nil {
		return nil, err
	}
	defer func() { _ = dir.Close() }()
	names, err := dir.Readdirnames(count)
	if errors.Is(err, io.EOF) {
		err = nil
	}
	return names, err
}

// madeSince reports whether a file, or a directory and each of its entries, was born after a moment. A birth
// in the future shows a clock that has been set back, and proves nothing.
func madeSince(path string, moment int64) bool {
	isNew := func(path string) bool {
		r, err := fspath.Stat(path)
		return err == nil && r.Birth > moment && r.Birth <= time.Now().UnixNano()
	}
	if !isNew(path) {
		return false
	}
	names, err := firstNames(path, -1)
	for _, name := range names {
		if !isNew(filepath.Join(path, name)) {
			return false
		}
	}
	return err == nil || errors.Is(err, unix.ENOTDIR)
}

// awaitFileClock returns once new files are stamped later than a moment that has just passed. Their clock
// moves only every few milliseconds.
func awaitFileClock(moment int64) {
	const longestTick = 20 * time.Millisecond
	var now unix.Timespec
	for unix.ClockGettime(unix.CLOCK_REALTIME_COARSE, &now) == nil && now.Nano() <= moment && moment-now.Nano() < int64(longestTick) {
		time.Sleep(200 * time.Microsecond)
	}
}

// IsNewOrEmpty reports whether a directory can hold nobody's data from before a moment.
func IsNewOrEmpty(dir string, since time.Time) bool {
	return madeSince(dir, since.UnixNano()) || findEmpty(dir) == empty
}
