package volume

import (
	"errors"
	"slices"
	"testing"
)

func FuzzAParameterIsTheDriversOrThePlugins(f *testing.F) {
	for _, key := range []string{"plugin", "path", "shared", "namespace", "mode", ""} {
		f.Add(key, "true")
		f.Add(key, "static")
	}
	f.Fuzz(func(t *testing.T, key, value string) {
		o, err := ParseOptions(map[string]string{key: value})
		if err != nil {
			if !errors.Is(err, ErrInvalid) {
				t.Errorf("%q=%q gave %v, which is not ErrInvalid", key, value, err)
			}
			return
		}
		drivers := slices.Contains([]string{"plugin", "namespace", "disk", "shared", "volatile"}, key)
		if got, passed := o.Rest[key]; passed == drivers || passed && got != value || o.Namespace == "" || o.Plugin == StaticName {
			t.Errorf("%q=%q gave %+v", key, value, o)
		}
	})
}

func TestWhichPluginAVolumeGets(t *testing.T) {
	for name, c := range map[string]struct {
		parameters map[string]string
		access     Access
		source     *Content
		want       string
	}{
		"nothing is said":             {want: "mkdir"},
		"raw block":                   {access: Access{Block: true}, want: "image"},
		"a path":                      {parameters: map[string]string{"path": "/srv"}, want: RegisteredName},
		"a path for a named plugin":   {parameters: map[string]string{"path": "/srv", "plugin": "nfs"}, want: "nfs"},
		"a copy":                      {source: &Content{Plugin: "lvm"}, want: "lvm"},
		"a copy into another plugin":  {parameters: map[string]string{"plugin": "quota"}, source: &Content{Plugin: "lvm"}, want: "quota"},
		"a copy of a static volume":   {source: &Content{Plugin: StaticName}, want: "mkdir"},
		"a copy of a registered path": {source: &Content{Plugin: RegisteredName}, want: "mkdir"},
	} {
		if o, err := ParseOptions(c.parameters); err != nil || o.PluginFor(c.access, c.source) != c.want {
			t.Errorf("%s: got %q (%v), want %q", name, o.PluginFor(c.access, c.source), err, c.want)
		}
	}
}
