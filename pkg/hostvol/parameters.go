package hostvol

import (
	"cmp"
	"maps"
	"strconv"
	"strings"

	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

const (
	defaultNamespace = "default"
	directoryPlugin  = "mkdir"
	imagePlugin      = "image"
)

// options are a request's parameters, with the driver's own taken out.
type options struct {
	plugin    string // empty if none is named
	namespace string
	disk      string // empty for any
	shared    bool
	volatile  bool
	rest      map[string]string
}

func parseOptions(parameters map[string]string) (o options, err error) {
	o.namespace = defaultNamespace
	for key, value := range parameters {
		switch key {
		case "plugin":
			o.plugin = value
		case "namespace":
			o.namespace = cmp.Or(value, defaultNamespace)
		case "disk":
			o.disk = value
		case "shared":
			o.shared, err = parseBool(key, value)
		case "volatile":
			o.volatile, err = parseBool(key, value)
		default:
			if o.rest == nil {
				o.rest = map[string]string{}
			}
			o.rest[key] = value
		}
		if err != nil {
			return o, err
		}
	}
	if isReservedPlugin(o.plugin) {
		return o, ErrInvalid.Errorf("%q is not a plugin: to register a directory, give the parameter path=DIR and no plugin", o.plugin)
	}
	if _, registers := o.rest["path"]; registers && o.plugin == "" {
		o.plugin = registeredPlugin
	}
	return o, nil
}

func parseBool(key, value string) (bool, error) {
	b, err := strconv.ParseBool(value)
	if err != nil {
		return false, ErrInvalid.Errorf("parameter %s is %q: give true or false", key, value)
	}
	return b, nil
}

// pluginFor returns the plugin that was named, else the one that suits the source or the access.
func (o options) pluginFor(access Access, content *Content) string {
	switch {
	case o.plugin != "":
		return o.plugin
	case content != nil && !isReservedPlugin(content.Plugin):
		return content.Plugin
	case access.Block:
		return imagePlugin
	}
	return directoryPlugin
}

var errNotShared = ErrInvalid.Errorf("a multi-node access mode needs the parameter shared=true, and then means many users on the volume's one node: set it, or use a single-node mode")

// Supports returns an error that says why, if the volume cannot be used in the given way.
func (v Volume) Supports(access Access) error {
	switch {
	case access.MultiNode && !v.Shared:
		return errNotShared
	case access.Block && !v.Block:
		return ErrInvalid.Errorf("it holds files and cannot be used as raw block: ask for mount access")
	case !access.Block && v.Block:
		return ErrInvalid.Errorf("it is raw block and cannot be mounted as a filesystem: ask for block access")
	case access.Filesystem != "" && v.Filesystem != "" && access.Filesystem != v.Filesystem:
		return ErrInvalid.Errorf("its filesystem is %s, not %q: ask for %s or for no type", v.Filesystem, access.Filesystem, v.Filesystem)
	}
	return nil
}

// differences returns an ErrExists unless an existing volume is what spec asks for.
func (m *Manager) differences(rec *state.Volume, spec Spec, o options) error {
	var differ []string
	note := func(what string, differs bool) {
		if differs {
			differ = append(differ, what)
		}
	}
	// A source's plugin is not looked up again: the source may be gone by now.
	inherited := o.plugin == "" && spec.Source != Source{}
	note("plugin "+rec.Plugin, !inherited && rec.Plugin != o.pluginFor(spec.Access, nil))
	note("namespace "+strconv.Quote(rec.Namespace), rec.Namespace != o.namespace)
	note("disk "+rec.Disk, o.disk != "" && rec.Disk != o.disk)
	note("other parameters", !maps.Equal(rec.Parameters, o.rest) || rec.Shared != o.shared || rec.Volatile != o.volatile)
	note("another source", sourceOf(rec) != spec.Source || rec.FromArchive || spec.Archive != nil)
	note("another access type or filesystem", m.describe(rec).Supports(spec.Access) != nil)
	note(strconv.FormatInt(rec.Bytes, 10)+" bytes", rec.Bytes < spec.Size.Min || spec.Size.Max > 0 && rec.Bytes > spec.Size.Max)
	if differ == nil {
		return nil
	}
	return ErrExists.Errorf("it already exists, with %s: choose another name, or repeat the first request", strings.Join(differ, ", "))
}
