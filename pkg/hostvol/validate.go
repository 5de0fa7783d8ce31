package hostvol

import (
	"cmp"
	"maps"
	"slices"

	"github.com/hostpath-csi/hostpath-csi/internal/ident"
	"github.com/hostpath-csi/hostpath-csi/internal/mountflags"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

func checkSpec(spec Spec) (options, error) {
	if err := ident.CheckName(spec.Name); err != nil {
		return options{}, ErrInvalid.Errorf("%w", err)
	}
	o, err := parseOptions(spec.Parameters)
	if err == nil && spec.Access.MultiNode && !o.shared {
		err = errNotShared
	}
	return o, cmp.Or(err, spec.Size.check())
}

// checkFlags refuses the flags that a mount of the volume would refuse, as far as its kind is known yet.
func checkFlags(rec *state.Volume, flags []string) error {
	filesystem := rec.Filesystem
	switch {
	case rec.Block || rec.Kind == state.Directory || rec.Plugin == registeredPlugin:
		filesystem = ""
	case isExternal(rec) && rec.Kind == "":
		filesystem = mountflags.AnyFilesystem
	case rec.Kind == state.Device:
		filesystem = cmp.Or(filesystem, defaultFilesystem)
	}
	if _, err := mountflags.Parse(flags, filesystem); err != nil {
		return ErrInvalid.Errorf("%w", err)
	}
	return nil
}

// Validate returns ErrInvalid with the reason unless a volume can be used as spec says, and has each of the spec's
// parameters. The spec's name, size and source do not count.
func (m *Manager) Validate(id string, spec Spec) error {
	v, err := m.findVolume(id)
	if err != nil {
		return err
	}
	rec := v.record()
	o, err := parseOptions(spec.Parameters)
	if err := cmp.Or(err, m.describe(rec).Supports(spec.Access), checkFlags(rec, spec.MountFlags)); err != nil {
		return err
	}
	drivers := map[string]bool{
		"plugin": o.plugin == rec.Plugin, "namespace": o.namespace == rec.Namespace, "disk": o.disk == rec.Disk,
		"shared": o.shared == rec.Shared, "volatile": o.volatile == rec.Volatile,
	}
	for _, key := range slices.Sorted(maps.Keys(spec.Parameters)) {
		same, isDrivers := drivers[key]
		if value, has := rec.Parameters[key]; !isDrivers {
			same = has && value == spec.Parameters[key]
		}
		if !same {
			return ErrInvalid.Errorf("it was not made with this value of the parameter %q: see \"hostpath-csi volume inspect\"", key)
		}
	}
	return nil
}
