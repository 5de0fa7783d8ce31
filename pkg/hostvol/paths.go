package hostvol

import (
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/hostpath-csi/hostpath-csi/internal/fspath"
	"github.com/hostpath-csi/hostpath-csi/internal/ident"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// pathIndex knows the paths of volumes that are not managed. Manager.mu guards it.
type pathIndex struct {
	owners map[string]*volume
	below  map[string]int // for a directory, how many paths lie inside it
}

func newPathIndex() pathIndex { return pathIndex{map[string]*volume{}, map[string]int{}} }

// hold makes path, which may be empty, the one that v holds.
func (x pathIndex) hold(v *volume, path string) {
	if v.path != "" {
		delete(x.owners, v.path)
		x.count(v.path, -1)
	}
	if v.path = path; path != "" {
		x.owners[path] = v
		x.count(path, 1)
	}
}

func (x pathIndex) count(path string, delta int) {
	for len(path) > 1 {
		path = filepath.Dir(path)
		if x.below[path] += delta; x.below[path] == 0 {
			delete(x.below, path)
		}
	}
}

// overlapping returns a volume other than self whose path equals, holds or lies inside path.
func (x pathIndex) overlapping(path string, self *volume) *volume {
	for p := path; len(p) > 1; p = filepath.Dir(p) {
		if v := x.owners[p]; v != nil && v != self {
			return v
		}
	}
	if x.below[path] > 0 {
		for p, v := range x.owners {
			if v != self && fspath.Within(p, path) {
				return v
			}
		}
	}
	return nil
}

// checkOutsideDriver refuses a path that is one of the driver's directories, holds one, or lies inside
// one. Only what a plugin has made may lie inside a directory of volumes.
func (m *Manager) checkOutsideDriver(path string, foreign bool) error {
	refuse := func(dir string) error {
		return ErrInvalid.Errorf("path %q overlaps the driver's directory %s: use a directory of its own", path, dir)
	}
	if m.cfg.PluginDir != "" && fspath.Within(m.pluginDir, path) {
		return refuse(m.pluginDir)
	}
	if fspath.Overlap(m.runDir, path) {
		return refuse(m.runDir)
	}
	for _, d := range m.disks {
		for _, name := range []string{volumesDir, snapshotsDir, trashDir} {
			if dir := d.path(name); fspath.Within(dir, path) || (fspath.Within(path, dir) && (foreign || name != volumesDir)) {
				return refuse(dir)
			}
		}
	}
	return nil
}

// overlapError says that a path is, holds or lies inside another volume's.
type overlapError struct {
	path  string
	other *state.Volume
}

func (e overlapError) Error() string {
	return fmt.Sprintf("path %q overlaps that of volume %q: each volume needs a path of its own", e.path, e.other.Name)
}

// holdPath gives v a real path, unless that would put anything else at risk.
func (m *Manager) holdPath(v *volume, path string, foreign bool) error {
	if err := m.checkOutsideDriver(path, foreign); err != nil {
		return err
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	// A device's name is given out again as soon as a plugin's delete has freed it, before the record goes.
	if old := m.paths.owners[path]; old != nil && old != v && old.record().Kind == state.Device && isLeaving(old.record().Phase) {
		m.paths.hold(old, "")
	}
	if err := m.overlap(v, path); err != nil {
		return err
	}
	m.paths.hold(v, path)
	return nil
}

// pathConflict returns why a plugin's directory cannot be v's, if it cannot.
func (m *Manager) pathConflict(v *volume, path string) error {
	if err := m.checkOutsideDriver(path, false); err != nil {
		return err
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.overlap(v, path)
}

// overlap returns an error if a path is, holds or lies inside that of a volume other than v. Manager.mu is held.
func (m *Manager) overlap(v *volume, path string) error {
	other := m.paths.overlapping(path, v)
	for _, d := range m.disks {
		if rest, inside := strings.CutPrefix(path, d.path(volumesDir, "")); inside && other == nil {
			entry, _, _ := strings.Cut(rest, "/")
			if owner := m.volumes.byID[entry]; owner != v && ident.IsUUID(entry) {
				other = owner
			}
		}
	}
	if other != nil {
		return ErrExists.Errorf("%w", overlapError{path, other.record()})
	}
	return nil
}

// realPath returns where a volume's storage is.
func (m *Manager) realPath(rec *state.Volume) string {
	if rec.Managed {
		return m.entryPath(rec.Disk, volumesDir, rec.ID)
	}
	return rec.RealPath
}

// kindAt tells what kind of storage is at a real path.
func kindAt(path string) (state.Kind, error) {
	info, err := os.Lstat(path)
	if err != nil {
		return "", err
	}
	switch info.Mode().Type() {
	case fs.ModeDir:
		return state.Directory, nil
	case fs.ModeDevice:
		return state.Device, nil
	case 0:
		return state.Image, nil
	}
	return "", fmt.Errorf("%q is neither a directory nor a block device", path)
}

// Strays lists what lies among the volumes and snapshots without a record. The driver never removes it.
func (m *Manager) Strays() []string {
	var strays []string
	for _, d := range m.disks {
		for _, dir := range []string{volumesDir, snapshotsDir} {
			entries, _ := os.ReadDir(d.path(dir))
			for _, entry := range entries {
				path := d.path(dir, entry.Name())
				if m.accountsFor(path, entry.Name()) {
					continue
				}
				// It may have been deleted since the directory was read.
				if _, err := os.Lstat(path); err == nil {
					strays = append(strays, path)
				}
			}
		}
	}
	return strays
}

func (m *Manager) accountsFor(path, name string) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	id := leadingID(name)
	return m.volumes.byID[id] != nil || m.snapshots.byID[id] != nil || m.leftovers[id] != nil || m.paths.overlapping(path, nil) != nil
}

// leadingID returns the part of an entry's name that would be an ID. Plugins name their backing files after
// the ID: <uuid>.img, for one.
func leadingID(name string) string {
	return name[:min(len(name), len("00000000-0000-0000-0000-000000000000"))]
}
