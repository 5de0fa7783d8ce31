package disk

import (
	"os"

	"github.com/hostpath-csi/hostpath-csi/internal/linux/durable"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/fspath"
	"github.com/hostpath-csi/hostpath-csi/internal/volume/ident"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// Paths says where things are on a disk.
type Paths struct {
	Dir string // free of links
}

func (p Paths) path(name string) string { return p.Dir + "/" + name }

// VolumesDir returns the directory of the built-in volumes, which executables may use too.
func (p Paths) VolumesDir() string { return p.path(volumesDir) }

// SnapshotsDir returns the directory of the snapshots.
func (p Paths) SnapshotsDir() string { return p.path(snapshotsDir) }

// TrashDir returns the directory whose contents are purged.
func (p Paths) TrashDir() string { return p.path(trashDir) }

// VolumePath returns where a built-in volume is.
func (p Paths) VolumePath(id string) string { return p.Dir + "/" + volumesDir + "/" + id }

// SnapshotPath returns where a snapshot is, unless it is a layer.
func (p Paths) SnapshotPath(id string) string { return p.Dir + "/" + snapshotsDir + "/" + id }

// LayersOf returns the directory of a volume's layers; see the package layers.
func (p Paths) LayersOf(id string) string { return p.Dir + "/" + layersDir + "/" + id }

// LayeredVolumes returns the UUIDs of the volumes that have a directory of layers, whether or not they still exist.
func (p Paths) LayeredVolumes() (ids []string) {
	entries, _ := os.ReadDir(p.path(layersDir)) // Most disks have none.
	for _, entry := range entries {
		if entry.IsDir() && ident.IsUUID(entry.Name()) {
			ids = append(ids, entry.Name())
		}
	}
	return ids
}

// PathOf returns where a snapshot's data is.
func (p Paths) PathOf(s *state.Snapshot) string {
	if s.Layered {
		return p.LayersOf(s.VolumeID) + "/" + s.ID
	}
	return p.SnapshotPath(s.ID)
}

// MomentsPath returns the directory of a volume's moments; see the package moments.
func (p Paths) MomentsPath(id string) string { return p.Dir + "/" + momentsDir + "/" + id }

// NoteMoments durably marks the disk as one that has had a volume with several homes.
func (p Paths) NoteMoments() error { return durable.MkdirAll(p.path(momentsDir)) }

// HasHadMoments reports whether NoteMoments has ever been called, or a directory of moments been made.
func (p Paths) HasHadMoments() bool { return !fspath.IsAbsent(p.path(momentsDir)) }

// HasVolume reports whether a built-in volume, or a standby's copy of one, is on the disk.
func (p Paths) HasVolume(id string) bool {
	return !fspath.IsAbsent(p.VolumePath(id)) || !fspath.IsAbsent(p.MomentsPath(id))
}
