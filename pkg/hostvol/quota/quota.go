// Package quota is the built-in plugin whose volumes are directories that the filesystem itself limits:
// btrfs subvolumes, or XFS and ext4 projects.
package quota

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"github.com/hostpath-csi/hostpath-csi/internal/copy/tree"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/fsquota"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/watchdog"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/pool"
	"github.com/hostpath-csi/hostpath-csi/internal/support/version"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/hostvol/internal/builtin"
)

// leastBytes leaves room for a directory's own metadata, which counts against its limit.
const leastBytes = volume.MiB

// Plugin makes quota volumes.
type Plugin struct{ volumeDirs []string }

var _ interface {
	volume.Plugin
	volume.Planner
	volume.Meter
	volume.Repairer
} = (*Plugin)(nil)

// New returns the plugin for a node whose disks keep their volumes in these directories.
func New(volumeDirs []string) *Plugin { return &Plugin{volumeDirs: slices.Clone(volumeDirs)} }

// Fingerprint succeeds if any disk can enforce a limit. Being called regularly, it also sees to it that
// btrfs keeps counting.
func (p *Plugin) Fingerprint(context.Context) (string, error) {
	var errs []error
	for _, dir := range p.volumeDirs {
		// A disk that hangs must not make the plugin unusable on the others.
		err, hung := watchdog.Ask(watchdog.For(dir), watchdog.ShortWait, func() error {
			if _, err := fsquota.Probe(dir); err != nil {
				return err
			}
			return fsquota.Recount(dir)
		})
		if hung != nil {
			err = fmt.Errorf("%s %w", dir, hung)
		}
		errs = append(errs, err)
	}
	if slices.Contains(errs, nil) {
		return version.String(), nil
	}
	return "", cmp.Or(errors.Join(errs...), errors.New("there is no disk: add one with --disk"))
}

// Plan refuses a request that the disk could not hold to its size.
func (*Plugin) Plan(req volume.Request) (volume.Plan, error) {
	root, err := builtin.RootOf("quota", req)
	if err != nil {
		return volume.Plan{}, err
	}
	if req.Block {
		return volume.Plan{}, volume.ErrInvalid.Errorf("plugin quota makes directories: use plugin=image for block access")
	}
	bytes, err := size(req)
	if err != nil {
		return volume.Plan{}, err
	}
	// A volume that exists can grow under simple quotas too.
	if _, err := fsquota.Probe(req.VolumesDir); err != nil && (req.First || !errors.Is(err, fsquota.ErrSimple)) {
		if p, isPool := pool.At(filepath.Dir(req.VolumesDir)); isPool {
			err = fmt.Errorf("pool %q has no quotas: use the plugin image there, or another disk", p.Name)
		}
		return volume.Plan{}, volume.ErrPrecondition.Errorf("%w", err)
	}
	return volume.Plan{Bytes: bytes, Enforced: true, Managed: true, Root: root}, nil
}

func size(req volume.Request) (int64, error) {
	bytes := max(cmp.Or(req.MinBytes, min(volume.DefaultBytes, cmp.Or(req.MaxBytes, volume.DefaultBytes))), leastBytes)
	if req.MaxBytes != 0 && bytes > req.MaxBytes {
		return 0, volume.ErrOutOfRange.Errorf("this quota volume needs %d bytes, but at most %d are allowed: raise the limit", bytes, req.MaxBytes)
	}
	return bytes, nil
}

// Create makes the directory during the first creation. Later it only raises or restores the limit.
func (*Plugin) Create(_ context.Context, req volume.Request) (volume.Answer, error) {
	bytes, err := size(req)
	if err != nil {
		return volume.Answer{}, err
	}
	if req.First {
		err = fsquota.Make(req.Path, bytes+req.ExcessBytes)
	} else if _, err = os.Lstat(req.Path); err == nil { // lost data matters more than quotas that are off
		err = fsquota.Raise(req.Path, bytes+req.ExcessBytes)
	}
	if err != nil {
		return volume.Answer{}, err
	}
	return volume.Answer{Path: req.Path, Bytes: bytes}, nil
}

// Delete takes the same time whatever the volume holds: btrfs or the trash frees the space afterwards.
func (*Plugin) Delete(_ context.Context, req volume.Request) error {
	if err := dropSpare(req); err != nil {
		return err
	}
	if req.TrashIsPurged && fsquota.IsSubvolume(req.Path) {
		return builtin.Trash(req)
	}
	if err := release(req.Path); err != nil {
		return err
	}
	return builtin.Trash(req)
}

// release frees a directory's limit, even if a workload has made the directory immutable.
func release(path string) error {
	if fsquota.Release(path) == nil {
		return nil
	}
	tree.Unlock(path)
	return fsquota.Release(path)
}

// Usage returns the filesystem's own count.
func (*Plugin) Usage(req volume.Request) (volume.Usage, error) {
	usage, err := fsquota.Measure(req.Path)
	return volume.Usage{
		TotalBytes:      usage.LimitBytes,
		UsedBytes:       usage.UsedBytes,
		AvailableBytes:  usage.AvailableBytes,
		TotalInodes:     usage.UsedInodes + usage.FreeInodes,
		UsedInodes:      usage.UsedInodes,
		AvailableInodes: usage.FreeInodes,
	}, err
}
