package hostvol

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"

	"github.com/hostpath-csi/hostpath-csi/internal/ident"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// survey brings contents up to date with a disk's labels and entries, and returns notes for the operator.
func (cfg RecoveryConfig) survey(d *disk, log labelLog, contents *state.Contents) (notes []string) {
	absent := func(parts ...string) bool {
		_, err := os.Lstat(d.path(parts...))
		return errors.Is(err, fs.ErrNotExist)
	}
	labelled := log.labels
	// With neither label nor data, it was deleted after the backup.
	contents.Volumes = slices.DeleteFunc(contents.Volumes, func(v *state.Volume) bool {
		gone := v.Disk == d.name && v.Managed && labelled[v.ID] == nil && absent(volumesDir, v.ID)
		if gone {
			notes = append(notes, fmt.Sprintf("volume %q is no longer on disk %q, and was left out", v.Name, d.name))
		}
		return gone
	})
	contents.Volumes = slices.DeleteFunc(contents.Volumes, func(v *state.Volume) bool {
		buried := v.Disk == d.name && log.buried(v)
		if buried {
			notes = append(notes, fmt.Sprintf("volume %q has been deleted since, and was left out", v.Name))
		}
		return buried
	})
	contents.Snapshots = slices.DeleteFunc(contents.Snapshots, func(s *state.Snapshot) bool {
		return s.Disk == d.name && absent(snapshotsDir, s.ID)
	})

	volumes, snapshots := map[string]*state.Volume{}, map[string]bool{}
	for _, v := range contents.Volumes {
		volumes[v.ID] = v
	}
	for _, s := range contents.Snapshots {
		snapshots[s.ID] = true
	}
	addVolume := func(v *state.Volume) {
		volumes[v.ID], contents.Volumes = v, append(contents.Volumes, v)
	}
	for id := range labelled {
		if s := decodeLabel[state.Snapshot](labelled, id, snapshotLabel); s != nil && !snapshots[id] && !absent(snapshotsDir, id) {
			contents.Snapshots = append(contents.Snapshots, s)
		}
		label := decodeLabel[state.Volume](labelled, id, volumeLabel)
		if label == nil {
			continue
		}
		if known := volumes[label.ID]; known != nil && known.Phase == state.Ready && label.Bytes >= known.Bytes {
			*known = *label
		} else if known == nil && (!label.Managed || !absent(volumesDir, label.ID)) {
			addVolume(label)
		}
	}

	entries, _ := os.ReadDir(d.path(volumesDir))
	for _, entry := range entries {
		if id := entry.Name(); volumes[id] == nil && ident.IsUUID(id) {
			if v := cfg.unlabelled(d, id); v != nil {
				addVolume(v)
				notes = append(notes, fmt.Sprintf("%s has no label, so it may be half copied; it looks like a volume of plugin %s, is named after its ID, and waits for `hostpath-csi volume accept`",
					d.path(volumesDir, id), v.Plugin))
			}
		}
	}
	return notes
}

func (cfg RecoveryConfig) unlabelled(d *disk, id string) *state.Volume {
	path := d.path(volumesDir, id)
	kind, err := kindAt(path)
	if err != nil || cfg.Identify == nil {
		return nil
	}
	v, ok := cfg.Identify(path)
	if !ok {
		return nil
	}
	r, _ := statRoot(path)
	bytes := cmp.Or(v.Bytes, defaultBytes)
	return &state.Volume{
		ID: id, Name: id, Phase: state.Ready, Created: r.birth, Namespace: defaultNamespace, Plugin: v.Plugin, Parameters: v.Parameters,
		Disk: d.name, Kind: kind, Block: v.Block, Filesystem: v.Filesystem, Managed: true, Unconfirmed: true,
		Thin:  kind == state.Image && holesIn(path) > 0,
		Bytes: bytes, Enforced: v.Enforced, Asked: state.Bounds{Min: bytes, Max: bytes}, FilesystemBytes: bytes,
	}
}

// standing is what a recovery makes of a plugin's volume that is in a backup, and has neither label nor tombstone.
type standing int

const (
	unproven standing = iota // it is kept, and waits for the operator
	alive
	deletedSince
)

// backupEvidence is what the disks say of such a volume.
type backupEvidence struct {
	superseded    bool // a later volume has its directory, or its name and plugin
	sameDirectory bool // by its birth time
	underID       bool // the volumes directory has an entry that is named after it
	pathGone      bool
	logSurvived   bool // the disk's labels would have had a line for it
}

func (e backupEvidence) standing() standing {
	switch {
	case e.underID:
		return alive
	case e.superseded:
		return deletedSince
	case e.sameDirectory:
		return alive
	case e.pathGone && e.logSurvived:
		return deletedSince
	}
	return unproven
}

// judgeUnlabelled applies standing to the volumes of one disk. Their tombstones may have been dropped by the
// first release, or the labels lost with the data directory.
func judgeUnlabelled(d *disk, log labelLog, contents *state.Contents) (notes []string) {
	named := map[string]bool{}
	entries, _ := os.ReadDir(d.path(volumesDir))
	for _, entry := range entries {
		named[leadingID(entry.Name())] = true
	}
	latest := map[[2]string]int64{}
	keys := func(v *state.Volume) [][2]string {
		if v.Kind == state.Directory {
			return [][2]string{{v.Plugin, v.Name}, {"", v.RealPath}}
		}
		return [][2]string{{v.Plugin, v.Name}}
	}
	for _, v := range contents.Volumes {
		for _, key := range keys(v) {
			latest[key] = max(latest[key], v.Created)
		}
	}
	contents.Volumes = slices.DeleteFunc(contents.Volumes, func(v *state.Volume) bool {
		if v.Disk != d.name || v.Managed || log.labels[v.ID] != nil {
			return false
		}
		r, err := statRoot(v.RealPath)
		evidence := backupEvidence{
			superseded:    slices.ContainsFunc(keys(v), func(key [2]string) bool { return latest[key] > v.Created }),
			sameDirectory: err == nil && v.Kind == state.Directory && v.Birth != 0 && r.birth == v.Birth,
			underID:       named[v.ID], pathGone: errors.Is(err, fs.ErrNotExist), logSurvived: log.exists,
		}
		switch evidence.standing() {
		case deletedSince:
			notes = append(notes, fmt.Sprintf("volume %q has neither a label nor storage of its own at %s any more, and was left out", v.Name, v.Path))
			return true
		case unproven:
			v.Unconfirmed = true
			notes = append(notes, fmt.Sprintf("volume %q has no label, so it may have been deleted since; it waits for `hostpath-csi volume accept`", v.Name))
		}
		return false
	})
	return notes
}

// dropPathTwins leaves each directory to the latest record that names it. The driver gives a path to a
// second volume only when it knows of no first.
func dropPathTwins(contents *state.Contents) (notes []string) {
	latest := map[string]*state.Volume{}
	for _, v := range contents.Volumes {
		if other := latest[v.RealPath]; v.Kind == state.Directory && !v.Managed && (other == nil || other.Created <= v.Created) {
			latest[v.RealPath] = v
		}
	}
	contents.Volumes = slices.DeleteFunc(contents.Volumes, func(v *state.Volume) bool {
		other := latest[v.RealPath]
		if other != nil && other != v {
			notes = append(notes, fmt.Sprintf("an older volume named %q was left out, since %s now belongs to volume %q", v.Name, v.RealPath, other.Name))
		}
		return other != nil && other != v
	})
	return notes
}

// renameTwins keeps names unique: the newer record keeps a name, and the older is named after its ID.
func renameTwins(contents *state.Contents) (notes []string) {
	slices.SortStableFunc(contents.Volumes, func(a, b *state.Volume) int { return cmp.Compare(a.Created, b.Created) })
	slices.SortStableFunc(contents.Snapshots, func(a, b *state.Snapshot) int { return cmp.Compare(a.Created, b.Created) })
	taken := map[[2]string]bool{}
	claim := func(noun, id string, name *string) {
		if taken[[2]string{noun, *name}] && *name != "" {
			notes = append(notes, fmt.Sprintf("an older %s named %q is now named %s", noun, *name, id))
			*name = id
		}
		taken[[2]string{noun, *name}] = true
	}
	for _, v := range slices.Backward(contents.Volumes) {
		claim("volume", v.ID, &v.Name)
	}
	for _, s := range slices.Backward(contents.Snapshots) {
		claim("snapshot", s.ID, &s.Name)
	}
	return notes
}
