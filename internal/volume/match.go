package volume

import (
	"cmp"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/hostpath-csi/hostpath-csi/internal/linux/mountflags"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// Supports returns an error that says why, if the volume cannot be used in the given way.
func (v Volume) Supports(access Access) error {
	switch {
	case access.MultiNode && !v.Shared:
		return errNotShared
	case access.Block && !v.Block:
		return ErrInvalid.Errorf("it holds files and cannot be used as raw block: ask for mount access")
	case !access.Block && v.Block:
		return ErrInvalid.Errorf("it is raw block and cannot be mounted as a filesystem: ask for block access")
	case access.Filesystem != "" && v.Filesystem != "" && access.Filesystem != v.Filesystem && v.ConvertedFrom == "":
		return ErrInvalid.Errorf("its filesystem is %s, not %q: ask for %s or for no type", v.Filesystem, access.Filesystem, v.Filesystem)
	}
	return nil
}

// CheckRepeat returns ErrExists unless an existing volume is what a create asks for. Mutable parameters do not count,
// since they may have been changed since.
func CheckRepeat(rec *state.Volume, spec Spec, o Options) error {
	// A source's plugin is not looked up again: the source may be gone by now.
	inherited := o.Plugin == "" && spec.Source != Source{}
	mayCompareDisk := rec.Replica == nil // Otherwise it need not be on its first disk any more.
	var differences []string
	for _, property := range []struct {
		has     string
		differs bool
	}{
		{"plugin " + rec.Plugin, !inherited && !hasHadPlugin(rec, o.PluginFor(spec.Access, nil))},
		{"namespace " + strconv.Quote(rec.Namespace), rec.Namespace != o.Namespace},
		{"disk " + rec.Disk, o.Disk != "" && rec.Disk != o.Disk && mayCompareDisk},
		{"other parameters", !maps.Equal(rec.Parameters, o.Rest) || rec.Shared != o.Shared || rec.Volatile != o.Volatile},
		{"another source", SourceOf(rec) != spec.Source || rec.FromArchive || spec.Archive != nil},
		{"another access type or filesystem", Describe(rec, "").Supports(spec.Access) != nil},
		{strconv.FormatInt(rec.Bytes, 10) + " bytes", rec.Bytes < spec.Size.Min || spec.Size.Max > 0 && rec.Bytes > spec.Size.Max},
	} {
		if property.differs {
			differences = append(differences, property.has)
		}
	}
	if differences != nil {
		return ErrExists.Errorf("it already exists, with %s: choose another name, or repeat the first request", strings.Join(differences, ", "))
	}
	return CheckFlags(rec, spec.MountFlags)
}

// hasHadPlugin reports whether a volume has a plugin, or had it before its conversion.
func hasHadPlugin(rec *state.Volume, plugin string) bool {
	return plugin == rec.Plugin || plugin == cmp.Or(rec.ConvertedFrom, rec.Plugin)
}

// CheckUse returns ErrInvalid with the reason unless a volume can be used as spec says, and has each of the spec's
// parameters. The spec's name, size and source do not count.
func CheckUse(rec *state.Volume, spec Spec) error {
	o, err := ParseOptions(spec.Parameters)
	if err := cmp.Or(err, Describe(rec, "").Supports(spec.Access), CheckFlags(rec, spec.MountFlags)); err != nil {
		return err
	}
	drivers := map[string]bool{
		"plugin": hasHadPlugin(rec, o.Plugin), "namespace": o.Namespace == rec.Namespace, "disk": o.Disk == rec.Disk || rec.Replica != nil,
		"shared": o.Shared == rec.Shared, "volatile": o.Volatile == rec.Volatile,
	}
	for _, key := range slices.Sorted(maps.Keys(spec.Parameters)) {
		same, isDrivers := drivers[key]
		if value, has := rec.Parameters[key]; !isDrivers {
			same = has && value == spec.Parameters[key] || hasMutable(rec, key, spec.Parameters[key])
		}
		if !same {
			return ErrInvalid.Errorf("it was not made with this value of the parameter %q: see \"hostpath-csi volume inspect\"", key)
		}
	}
	for _, key := range slices.Sorted(maps.Keys(spec.Mutable)) {
		if !hasMutable(rec, key, spec.Mutable[key]) {
			return ErrInvalid.Errorf("it does not have this value of the mutable parameter %q: see \"hostpath-csi volume inspect\"", key)
		}
	}
	return nil
}

// CheckFlags refuses the flags that a mount of the volume would refuse, as far as its kind is known yet.
func CheckFlags(rec *state.Volume, flags []string) error {
	filesystem := rec.Filesystem
	switch {
	case rec.Block || rec.Kind == state.Directory || rec.Borrowed:
		filesystem = ""
	case IsExternal(rec) && rec.Kind == "":
		filesystem = mountflags.AnyFilesystem
	case rec.Kind == state.Device:
		filesystem = cmp.Or(filesystem, DefaultFilesystem)
	}
	if _, err := mountflags.Parse(flags, filesystem); err != nil {
		return ErrInvalid.Errorf("%w", err)
	}
	return nil
}
