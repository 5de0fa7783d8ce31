package volume

import (
	"cmp"
	"maps"
	"slices"
	"strconv"

	"github.com/hostpath-csi/hostpath-csi/internal/volume/ident"
)

// What a volume gets if its request does not say.
const (
	DefaultNamespace       = "default"
	DefaultDirectoryPlugin = "mkdir"
	DefaultImagePlugin     = "image"
	DefaultFilesystem      = "ext4"
)

// What is shown in place of a plugin's name for a volume that has no plugin.
const (
	RegisteredName = "path"
	StaticName     = "static"
)

// IsReservedName reports whether a name is one of those that stand in for a plugin's, and so can be no plugin's.
func IsReservedName(name string) bool { return name == RegisteredName || name == StaticName }

// Options are a request's parameters, with the driver's own taken out.
type Options struct {
	Plugin    string // empty if none is named
	Registers bool   // the volume is a directory that exists already
	Namespace string
	Disk      string // empty for any
	Shared    bool
	Volatile  bool
	Rest      map[string]string // the plugin's
}

// ParseOptions tells the driver's parameters from the plugin's, and checks the driver's.
func ParseOptions(parameters map[string]string) (o Options, err error) {
	o.Namespace = DefaultNamespace
	for key, value := range parameters {
		switch key {
		case "plugin":
			o.Plugin = value
		case "namespace":
			o.Namespace = cmp.Or(value, DefaultNamespace)
		case "disk":
			o.Disk = value
		case "shared":
			o.Shared, err = ParseBool(key, value)
		case "volatile":
			o.Volatile, err = ParseBool(key, value)
		default:
			if o.Rest == nil {
				o.Rest = map[string]string{}
			}
			o.Rest[key] = value
		}
		if err != nil {
			return o, err
		}
	}
	if IsReservedName(o.Plugin) {
		return o, ErrInvalid.Errorf("%q is not a plugin: to register a directory, give the parameter path=DIR and no plugin", o.Plugin)
	}
	if _, hasPath := o.Rest["path"]; hasPath && o.Plugin == "" {
		o.Plugin, o.Registers = RegisteredName, true
	}
	return o, nil
}

// ParseBool reads a parameter that is true or false.
func ParseBool(key, value string) (bool, error) {
	b, err := strconv.ParseBool(value)
	if err != nil {
		return false, ErrInvalid.Errorf("parameter %s is %q: give true or false", key, value)
	}
	return b, nil
}

// PluginFor returns the plugin that was named, else the one that suits the source, if there is one, or the access.
func (o Options) PluginFor(access Access, source *Content) string {
	switch {
	case o.Plugin != "":
		return o.Plugin
	case source != nil && !IsReservedName(source.Plugin):
		return source.Plugin
	case access.Block:
		return DefaultImagePlugin
	}
	return DefaultDirectoryPlugin
}

var errNotShared = ErrInvalid.Errorf("a multi-node access mode needs the parameter shared=true, and then means many users on the volume's one node: set it, or use a single-node mode")

// CheckSpec refuses a request that is wrong on every node, and returns the options of any other.
func CheckSpec(spec Spec) (Options, error) {
	if err := CheckName(spec.Name); err != nil {
		return Options{}, err
	}
	o, err := ParseOptions(spec.Parameters)
	if err == nil && spec.Access.MultiNode && !o.Shared {
		err = errNotShared
	}
	return o, cmp.Or(err, CheckRange(spec.Size), CheckMutable(spec.Mutable))
}

// CheckName refuses the name of a new volume or snapshot with ErrInvalid.
func CheckName(name string) error {
	if err := ident.CheckName(name); err != nil {
		return ErrInvalid.Errorf("%w", err)
	}
	return nil
}

// CheckOneNode refuses a group snapshot of volumes that are on several nodes, given the node of each or nothing.
func CheckOneNode(nodes []string) error {
	var first string
	for _, node := range nodes {
		if first = cmp.Or(first, node); node != "" && node != first {
			return ErrPrecondition.Errorf("its volumes are on the nodes %q and %q, which cannot be held still together: take a group for each node, or keep the volumes on one", first, node)
		}
	}
	return nil
}

// ParseConsistency reads the parameters of a snapshot.
func ParseConsistency(parameters map[string]string) (fuzzy bool, err error) {
	for _, key := range slices.Sorted(maps.Keys(parameters)) {
		switch value := parameters[key]; {
		case key != "consistency":
			return false, ErrInvalid.Errorf("snapshots have no parameter %q: they take only consistency", key)
		case value != "fuzzy" && value != "strict":
			return false, ErrInvalid.Errorf("parameter consistency is %q: give strict or fuzzy", value)
		}
	}
	return parameters["consistency"] == "fuzzy", nil
}
