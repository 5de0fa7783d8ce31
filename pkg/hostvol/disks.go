package hostvol

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/hostpath-csi/hostpath-csi/internal/durable"
	"github.com/hostpath-csi/hostpath-csi/internal/filesystem"
	"github.com/hostpath-csi/hostpath-csi/internal/fspath"
	"github.com/hostpath-csi/hostpath-csi/internal/group"
	"github.com/hostpath-csi/hostpath-csi/internal/tree"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

const (
	defaultDisk = "default"

	// In each disk.
	markerFile   = "hostpath-csi.disk"
	volumesDir   = "volumes"
	snapshotsDir = "snapshots"
	trashDir     = "trash"
	labelsFile   = "labels"

	// In the data directory.
	stateFile   = "state.db"
	ballastFile = "ballast"
	runDir      = "run"
)

// marker tells a disk from the empty directory that is left when it is not mounted.
type marker struct {
	State string `json:"state"`
	Node  string `json:"node"`
	Disk  string `json:"disk"`
}

// stamp tells one version of a file from any other.
type stamp struct {
	device, inode uint64
	changed       unix.Timespec
}

type disk struct {
	name   string
	dir    string
	marker marker
	labels labelFile
	syncs  *group.Group[struct{}] // of the volumes directory

	trusted atomic.Pointer[stamp] // the marker file that was last read and found right

	checked  atomic.Pointer[diskCheck]
	reflinks atomic.Pointer[bool] // nil until it is known
	sector   atomic.Int64         // 0 until it is known
	floor    *tree.Floor          // nil if there is no reserve

	allocating sync.Mutex // held while a thick image takes its room

	reserved int64 // guarded by Manager.mu
}

// RunDir returns where notes are kept that must survive a kill of the driver, but not a reboot.
func (l Layout) RunDir() string { return filepath.Join(fspath.Resolve(l.DataDir), runDir) }

// VolumeDirs returns each disk's directory of volumes.
func (l Layout) VolumeDirs() []string {
	var dirs []string
	for _, d := range l.AllDisks() {
		dirs = append(dirs, filepath.Join(d.Dir, volumesDir))
	}
	return dirs
}

func (l Layout) statePath() string { return filepath.Join(l.DataDir, stateFile) }

// AllDisks returns the disks with their real paths, the default first.
func (l Layout) AllDisks() []NamedDir {
	all := []NamedDir{{defaultDisk, fspath.Resolve(l.DataDir)}}
	for _, d := range l.Disks {
		if d.Dir = fspath.Resolve(d.Dir); d.Name == defaultDisk {
			all[0] = d
		} else {
			all = append(all, d)
		}
	}
	return all
}

func (l Layout) newDisks() ([]*disk, error) {
	var disks []*disk
	for _, d := range l.AllDisks() {
		for _, other := range disks {
			if other.name == d.Name || other.dir == d.Dir || fspath.Within(d.Dir, other.path(volumesDir)) || fspath.Within(other.dir, filepath.Join(d.Dir, volumesDir)) {
				return nil, fmt.Errorf("disks %s=%s and %s=%s overlap: give each --disk its own name and directory", other.name, other.dir, d.Name, d.Dir)
			}
		}
		volumes := filepath.Join(d.Dir, volumesDir)
		disks = append(disks, &disk{
			name: d.Name, dir: d.Dir, labels: labelFile{path: filepath.Join(d.Dir, labelsFile)},
			syncs: group.New(func([]struct{}) error { return durable.Sync(volumes) }),
		})
	}
	return disks, nil
}

func (d *disk) path(parts ...string) string { return d.dir + "/" + strings.Join(parts, "/") }

// readMarker returns nil if the disk has no marker.
func (d *disk) readMarker() (*marker, error) {
	data, err := os.ReadFile(d.path(markerFile))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	found := new(marker)
	if err == nil {
		err = json.Unmarshal(data, found)
	}
	if err != nil {
		return nil, fmt.Errorf("read the marker %s: %w", d.path(markerFile), err)
	}
	return found, nil
}

func (d *disk) expect(header state.Header) {
	d.marker = marker{State: header.ID, Node: header.NodeID, Disk: d.name}
}

// present returns an error unless the disk is really there.
func (d *disk) present() error {
	// Every call asks, so the marker is read only when it has changed.
	var st unix.Stat_t
	statErr := unix.Stat(d.path(markerFile), &st)
	now := stamp{st.Dev, st.Ino, st.Ctim}
	if trusted := d.trusted.Load(); statErr == nil && trusted != nil && *trusted == now {
		return nil
	}
	found, err := d.readMarker()
	if err == nil && found != nil && *found == d.marker {
		d.trusted.Store(&now)
		return nil
	}
	if err != nil {
		return ErrPrecondition.Errorf("disk %q cannot be used: %w", d.name, err)
	}
	want, _ := json.Marshal(d.marker)
	return ErrPrecondition.Errorf("disk %q is not at %s: mount it; or, if it was replaced by an empty one, write %s to %s and restart the driver",
		d.name, d.dir, want, d.path(markerFile))
}

// diskCheck is a result of filesystem.Check. It is used again for an instant, since a listing asks once for each volume.
type diskCheck struct {
	err     error
	expires time.Time
}

const diskCheckLifetime = time.Millisecond

var errDiskFailed = errors.New("repair or replace it and mount it again")

// check returns an error if the disk's filesystem has failed, or takes no writes.
func (d *disk) check() error {
	last := d.checked.Load()
	if last == nil || time.Now().After(last.expires) {
		last = &diskCheck{filesystem.Check(d.dir), time.Now().Add(diskCheckLifetime)}
		d.checked.Store(last)
	}
	// The bare mount point of an absent disk may well be read-only.
	if last.err == nil || errors.Is(last.err, filesystem.ErrReadOnly) && d.present() != nil {
		return nil
	}
	return d.failed(last.err)
}

func (d *disk) failed(cause error) error {
	return ErrPrecondition.Errorf("disk %q at %s %w: look for the cause in the kernel's log, stop its workloads, then %w", d.name, d.dir, cause, errDiskFailed)
}

func (d *disk) makeDirs() error {
	for _, name := range []string{volumesDir, snapshotsDir, trashDir} {
		if err := durable.MkdirAll(d.path(name)); err != nil {
			return fmt.Errorf("prepare disk %q: %w", d.name, err)
		}
	}
	if err := unix.Mknod(d.labels.path, unix.S_IFREG|0o600, 0); err != nil && !errors.Is(err, fs.ErrExist) {
		return fmt.Errorf("prepare disk %q: make %s: %w", d.name, d.labels.path, err)
	}
	return durable.Sync(d.dir) // A killed driver may have made these, or the marker, and not synced them.
}

func (d *disk) mark() error {
	if err := d.makeDirs(); err != nil {
		return err
	}
	data, err := json.Marshal(d.marker)
	if err != nil {
		return err
	}
	return durable.Replace(d.path(markerFile), func(temporary string) error {
		return os.WriteFile(temporary, append(data, '\n'), 0o600)
	})
}

func (m *Manager) disk(name string) *disk {
	if i := slices.IndexFunc(m.disks, func(d *disk) bool { return d.name == name }); i >= 0 {
		return m.disks[i]
	}
	return nil
}

// usableDisk returns the disk that a record names, if it is configured and mounted.
func (m *Manager) usableDisk(name string) (*disk, error) {
	d := m.disk(name)
	if d == nil {
		return nil, ErrPrecondition.Errorf("its disk %q is not configured: start the driver with --disk %s=DIR", name, name)
	}
	return d, d.present()
}

// entryPath returns where a managed volume or a snapshot is, or nothing if its disk is not configured.
func (m *Manager) entryPath(diskName, dir, id string) string {
	if d := m.disk(diskName); d != nil {
		return d.path(dir, id)
	}
	return ""
}
