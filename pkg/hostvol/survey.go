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
func (cfg RecoveryConfig) survey(d *disk, contents *state.Contents) (notes []string) {
	absent := func(parts ...string) bool {
		_, err := os.Lstat(d.path(parts...))
		return errors.Is(err, fs.ErrNotExist)
	}
	labelled, _ := d.labels.read()
	// With neither label nor data, it was deleted after the backup.
	contents.Volumes = slices.DeleteFunc(contents.Volumes, func(v *state.Volume) bool {
		gone := v.Disk == d.name && v.Managed && labelled[v.ID] == nil && absent(volumesDir, v.ID)
		if gone {
			notes = append(notes, fmt.Sprintf("volume %q is no longer on disk %q, and was left out", v.Name, d.name))
		}
		return gone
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
				notes = append(notes, fmt.Sprintf("%s has no label, so it was taken for a volume of plugin %s and named after its ID", d.path(volumesDir, id), v.Plugin))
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
		Disk: d.name, Kind: kind, Block: v.Block, Filesystem: v.Filesystem, Managed: true,
		Bytes: bytes, Enforced: v.Enforced, Asked: state.Bounds{Min: bytes, Max: bytes}, FilesystemBytes: bytes,
	}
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
