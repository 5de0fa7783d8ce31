package disk

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"

	"golang.org/x/sys/unix"

	"github.com/hostpath-csi/hostpath-csi/internal/linux/durable"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/fspath"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/watchdog"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

// MarkerFile tells a disk from the empty directory that is left when it is not mounted.
type MarkerFile struct {
	disk     *Disk
	expected Marker
}

// Marker is the content of a MarkerFile.
type Marker struct {
	State string `json:"state"` // the ID of the state that the disk belongs to
	Node  string `json:"node"`
	Disk  string `json:"disk"`
}

// Expected returns what the disk's marker must say. It is known once Set.Vet has passed.
func (m *MarkerFile) Expected() Marker { return m.expected }

// Read returns what the disk's marker says, or nil if it has none.
func (m *MarkerFile) Read() (*Marker, error) {
	d := m.disk
	found, err := watchdog.Try(d.probes.guard, watchdog.ShortWait, func() (*Marker, error) {
		if d.IsPool() {
			return d.pool.owner(d.set.nodeID)
		}
		return m.read()
	})
	if errors.Is(err, watchdog.ErrHung) {
		return nil, errHung(d)
	}
	return found, err
}

func (m *MarkerFile) read() (*Marker, error) {
	d := m.disk
	data, err := os.ReadFile(d.path(markerFile))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	found := new(Marker)
	if err == nil {
		err = json.Unmarshal(data, found)
	}
	if err != nil {
		return nil, fmt.Errorf("read the marker %s: %w", d.path(markerFile), err)
	}
	return found, nil
}

// check returns an error unless the marker says what it must.
func (m *MarkerFile) check() error {
	d := m.disk
	found, err := m.read()
	if err != nil {
		return volume.ErrPrecondition.Errorf("disk %q cannot be used: %w", d.Name, err)
	}
	if found == nil || *found != m.expected {
		if d.IsPool() {
			return d.pool.unusable(d.pool.wrongMarker(found))
		}
		want, _ := json.Marshal(m.expected)
		return volume.ErrPrecondition.Errorf("disk %q is not at %s: mount it; or, if it was replaced by an empty one, write %s to %s and restart the driver",
			d.Name, d.Dir, want, d.path(markerFile))
	}
	// The disk hung at the start, so its links could not be followed. Overlapping paths would go unnoticed.
	if fspath.Resolve(d.Dir) != d.Dir {
		return volume.ErrPrecondition.Errorf("disk %q has been at another place than %s since the start: restart the driver", d.Name, d.Dir)
	}
	return nil
}

// Write makes a directory without a marker this disk.
func (m *MarkerFile) Write() error {
	d := m.disk
	if err := makeDirs(d); err != nil {
		return err
	}
	data, _ := json.Marshal(m.expected) // It always encodes.
	defer d.probes.forget()
	return durable.WriteFile(d.path(markerFile), append(data, '\n'))
}

// makeDirs writes nothing to a disk that has it all, so a frozen one does not hold up the start.
func makeDirs(d *Disk) error {
	for _, name := range []string{volumesDir, snapshotsDir, trashDir} {
		if err := durable.MkdirAll(d.path(name)); err != nil {
			return fmt.Errorf("prepare disk %q: %w", d.Name, err)
		}
	}
	if fspath.IsAbsent(d.Log.path) {
		if err := unix.Mknod(d.Log.path, unix.S_IFREG|0o600, 0); err != nil {
			return fmt.Errorf("prepare disk %q: make %s: %w", d.Name, d.Log.path, err)
		}
	}
	return durable.Sync(d.Dir) // A killed driver may have made these, or the marker, and not synced them.
}
