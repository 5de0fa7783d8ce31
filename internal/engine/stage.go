package engine

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/hostpath-csi/hostpath-csi/internal/copy/transfer"
	"github.com/hostpath-csi/hostpath-csi/internal/copy/tree"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/durable"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/fspath"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/disk"
	"github.com/hostpath-csi/hostpath-csi/internal/support/fault"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// The stage of a built-in volume's revert is volumes/ID.revert/ID. It has the volume's own name, from which a project
// quota's number follows.

func stagePath(d *disk.Disk, id string) string { return d.VolumePath(id) + ".revert/" + id }

// exchange makes a snapshot's content in a built-in volume's stage, and then exchanges the two.
func (r *Reverts) exchange(ctx context.Context, v *liveVolume, src *transfer.Source) error {
	rec := new(*v.Record())
	d := r.disks.Named(rec.Disk)
	// A recovery of the state may have lost the intent of an earlier revert, whose stage must not be mixed into this one.
	if err := r.removeStage(ctx, v); err != nil {
		return err
	}
	stage, path := stagePath(d, rec.ID), r.backings.Path(rec)
	fault.Point("revert.stage.before")
	if err := d.Write(ctx, func() error { return durable.MkdirAll(filepath.Dir(stage)) }); err != nil {
		return err
	}
	if err := r.fillStage(ctx, v, rec, src, stage); err != nil {
		return err
	}
	if err := durable.Sync(filepath.Dir(stage)); err != nil {
		return err
	}
	fault.Point("revert.stage.after")
	flags := uint(unix.RENAME_EXCHANGE)
	if fspath.IsAbsent(path) {
		flags = unix.RENAME_NOREPLACE
	} else if rec.Kind == state.Directory {
		tree.Unlock(path) // The kernel moves no directory that a workload has made immutable.
	}
	if err := unix.Renameat2(unix.AT_FDCWD, stage, unix.AT_FDCWD, path, flags); err != nil {
		return &os.PathError{Op: "exchange the new content with", Path: path, Err: err}
	}
	fault.Point("revert.exchanged")
	v.Remember(*rec) // The end of the revert saves its new excess.
	return nil
}

// fillStage makes durable storage of the volume's size, on the disk of rec. A thick image gets its room only once the old one has gone.
// It sets the ExcessBytes of rec, which the caller is to save.
func (p *parts) fillStage(ctx context.Context, v *liveVolume, rec *state.Volume, src *transfer.Source, stage string) error {
	d := p.disks.Named(rec.Disk)
	floor := d.Floor(rec.ID)
	if d.CanShare(src.Storage.Path) {
		floor = nil // The copy takes no room, and so may be made on a disk that is down to its reserve.
	}
	if rec.Kind == state.Image {
		if err := p.copier.CopyImage(ctx, src, stage, floor); err != nil {
			return err
		}
		return lengthen(stage, max(rec.Bytes, src.Content.Bytes))
	}
	plugin, err := pluginOf(v)
	if err != nil {
		return err
	}
	err = errors.ErrUnsupported
	if cloner, ok := plugin.(volume.Cloner); ok {
		err = cloner.Clone(ctx, src.Storage.Path, stage)
	}
	cloned := err == nil
	if !cloned && !errors.Is(err, errors.ErrUnsupported) {
		return err
	}
	req := p.backings.Request(rec, rec.Asked)
	req.Path, req.First, req.HadBytes = stage, true, 0
	if _, err := v.backing.Create(ctx, plugin, rec, req); err != nil {
		return err
	}
	var fill func() error
	if !cloned {
		fill = func() error { return p.copier.CopyTree(ctx, src, stage, tree.Options{Floor: floor}) }
	}
	if err := p.fillQuota(ctx, v, rec, req, src, fill); err != nil {
		return err
	}
	return durable.SyncFilesystem(stage)
}

// lengthen gives an image its volume's size, durably.
func lengthen(image string, bytes int64) error {
	return cmp.Or(os.Truncate(image, bytes), durable.Sync(image))
}

// removeStage removes what a revert has left beside a built-in volume: the old content, or a part of the new. Either
// is in a snapshot too. The volume's lock is held.
func (p *parts) removeStage(ctx context.Context, v *liveVolume) error {
	rec := v.Record()
	if !rec.Managed || rec.Intent.Kind != state.Revert {
		return nil
	}
	plugin, err := pluginOf(v)
	if err != nil {
		return err
	}
	d := p.disks.Named(rec.Disk)
	req := p.backings.Request(rec, rec.Asked)
	if req.Path = stagePath(d, rec.ID); fspath.IsAbsent(filepath.Dir(req.Path)) {
		return nil
	}
	defer d.WakePurge()
	defer fault.Point("revert.unstaged")
	// The exchange must be durable first. Without a journal, that takes a sync of both its directories.
	if err := cmp.Or(d.SyncVolumes(), durable.Sync(filepath.Dir(req.Path))); err != nil {
		return err
	}
	err = p.ballast.Spend(func() error {
		return d.Write(ctx, func() error { return cmp.Or(plugin.Delete(ctx, req), os.Remove(filepath.Dir(req.Path))) })
	})
	if err != nil {
		return fmt.Errorf("what its revert has left at %q could not be removed, which its next use will try again: %w", req.Path, err)
	}
	return d.SyncVolumes()
}
