package quota

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/hostpath-csi/hostpath-csi/internal/copy/tree"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/durable"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/fspath"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/fsquota"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/holders"
	"github.com/hostpath-csi/hostpath-csi/internal/support/fault"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/hostvol/internal/builtin"
)

// Repair makes a subvolume again of a volume that has become a plain directory on btrfs. The files are copied into a
// new subvolume beside it, which shares their blocks, and the two are exchanged in one step. So the volume is whole
// after any crash, and what then lies beside it is half a copy or the old directory.
func (*Plugin) Repair(ctx context.Context, req volume.Request) error {
	if err := dropSpare(req); err != nil || !fsquota.IsPlainOnBtrfs(req.Path) {
		return err
	}
	if _, err := fsquota.Probe(req.VolumesDir); err != nil {
		return err
	}
	scan, err := holders.All()
	if err != nil {
		return err
	}
	if holder := scan.OfDirectory(req.Path); holder != nil {
		return fmt.Errorf("it is a plain directory, which btrfs cannot limit, and it is %s: stop its workload, and the next mount makes it a subvolume again", holder)
	}
	if err := exchangeForSubvolume(ctx, req.Path, req.HadBytes+req.ExcessBytes); err != nil {
		return errors.Join(fmt.Errorf("make a subvolume of its plain directory: %w", err), dropSpare(req))
	}
	return dropSpare(req)
}

func sparePath(path string) string { return path + ".subvolume" }

func exchangeForSubvolume(ctx context.Context, path string, limit int64) error {
	spare := sparePath(path)
	if err := fsquota.Make(spare, volume.MaxBytes); err != nil { // No file may be left out for the limit.
		return err
	}
	if err := tree.Copy(ctx, path, spare, tree.Options{}); err != nil {
		return err
	}
	if err := durable.SyncFilesystem(spare); err != nil {
		return err
	}
	if err := fsquota.Make(spare, limit); err != nil {
		return err
	}
	fault.Point("quota.copied")
	defer fault.Point("quota.exchanged")
	return tree.Rename(spare, path, unix.RENAME_EXCHANGE)
}

// dropSpare removes what a repair has left beside a volume, but never while the volume itself is missing.
func dropSpare(req volume.Request) error {
	if fspath.IsAbsent(sparePath(req.Path)) || fspath.IsAbsent(req.Path) {
		return nil
	}
	// The exchange must be durable before the old directory goes.
	if err := durable.SyncFilesystem(filepath.Dir(req.Path)); err != nil {
		return err
	}
	req.Path = sparePath(req.Path)
	return builtin.Trash(req)
}
