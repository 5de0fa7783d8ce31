// Package registered is the plugin behind the parameter path=DIR, which makes a volume of a directory
// that already exists and never changes or removes it.
package registered

import (
	"context"
	"maps"
	"os"
	"path/filepath"
	"slices"

	"github.com/hostpath-csi/hostpath-csi/internal/linux/fspath"
	"github.com/hostpath-csi/hostpath-csi/internal/support/version"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/hostvol/internal/builtin"
)

// Plugin implements hostvol.Plugin and hostvol.Planner.
type Plugin struct {
	// Roots are the directories under which others may be registered.
	Roots []string
}

// Fingerprint always succeeds.
func (Plugin) Fingerprint(context.Context) (string, error) { return version.String(), nil }

// Plan checks the parameters and the directory.
func (p Plugin) Plan(req volume.Request) (volume.Plan, error) {
	plan := volume.Plan{Bytes: req.MinBytes, Borrowed: true}
	for _, key := range slices.Sorted(maps.Keys(req.Parameters)) {
		if key != "path" && !builtin.IsFilesystemKey(key) && !volume.IsSettingKey(key) {
			return plan, volume.ErrInvalid.Errorf("a registered directory has no parameter %q: it takes only path, beside the driver's namespace, shared, volatile, snapshot-schedule and backup-schedule", key)
		}
	}
	if req.Block {
		return plan, volume.ErrInvalid.Errorf("a registered directory cannot be used as raw block: ask for mount access")
	}
	_, err := p.find(req.Parameters["path"])
	return plan, err
}

// Create answers with the directory.
func (p Plugin) Create(_ context.Context, req volume.Request) (volume.Answer, error) {
	dir, err := p.find(req.Parameters["path"])
	return volume.Answer{Path: dir}, err
}

// Delete leaves the directory as it is.
func (Plugin) Delete(context.Context, volume.Request) error { return nil }

// find returns the real path of a directory that may be registered.
func (p Plugin) find(path string) (string, error) {
	if !filepath.IsAbs(path) {
		return "", volume.ErrInvalid.Errorf("parameter path is %q: give an absolute path", path)
	}
	dir, err := filepath.EvalSymlinks(path)
	// What lies outside the roots gets the one answer, so that it cannot be probed for.
	if err != nil && p.allows(filepath.Clean(path)) {
		return "", volume.ErrInvalid.Errorf("directory %q cannot be found (%w): make it first", path, err)
	}
	if err != nil || !p.allows(dir) {
		return "", volume.ErrInvalid.Errorf("path %q is not under a directory that may be registered from: start the driver with --allow-path for one above it", path)
	}
	if info, err := os.Stat(dir); err != nil || !info.IsDir() {
		return "", volume.ErrInvalid.Errorf("path %q is not a directory: only directories can be registered", path)
	}
	return dir, nil
}

func (p Plugin) allows(path string) bool {
	return slices.ContainsFunc(p.Roots, func(root string) bool { return fspath.Within(path, fspath.Resolve(root)) })
}
