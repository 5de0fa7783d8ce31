// Package image is the built-in plugin whose volumes are files, used through loop devices. Their size is
// enforced on any disk.
package image

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/hostpath-csi/hostpath-csi/internal/linux/filesystem"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/loop"
	"github.com/hostpath-csi/hostpath-csi/internal/support/version"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/hostvol/internal/builtin"
)

// sectorBytes is the unit of a loop device's size.
const sectorBytes = 512

// Plugin implements hostvol.Plugin, hostvol.Planner and hostvol.Refiller.
type Plugin struct{}

// Fingerprint fails where loop devices cannot be attached.
func (Plugin) Fingerprint(context.Context) (string, error) { return version.String(), loop.Available() }

// Plan checks the parameters, and rounds the size up to what the filesystem needs.
func (Plugin) Plan(req volume.Request) (volume.Plan, error) {
	plan := volume.Plan{Enforced: true, Managed: true, Image: true, Bytes: (req.MinBytes + sectorBytes - 1) / sectorBytes * sectorBytes}
	var err error
	if plan.Root, err = builtin.RootOf("image", req, "thin"); err != nil {
		return plan, err
	}
	if plan.Thin, err = isThin(req); err != nil {
		return plan, err
	}
	if !req.Block {
		kind, err := filesystemOf(req)
		if err != nil {
			return plan, volume.ErrInvalid.Errorf("%w", err)
		}
		if err := kind.CanMake(); err != nil && req.First {
			return plan, volume.ErrPrecondition.Errorf("%w", err)
		}
		plan.Filesystem, plan.Bytes = kind.Name, max(plan.Bytes, kind.MinBytes)
	}
	if plan.Bytes > req.MaxBytes {
		return plan, volume.ErrOutOfRange.Errorf("the least that fits %s is %d bytes, above the limit of %d: raise the limit",
			cmp.Or(plan.Filesystem, "whole sectors"), plan.Bytes, req.MaxBytes)
	}
	return plan, nil
}

func filesystemOf(req volume.Request) (filesystem.Type, error) {
	name := req.Filesystem
	for key, value := range req.Parameters {
		if value = strings.ToLower(value); builtin.IsFilesystemKey(key) && value != "" {
			if name = cmp.Or(name, value); name != value {
				return filesystem.Type{}, fmt.Errorf("parameter %s is %q, but the filesystem is to be %s: leave one of them out", key, value, name)
			}
		}
	}
	return filesystem.Lookup(cmp.Or(name, volume.DefaultFilesystem))
}

func isThin(req volume.Request) (bool, error) {
	text, given := req.Parameters["thin"]
	if !given {
		return false, nil
	}
	return volume.ParseBool("thin", text)
}

// Create makes or lengthens the file, and allocates all of it unless it is thin.
func (Plugin) Create(_ context.Context, req volume.Request) (volume.Answer, error) {
	thin, err := isThin(req)
	if err != nil {
		return volume.Answer{}, err
	}
	flags := os.O_RDWR | unix.O_NOFOLLOW
	if req.First {
		flags |= os.O_CREATE
	}
	file, err := os.OpenFile(req.Path, flags, 0o600)
	if err != nil {
		return volume.Answer{}, err
	}
	defer func() { _ = file.Close() }()
	info, err := file.Stat()
	if err != nil {
		return volume.Answer{}, err
	}
	size := info.Size()
	if size < req.HadBytes {
		return volume.Answer{}, fmt.Errorf("image %q is cut short, to %d of its %d bytes, and was left as it is: bring back a whole copy", req.Path, size, req.HadBytes)
	}
	answer := volume.Answer{Path: req.Path, Bytes: max(size, req.MinBytes)}
	switch {
	case size >= req.MinBytes && (thin || !req.First):
		return answer, nil
	case thin:
		return answer, file.Truncate(answer.Bytes)
	}
	if size == 0 {
		// Otherwise each overwrite on btrfs would take new room.
		if err := filesystem.WriteInPlace(file); err != nil {
			return volume.Answer{}, err
		}
	}
	return answer, allocate(file, size, answer.Bytes)
}

// Refill allocates the file's holes.
func (Plugin) Refill(_ context.Context, req volume.Request) error {
	file, err := os.OpenFile(req.Path, os.O_RDWR|unix.O_NOFOLLOW, 0)
	if err != nil {
		return err
	}
	defer func() { _ = file.Close() }()
	info, err := file.Stat()
	if err != nil {
		return err
	}
	if err := filesystem.FillHoles(file, info.Size()); err != nil {
		return err
	}
	return file.Sync()
}

// allocate fills a file's holes and lengthens it. The length changes last, so that a loop device never
// sees a part that a failure would take away again.
func allocate(file *os.File, from, to int64) error {
	err := filesystem.FillHoles(file, to)
	if errors.Is(err, unix.EOPNOTSUPP) {
		return volume.ErrPrecondition.Errorf("the filesystem of %q cannot allocate space ahead: use the parameter thin=true, or another disk", file.Name())
	}
	if err != nil {
		_ = file.Truncate(from) // Frees what was allocated past the end.
		return &os.PathError{Op: "allocate", Path: file.Name(), Err: err}
	}
	return file.Truncate(to)
}

// Delete removes the file.
func (Plugin) Delete(_ context.Context, req volume.Request) error { return builtin.Trash(req) }
