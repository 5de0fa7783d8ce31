package volumes

import (
	"context"
	"fmt"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/hostpath-csi/hostpath-csi/internal/copy/transfer"
	"github.com/hostpath-csi/hostpath-csi/internal/copy/tree"
	"github.com/hostpath-csi/hostpath-csi/internal/engine/live"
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
func (r *Reverts) exchange(ctx context.Context, v *live.Volume, src *transfer.Source) error {
	rec := new(*v.Record())
	d := r.disks.Named(rec.Disk)
	// A recovery of the state may have lost the intent of an earlier revert, whose stage must not be mixed into this one.
	if err := r.storage.removeStage(ctx, v); err != nil {
		return err
	}
	stage, path := stagePath(d, rec.ID), r.backings.Path(rec)
	fault.Point("revert.stage.before")
	if err := d.Write(ctx, func() error { return durable.MkdirAll(filepath.Dir(stage)) }); err != nil {
		return err
	}
	if err := r.storage.Fill(ctx, v, rec, src, stage); err != nil {
		return err
	}
	if err := durable.Sync(filepath.Dir(stage)); err != nil {
		return err
	}
	fault.Point("revert.stage.after")
	if err := exchangeStage(stage, path); err != nil {
		return err
	}
	fault.Point("revert.exchanged")
	v.Remember(*rec) // The end of the revert saves its new excess.
	return nil
}

// exchangeStage swaps new content with the storage at a volume's path, in one step.
func exchangeStage(stage, path string) error {
	flags := uint(unix.RENAME_EXCHANGE)
	if fspath.IsAbsent(path) {
		flags = unix.RENAME_NOREPLACE
	}
	if err := tree.Rename(stage, path, flags); err != nil {
		return fmt.Errorf("put the new content in place: %w", err)
	}
	return nil
}

// syncStage makes an exchange durable. Without a journal, that takes a sync of both its directories.
func syncStage(d *disk.Disk, stage string) error {
	if err := d.SyncVolumes(); err != nil {
		return err
	}
	return durable.Sync(filepath.Dir(stage))
}

// removeStage removes what a revert has left beside a built-in volume: the old content, or a part of the new. Either
// is in a snapshot too. The volume's lock is held.
func (st *Storage) removeStage(ctx context.Context, v *live.Volume) error {
	rec := v.Record()
	if !rec.Managed || rec.Intent.Kind != state.Revert {
		return nil
	}
	if _, err := v.Plugin(); err != nil {
		return err
	}
	return st.deleteStage(ctx, v, rec, state.Revert, stagePath(st.disks.Named(rec.Disk), rec.ID))
}

// deleteStage has the plugin of rec delete what an operation has left in its stage.
func (st *Storage) deleteStage(ctx context.Context, v *live.Volume, rec *state.Volume, of state.IntentKind, stage string) error {
	plugin, lack := v.Backing().Plugin(rec)
	if lack != nil {
		return volume.AsError(lack)
	}
	d := st.disks.Named(rec.Disk)
	req := st.backings.Request(rec, rec.Asked)
	if req.Path = stage; fspath.IsAbsent(filepath.Dir(req.Path)) {
		return nil
	}
	defer d.WakePurge()
	defer fault.Point(string(of) + ".unstaged")
	if err := syncStage(d, stage); err != nil {
		return err
	}
	err := st.ballast.Spend(func() error {
		return d.Write(ctx, func() error {
			if err := plugin.Delete(ctx, req); err != nil {
				return err
			}
			return os.Remove(filepath.Dir(req.Path))
		})
	})
	if err != nil {
		return fmt.Errorf("what its %s has left at %q could not be removed, which its next use will try again: %w", of, req.Path, err)
	}
	return d.SyncVolumes()
}
