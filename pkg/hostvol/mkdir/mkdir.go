// Package mkdir is the built-in plugin whose volumes are plain directories, with advisory sizes.
package mkdir

import (
	"context"
	"errors"
	"io/fs"
	"os"

	"github.com/hostpath-csi/hostpath-csi/internal/support/version"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/hostvol/internal/builtin"
)

// Plugin implements hostvol.Plugin and hostvol.Planner.
type Plugin struct{}

// Fingerprint always succeeds.
func (Plugin) Fingerprint(context.Context) (string, error) { return version.String(), nil }

// Plan checks the parameters.
func (Plugin) Plan(req volume.Request) (volume.Plan, error) {
	if req.Block {
		return volume.Plan{}, volume.ErrInvalid.Errorf("plugin mkdir makes directories, which cannot be used as raw block: use the plugin image")
	}
	root, err := builtin.RootOf("mkdir", req)
	return volume.Plan{Bytes: req.MinBytes, Managed: true, Bare: true, Root: root}, err
}

// Create makes the directory the first time, and later only looks for it.
func (Plugin) Create(_ context.Context, req volume.Request) (volume.Answer, error) {
	answer := volume.Answer{Path: req.Path}
	if !req.First {
		_, err := os.Lstat(req.Path)
		return answer, err
	}
	if err := os.Mkdir(req.Path, 0o700); !errors.Is(err, fs.ErrExist) {
		return answer, err
	}
	return answer, nil
}

// Delete removes the directory.
func (Plugin) Delete(_ context.Context, req volume.Request) error { return builtin.Trash(req) }
