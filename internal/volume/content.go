package volume

import (
	"cmp"

	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// ShapeLike gives a new record its source's owner, and the size and the filesystem that the source calls for.
func ShapeLike(rec *state.Volume, source Content, size Range) error {
	raw := source.Image && source.Filesystem == ""
	switch {
	case raw && !rec.Block:
		return ErrInvalid.Errorf("its source is raw block, which cannot become a filesystem: ask for block access")
	case !raw && rec.Block:
		return ErrInvalid.Errorf("its source holds files, which cannot become raw block: ask for mount access")
	case source.Image && rec.Filesystem != "" && rec.Filesystem != source.Filesystem:
		return ErrInvalid.Errorf("its source's filesystem is %s, not %q: ask for %s or for no type", source.Filesystem, rec.Filesystem, source.Filesystem)
	}
	if source.Owner != Everyone { // A copy of a shared volume is private to the namespace that first uses it.
		rec.Owner = source.Owner
	}
	if source.Image {
		rec.Filesystem, rec.SectorBytes = source.Filesystem, source.SectorBytes
	}
	least := cmp.Or(source.LeastBytes, source.Bytes)
	if source.Bytes > 0 && (size.Max == 0 && (size.Min == 0 || size.Min >= least) || size.Max >= source.Bytes) {
		rec.Asked, rec.Requested = Bounds(Range{max(size.Min, source.Bytes), size.Max}, DefaultBytes), cmp.Or(size.Min, least)
	}
	return nil
}

// CheckFill refuses a planned volume that cannot be filled from a source. That is nil for an archive, which could
// hold anything.
func CheckFill(rec *state.Volume, plan Plan, source *Content) error {
	switch {
	case plan.Borrowed:
		return ErrInvalid.Errorf("a registered directory cannot be filled from a source: leave out the parameter path")
	case source != nil && rec.Asked.Min < source.Bytes:
		return ErrOutOfRange.Errorf("its source takes %d bytes (%s), and %d were asked for: ask for at least the source's size", source.Bytes, Human(source.Bytes), rec.Asked.Min)
	case plan.Image:
		return CheckKind(state.Image, source)
	case plan.Managed:
		return CheckKind(state.Directory, source)
	}
	return nil
}

// CheckKind refuses storage of a kind that cannot take what a source, which may be nil, holds.
func CheckKind(kind state.Kind, source *Content) error {
	switch {
	case source == nil || source.AnyKind || source.Image == (kind != state.Directory):
		return nil
	case source.Image:
		return ErrInvalid.Errorf("its source is an image, which cannot become a directory: use the plugin image, or export and import the files")
	}
	return ErrInvalid.Errorf("its source is a directory, which cannot become an image: use a plugin that makes directories, or export and import the files")
}
