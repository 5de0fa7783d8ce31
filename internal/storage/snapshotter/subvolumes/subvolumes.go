// Package subvolumes keeps the snapshots of a btrfs subvolume as subvolumes. One that holds another subvolume, or that a
// restore from an archive has turned into a plain directory, cannot be cloned, and is copied.
package subvolumes

import (
	"context"

	"github.com/hostpath-csi/hostpath-csi/internal/copy/transfer"
	"github.com/hostpath-csi/hostpath-csi/internal/copy/tree"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/fsquota"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/disk"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/snapshotter"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/snapshotter/copies"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// Snapshotter implements snapshotter.Snapshotter.
type Snapshotter struct {
	copies.Snapshotter
	plugin string
}

// New returns the snapshotter for the volumes of a plugin that makes subvolumes on btrfs.
func New(copier *transfer.Copier, plugin string) Snapshotter {
	return Snapshotter{copies.New(copier), plugin}
}

func (s Snapshotter) Serves(of snapshotter.Subject, d *disk.Disk) bool {
	if of.Kind != state.Directory || of.Plugin != s.plugin {
		return false
	}
	kind, _ := fsquota.Probe(d.VolumesDir()) // The kind is known also while quotas are off.
	return kind == fsquota.Btrfs
}

func (Snapshotter) IsInstant() bool { return true }

func (Snapshotter) Clone(_ context.Context, src *transfer.Source, to snapshotter.Target) error {
	return fsquota.Snapshot(src.Storage.Path, to.Path)
}

// Delete leaves to the trash what btrfs refuses to destroy at once.
func (s Snapshotter) Delete(d *disk.Disk, path string) error {
	if fsquota.IsSubvolume(path) && fsquota.Release(path) != nil {
		tree.Unlock(path) // A workload may have made its root immutable.
		_ = fsquota.Release(path)
	}
	return s.Snapshotter.Delete(d, path)
}

// Room asks the subvolume's qgroup, which spares a walk of its files.
func (s Snapshotter) Room(ctx context.Context, d *disk.Disk, path string) (snapshotter.Room, error) {
	usage, err := fsquota.Measure(path)
	if err != nil || !fsquota.IsSubvolume(path) {
		return s.Snapshotter.Room(ctx, d, path)
	}
	blocks := tree.Sharing{Shared: usage.SharedBytes, Written: usage.UsedBytes - usage.SharedBytes}
	return snapshotter.Room{Sharing: blocks, Shareable: usage.UsedBytes}, nil
}

func (Snapshotter) MakeEmpty(s volume.Storage) error { return fsquota.Make(s.Path, volume.MaxBytes) }
