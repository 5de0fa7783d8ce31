package backing

import (
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	"github.com/hostpath-csi/hostpath-csi/internal/linux/fspath"
	"github.com/hostpath-csi/hostpath-csi/internal/records"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/disk"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/internal/volume/ident"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// paths keeps the paths of the volumes that are not built in from overlapping, so that no delete reaches into
// another volume.
type paths struct {
	disks  *disk.Set
	record func(id string) *state.Volume

	mu     sync.Mutex
	owners map[string]string // the ID for a path
	held   map[string]string // the path for an ID
	below  map[string]int    // for a directory, how many paths lie inside it
}

func newPaths(disks *disk.Set, record func(id string) *state.Volume) *paths {
	return &paths{disks: disks, record: record, owners: map[string]string{}, held: map[string]string{}, below: map[string]int{}}
}

// overlapError says that a path is, holds or lies inside another volume's.
type overlapError struct {
	path, otherName string
	otherIsDeleted  bool
}

func (e overlapError) Error() string {
	if e.otherIsDeleted {
		return fmt.Sprintf("path %q still holds the data of the deleted volume %q: run \"hostpath-csi volume purge\" or \"hostpath-csi volume undelete\" for that one, or choose another name", e.path, e.otherName)
	}
	return fmt.Sprintf("path %q overlaps that of volume %q: each volume needs a path of its own", e.path, e.otherName)
}

// hold gives a volume a real path in place of its last, unless that overlaps another volume's.
func (p *paths) hold(id, path string) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	// A device's name is given out again as soon as a plugin's delete has freed it, before the record goes.
	if old := p.record(p.owners[path]); old != nil && old.ID != id && old.Kind == state.Device && records.IsLeaving(old.Phase) {
		p.set(old.ID, "")
	}
	if err := p.overlap(id, path); err != nil {
		return err
	}
	p.set(id, path)
	return nil
}

// take is hold without its check, and with an empty path frees the volume's. An earlier holder loses the path: a
// restore by the first release could leave two records with one, which is the later one's.
func (p *paths) take(id, path string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if earlier, isHeld := p.owners[path]; isHeld {
		p.set(earlier, "")
	}
	p.set(id, path)
}

// check returns the error that hold would.
func (p *paths) check(id, path string) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.overlap(id, path)
}

// ownerOf returns the ID of the volume that holds just this path, if any.
func (p *paths) ownerOf(path string) string {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.owners[path]
}

// covers reports whether a path is a volume's, or holds one.
func (p *paths) covers(path string) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.owners[path] != "" || p.below[path] > 0
}

func (p *paths) set(id, path string) {
	if old := p.held[id]; old != "" {
		delete(p.owners, old)
		delete(p.held, id)
		p.count(old, -1)
	}
	if path != "" {
		p.owners[path], p.held[id] = id, path
		p.count(path, 1)
	}
}

func (p *paths) count(path string, delta int) {
	for len(path) > 1 {
		path = filepath.Dir(path)
		if p.below[path] += delta; p.below[path] == 0 {
			delete(p.below, path)
		}
	}
}

func (p *paths) overlap(self, path string) error {
	other := p.overlapping(self, path)
	if other == "" {
		return nil
	}
	found := overlapError{path: path, otherName: other}
	if rec := p.record(other); rec != nil {
		found.otherName, found.otherIsDeleted = rec.Name, rec.Deleted != 0
	}
	return volume.ErrExists.Errorf("%w", found)
}

// overlapping returns the ID of a volume other than self whose storage is, holds or lies inside path.
func (p *paths) overlapping(self, path string) string {
	for above := path; len(above) > 1; above = filepath.Dir(above) {
		if id := p.owners[above]; id != "" && id != self {
			return id
		}
	}
	if p.below[path] > 0 {
		for held, id := range p.owners {
			if id != self && fspath.Within(held, path) {
				return id
			}
		}
	}
	for _, d := range p.disks.All() {
		if rest, inside := strings.CutPrefix(path, d.VolumesDir()+"/"); inside {
			if id, _, _ := strings.Cut(rest, "/"); id != self && ident.IsUUID(id) && p.record(id) != nil {
				return id
			}
		}
	}
	return ""
}

// checkOutsideDriver refuses a path that is one of the driver's directories, holds one, or lies inside one.
// Only what a plugin has made may lie inside a directory of volumes.
func (n *Node) checkOutsideDriver(path string, madeByPlugin bool) error {
	refuse := func(dir string) error {
		return volume.ErrInvalid.Errorf("path %q overlaps the driver's directory %s: use a directory of its own", path, dir)
	}
	if dir := n.cfg.PluginDir; dir != "" && fspath.Within(dir, path) {
		return refuse(dir)
	}
	if dir := n.cfg.RunDir; dir != "" && fspath.Overlap(dir, path) {
		return refuse(dir)
	}
	for _, d := range n.cfg.Disks.All() {
		if dir := d.VolumesDir(); fspath.Within(dir, path) || fspath.Within(path, dir) && !madeByPlugin {
			return refuse(dir)
		}
		for _, dir := range []string{d.SnapshotsDir(), d.TrashDir()} {
			if fspath.Overlap(dir, path) {
				return refuse(dir)
			}
		}
	}
	inPool := slices.ContainsFunc(n.cfg.Disks.All(), func(d *disk.Disk) bool { return d.IsPool() && fspath.Within(path, d.VolumesDir()) })
	for _, d := range n.cfg.Disks.All() {
		if dir := d.PoolsDir(); dir != "" && fspath.Overlap(dir, path) && !inPool {
			return refuse(dir)
		}
	}
	return nil
}

// ResolveTarget returns the one name of a target, whatever links lead to it, unless a mount there would hide the
// driver's data or a volume's.
func (n *Node) ResolveTarget(path string) (string, error) {
	if !filepath.IsAbs(path) {
		return "", volume.ErrInvalid.Errorf("target %q is not an absolute path", path)
	}
	path = fspath.Resolve(path)
	if err := n.checkOutsideDriver(path, false); err != nil {
		return "", err
	}
	if n.paths.covers(path) {
		return "", volume.ErrInvalid.Errorf("target %q is or holds a volume's own path: use another directory", path)
	}
	return path, nil
}
