package volume

import (
	"cmp"
	"slices"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/volume/ident"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// Describe returns what callers are told of a record whose storage is at path.
func Describe(rec *state.Volume, path string) Volume {
	return Volume{
		ID: rec.WholeID(), Name: rec.Name, Namespace: rec.Namespace, Claim: rec.Claim, Owner: rec.Owner,
		Plugin: rec.Plugin, Parameters: currentParameters(rec), Disk: rec.Disk, Path: path,
		Bytes: rec.Bytes, Enforced: rec.Enforced, Block: rec.Block, Filesystem: rec.Filesystem, Shared: rec.Shared,
		Source: SourceOf(rec), Created: time.Unix(0, rec.Created), Ungrown: IsUngrown(rec), Inline: rec.Maker == state.Pod,
		Homes: homesOf(rec), ConvertedFrom: rec.ConvertedFrom, LeftBy: rec.LeftBy,
	}
}

// DescribeSnapshot returns what callers are told of a snapshot's record.
func DescribeSnapshot(rec *state.Snapshot) Snapshot {
	s := Snapshot{
		ID: rec.WholeID(), Name: rec.Name, VolumeID: ident.Join(rec.VolumeID, cmp.Or(rec.VolumeBornOn, rec.BornOn)),
		Bytes: cmp.Or(rec.LeastBytes, rec.Bytes), Created: time.Unix(0, rec.Created), Maker: rec.Maker, Owner: rec.Owner, IsOfDirectory: rec.Kind == state.Directory,
	}
	if rec.Group.ID != "" {
		s.GroupID, s.GroupName = ident.Join(rec.Group.ID, rec.BornOn), rec.Group.Name
	}
	return s
}

// NameForPlugin returns the name by which a volume's plugin knows it, which never changes.
func NameForPlugin(rec *state.Volume) string { return cmp.Or(rec.MadeAs, rec.Name) }

// SetName changes a record's name, but not the one by which its plugin knows it.
func SetName(rec *state.Volume, name string) {
	if rec.MadeAs, rec.Name = NameForPlugin(rec), name; rec.MadeAs == name {
		rec.MadeAs = ""
	}
}

// DescribeLeftover returns what callers are told of a leftover's record.
func DescribeLeftover(rec *state.Volume) Leftover {
	return Leftover{ID: rec.WholeID(), Name: rec.Name, Plugin: rec.Plugin, Path: rec.Path, Failure: rec.Failure}
}

// SourceOf returns what a volume was filled from.
func SourceOf(rec *state.Volume) Source {
	return Source{Snapshot: rec.FromSnapshot, Volume: rec.FromVolume}
}

// IsUngrown reports whether a volume's filesystem, or a loop device in use, may be smaller than its storage.
func IsUngrown(rec *state.Volume) bool {
	return rec.Kind != state.Directory && rec.FilesystemBytes < rec.Bytes
}

// IsExternal reports whether a volume's plugin decides where its storage is, and removes it.
func IsExternal(rec *state.Volume) bool { return !rec.Managed && !rec.Borrowed }

func homesOf(rec *state.Volume) []string {
	if rec.Replica == nil {
		return nil
	}
	view := rec.Replica.View
	return append([]string{view.Term.Primary}, slices.DeleteFunc(view.Others(view.Term.Primary), func(home string) bool { return home == view.Arriving })...)
}

// IsOrchestrated reports whether Nomad or Kubernetes is known to have a record of a volume.
func IsOrchestrated(rec *state.Volume) bool { return rec.Claim != "" || rec.Owner != "" }
