package recovery

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// dropPathTwins leaves each directory to the latest record that names it. The driver gives a path to a
// second volume only when it knows of no first.
func dropPathTwins(contents *state.Contents) (notes []string) {
	latest := map[string]*state.Volume{}
	for _, v := range contents.Volumes {
		if other := latest[v.RealPath]; v.Kind == state.Directory && !v.Managed && (other == nil || other.Begun() <= v.Begun()) {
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
	slices.SortStableFunc(contents.Volumes, func(a, b *state.Volume) int { return cmp.Compare(a.Begun(), b.Begun()) })
	slices.SortStableFunc(contents.Snapshots, func(a, b *state.Snapshot) int { return cmp.Compare(a.Created, b.Created) })
	taken := map[[2]string]bool{}
	keepUnique := func(noun, id string, name *string) {
		if taken[[2]string{noun, *name}] && *name != "" {
			notes = append(notes, fmt.Sprintf("an older %s named %q is now named %s", noun, *name, id))
			*name = id
		}
		taken[[2]string{noun, *name}] = true
	}
	for _, v := range slices.Backward(contents.Volumes) {
		if known := volume.NameForPlugin(v); v.Deleted == 0 {
			keepUnique("volume", v.ID, &v.Name)
			if v.Name != known {
				v.MadeAs = known
			}
		}
	}
	for _, s := range slices.Backward(contents.Snapshots) {
		if s.Deleted == 0 {
			keepUnique("snapshot", s.ID, &s.Name)
		}
	}
	return notes
}
