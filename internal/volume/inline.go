package volume

import (
	"maps"
	"slices"

	"github.com/hostpath-csi/hostpath-csi/internal/volume/ident"
)

// InlineSpec returns the volume that a pod asks for in its own specification. Its author need not be trusted with the
// node, so it is always an image, whose size is a real limit, and takes no parameter that names a place or a program.
func InlineSpec(name string, attributes map[string]string, access Access, mostBytes int64) (Spec, error) {
	spec := Spec{
		Name: name, Access: access, Size: Range{Min: min(DefaultBytes, mostBytes), Max: mostBytes},
		Parameters: map[string]string{"plugin": DefaultImagePlugin, "mode": "0777"},
	}
	if mostBytes <= 0 {
		return spec, ErrInvalid.Errorf("inline volumes are turned off: use a claim, or have the driver started with --inline-max-size")
	}
	if ident.Node(name) != "" {
		return spec, ErrInvalid.Errorf("%q is the ID of a volume, and cannot be that of an inline one", name)
	}
	for _, key := range slices.Sorted(maps.Keys(attributes)) {
		switch value := attributes[key]; key {
		case "mode", "uid", "gid":
			spec.Parameters[key] = value
		case "size":
			bytes, err := ParseSizeWithUnit(value)
			if err != nil {
				return spec, ErrInvalid.Errorf("attribute size is %q: %w", value, err)
			}
			if spec.Size.Min = bytes; bytes > mostBytes {
				return spec, ErrOutOfRange.Errorf("attribute size is %q, and an inline volume has %s at most: ask for less, or use a claim", value, Human(mostBytes))
			}
		default:
			return spec, ErrInvalid.Errorf("an inline volume has no attribute %q: it takes size, mode, uid and gid; for anything else, use a claim", key)
		}
	}
	return spec, nil
}
