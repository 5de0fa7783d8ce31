package recovery

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"

	"github.com/hostpath-csi/hostpath-csi/internal/linux/fspath"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/watchdog"
	"github.com/hostpath-csi/hostpath-csi/internal/records"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/disk"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/internal/volume/ident"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// reconcile brings contents up to date with the disks, and returns notes for the operator.
func (n *node) reconcile(from origin, contents *state.Contents) (notes []string, err error) {
	logs := map[*disk.Disk]records.Logged{}
	for _, d := range n.disks.All() {
		if d.IsPool() {
			if exists, err := d.MountPool(); err != nil {
				return nil, fmt.Errorf("%w; to recover the other disks without it, leave out its --pool", err)
			} else if !exists {
				continue
			}
		}
		// The data directory may have been lost whole, with its marker and its log, while other disks remain.
		found, err := d.Marker.Read()
		if errors.Is(err, watchdog.ErrHung) {
			return nil, err
		}
		if logs[d] = records.ReadLog(d, func(string) bool { return true }); logs[d].Newer {
			return nil, fmt.Errorf("disk %q has records of a later release than this one, so nothing was changed: run the release that wrote them", d.Name)
		}
		if found == nil && d.Dir == fspath.Resolve(n.dataDir.Path) {
			if err := d.Marker.Write(); err != nil {
				return nil, err
			}
		}
		if err := d.Usable(watchdog.LongWait); err != nil {
			return nil, err
		}
		if !slices.Contains(contents.Header.Disks, d.Name) {
			contents.Header.Disks = append(contents.Header.Disks, d.Name)
		}
		notes = append(notes, dropDeleted(d, logs[d], contents)...)
		addLogged(d, logs[d], contents)
		notes = append(notes, n.addUnlogged(d, logs[d], contents)...)
	}
	if from == fromBackup {
		for _, d := range n.disks.All() {
			notes = append(notes, judgeUnlogged(d, logs[d], contents)...)
		}
	}
	return slices.Concat(notes, dropPathTwins(contents), renameTwins(contents)), nil
}

// dropDeleted leaves out the records of what a disk shows to have been deleted.
func dropDeleted(d *disk.Disk, logged records.Logged, contents *state.Contents) (notes []string) {
	contents.Volumes = slices.DeleteFunc(contents.Volumes, func(v *state.Volume) bool {
		switch {
		case v.Disk != d.Name:
			return false
		case v.Managed && logged.Volumes[v.ID] == nil && !d.HasVolume(v.ID):
			notes = append(notes, fmt.Sprintf("volume %q is no longer on disk %q, and was left out", v.Name, d.Name))
			return true
		case logged.SaysDeleted(v):
			notes = append(notes, fmt.Sprintf("volume %q has been deleted since, and was left out", v.Name))
			return true
		}
		return false
	})
	contents.Snapshots = slices.DeleteFunc(contents.Snapshots, func(s *state.Snapshot) bool {
		return s.IsMoment() || s.Disk == d.Name && fspath.IsAbsent(d.PathOf(s)) // The driver finds moments by itself.
	})
	return notes
}

// addLogged takes the records of a disk's log that contents lacks, or has an earlier copy of.
func addLogged(d *disk.Disk, logged records.Logged, contents *state.Contents) {
	volumes, snapshots := maps.Clone(logged.Volumes), maps.Clone(logged.Snapshots)
	for _, known := range contents.Volumes {
		if later := volumes[known.ID]; later != nil && known.Phase == state.Ready && isNoOlder(later, known) {
			*known = *later
		}
		delete(volumes, known.ID)
	}
	for _, v := range volumes {
		if !v.Managed || d.HasVolume(v.ID) {
			contents.Volumes = append(contents.Volumes, v)
		}
	}
	for _, known := range contents.Snapshots {
		if later := snapshots[known.ID]; later != nil && later.Revision > known.Revision {
			*known = *later
		}
		delete(snapshots, known.ID)
	}
	for _, s := range snapshots {
		if !fspath.IsAbsent(d.PathOf(s)) {
			contents.Snapshots = append(contents.Snapshots, s)
		}
	}
}

// isNoOlder compares two copies of a record. Format 1 has no revisions, but a volume never shrinks.
func isNoOlder(a, b *state.Volume) bool {
	return cmp.Or(cmp.Compare(a.Bytes, b.Bytes), cmp.Compare(a.Revision, b.Revision)) >= 0
}

// addUnlogged makes unconfirmed records for the entries of a volumes directory that still have none.
func (n *node) addUnlogged(d *disk.Disk, logged records.Logged, contents *state.Contents) (notes []string) {
	known := map[string]bool{}
	for _, v := range contents.Volumes {
		known[v.ID] = true
	}
	entries, _ := os.ReadDir(d.VolumesDir())
	for _, entry := range entries {
		if id := entry.Name(); !known[id] && ident.IsUUID(id) && !logged.HasHalfCopy(d, id) {
			if v := n.guessRecord(d, id); v != nil {
				contents.Volumes = append(contents.Volumes, v)
				notes = append(notes, fmt.Sprintf("%s has no label in the record log, so it may be half copied; it looks like a volume of plugin %s, is named after its ID, and waits for `hostpath-csi volume accept`",
					d.VolumePath(id), v.Plugin))
			}
		}
	}
	return notes
}

func (n *node) guessRecord(d *disk.Disk, id string) *state.Volume {
	path := d.VolumePath(id)
	kind, err := volume.KindAt(path)
	if err != nil || n.cfg.Identify == nil {
		return nil
	}
	v, ok := n.cfg.Identify(path)
	if !ok {
		return nil
	}
	info, _ := fspath.Stat(path)
	bytes := cmp.Or(v.Bytes, volume.DefaultBytes)
	return &state.Volume{
		Meta: state.Meta{Format: state.Format(), BornOn: ident.NodeKey(n.cfg.NodeID), Revision: 1},
		ID:   id, Name: id, Phase: state.Ready, Created: info.Birth, Namespace: volume.DefaultNamespace, Plugin: v.Plugin, Parameters: v.Parameters,
		Disk: d.Name, Kind: kind, Block: v.Block, Filesystem: v.Filesystem, Managed: true, Unconfirmed: true,
		Thin:  kind == state.Image && fspath.Holes(path) > 0,
		Bytes: bytes, Enforced: v.Enforced, Asked: state.Bounds{Min: bytes, Max: bytes}, FilesystemBytes: bytes,
	}
}
