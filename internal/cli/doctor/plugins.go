package doctor

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/hostpath-csi/hostpath-csi/internal/api/admin/adminpb"
	"github.com/hostpath-csi/hostpath-csi/internal/api/wire"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/builtins"
	"github.com/hostpath-csi/hostpath-csi/pkg/hostvol/executable"
)

// plugins reports those that a running driver lists.
func (r *Report) plugins(plugins []*wire.Plugin, volumes []*adminpb.Volume) {
	for _, plugin := range plugins {
		used := slices.ContainsFunc(volumes, func(v *adminpb.Volume) bool { return v.GetPlugin() == plugin.GetName() })
		switch check := "plugin " + plugin.GetName(); {
		case plugin.GetError() == "":
			r.addf(OK, check, "version %s", plugin.GetVersion())
		case !plugin.GetBuiltin():
			r.brokenExecutable(check, plugin.GetError())
		case used:
			r.addf(Fail, check, "%s", plugin.GetError())
		default:
			r.addf(Note, check, "%s", plugin.GetError())
		}
	}
}

// executables fingerprints what is in the plugin directory and not listed. A driver leaves out a plugin
// that has never been healthy, which is just the one that its author is looking for.
func (r *Report) executables(ctx context.Context, dir string, listed []*wire.Plugin) {
	entries, err := os.ReadDir(dir)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		r.addf(Fail, "plugins", "%v: make --plugin-dir a directory that the driver can read", err)
	}
	catalog := executable.NewCatalog(executable.Config{Dir: dir})
	for _, entry := range entries {
		name, check := entry.Name(), "plugin "+entry.Name()
		if err := builtins.CheckExecutableName(name); err != nil && !entry.IsDir() {
			r.addf(Fail, check, "%s is never run: %v", filepath.Join(dir, name), err)
			continue
		}
		if entry.IsDir() || strings.HasPrefix(name, ".") || slices.ContainsFunc(listed, func(p *wire.Plugin) bool { return p.GetName() == name }) {
			continue
		}
		plugin, err := catalog.Lookup(name)
		if err != nil {
			r.addf(Note, check, "not used: %v", err)
			continue
		}
		version, err := plugin.Fingerprint(ctx)
		switch {
		case err != nil:
			r.brokenExecutable(check, err.Error())
		case listed != nil:
			r.addf(Note, check, "version %s works, but the driver does not list it yet: send the driver SIGHUP", version)
		default:
			r.addf(OK, check, "version %s", version)
		}
	}
}

func (r *Report) brokenExecutable(check, cause string) {
	r.addf(Fail, check, "%s\nmend or replace it, try it with `hostpath-csi plugin check`, and send a running driver SIGHUP", cause)
}
