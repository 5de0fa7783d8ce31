package home

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"

	"github.com/hostpath-csi/hostpath-csi/internal/copy/tree"
	"github.com/hostpath-csi/hostpath-csi/internal/engine/live"
	"github.com/hostpath-csi/hostpath-csi/internal/engine/volumes"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/durable"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/fspath"
	"github.com/hostpath-csi/hostpath-csi/internal/replication/ownership"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/moments"
	"github.com/hostpath-csi/hostpath-csi/internal/support/fault"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// Promote grants the right to mount a volume to this standby, without the primary's consent. TakeOver follows.
func (r *Receiver) Promote(ctx context.Context, id string, from ownership.Term) error {
	return r.moments.withMoments(ctx, id, func(ctx context.Context, v *live.Volume, dir moments.Dir) error {
		if err := r.demote(ctx, v, dir); err != nil {
			return err
		}
		if err := r.checkCopy(v.Record(), dir); err != nil {
			return err
		}
		return underLock(ctx, v, func() error {
			rec := *v.Record()
			home, err := rec.Replica.Promote()
			switch {
			case rec.Replica.View.Term != from:
				return volume.ErrPending.Errorf("its primary has changed meanwhile: try again")
			case err != nil:
				return volume.ErrPending.Errorf("%w: try again", err)
			case !rec.Replica.OneStream && !r.moments.hasImageOf(&rec, home.History.Last()):
				return errCopyGone
			}
			return r.records.saveHome("replica.promote", v, rec, home)
		})
	})
}

// checkCopy precedes a promotion. An image that is cut short no longer counts as a copy, so that another home's is
// preferred. One whose file has only been touched, as by a move to a new disk, may be the last sound copy.
func (r *Receiver) checkCopy(rec *state.Volume, dir moments.Dir) error {
	last := rec.Replica.History.Last()
	length, err := fspath.Size(dir.Path(last))
	switch {
	case err != nil || rec.Kind != state.Image:
	case length < rec.Replica.Length:
		return errors.Join(volume.ErrPrecondition.Errorf("this node's copy of it is cut short, to %d of its %d bytes: promote another home, or restore a snapshot or a backup", length, rec.Replica.Length), dir.Spoil(last))
	case r.moments.IsTracked(rec) && r.moments.offered(rec) != last:
		r.log.Warn("the file of a standby's copy has been changed or replaced since its last sync, so check its data", "name", rec.Name, "id", rec.ID)
	}
	return nil
}

// TakeOver makes this node the primary of a volume, if it has been granted that. The storage is made first, as a clone
// of the moment. After a crash before the commit, that is a leftover which equals the moment, and is made again.
func (r *Receiver) TakeOver(ctx context.Context, id string) (tookOver bool, _ error) {
	err := r.moments.withMoments(ctx, id, func(ctx context.Context, v *live.Volume, dir moments.Dir) error {
		granted := v.Record().Replica.Home
		if !granted.IsGranted() {
			return nil
		}
		if err := r.demote(ctx, v, dir); err != nil {
			return err
		}
		return underLock(ctx, v, func() error {
			rec := *v.Record()
			home, err := rec.Replica.TakeOver()
			if err != nil || home.History.Last() != granted.History.Last() {
				return nil //nolint:nilerr // A later term has come meanwhile.
			}
			if !rec.Replica.OneStream {
				if err := r.materialise(ctx, v, &rec, dir); err != nil {
					return err
				}
			}
			if rec.Deleted != 0 {
				// It has been promoted in order to be undeleted, which may be long after its time was up.
				rec.KeepUntil = time.Now().UnixNano() + max(rec.KeepUntil-rec.Deleted, int64(time.Hour))
			}
			// This node has not seen the other standbys' syncs. Until one has replied, it may have any of these moments.
			r.moments.Hold(&rec, home.View.Others(home.Node), moments.WithBookmarks(dir.Finished(), r.moments.logOf(&rec).Names()))
			rec.MountFailure, rec.GrowthFailure = "", "" // They were those of other content.
			if err := r.records.saveHome("replica.takeover", v, rec, home); err != nil {
				return err
			}
			stateOf(v).unchanged.Store(&unchangedSince{v.Uses(), home.History.Last()})
			v.NoteReplaced()
			r.storage.AllocateNew(context.WithoutCancel(ctx), v)
			tookOver = true
			return nil
		})
	})
	return tookOver, err
}

// materialise gives a standby storage that holds its moment. Its lock is held, and the caller saves rec afterwards.
func (r *Receiver) materialise(ctx context.Context, v *live.Volume, rec *state.Volume, dir moments.Dir) error {
	held := rec.Replica.History.Last()
	if !dir.Has(held) {
		return errCopyGone
	} else if r.moments.IsTracked(rec) {
		return r.moveOut(rec, dir)
	}
	src, err := momentSource(rec, dir.Path(held))
	if err != nil {
		return err
	}
	stage := dir.PartPath(held)
	if err := dir.DropParts(); err != nil {
		return err
	}
	if rec.Kind != state.Image {
		err = r.storage.Fill(ctx, v, rec, src, stage)
	} else if err = r.moments.clone(ctx, rec, src, stage); err == nil {
		err = volumes.Lengthen(stage, max(rec.Bytes, src.Content.Bytes))
	}
	if err != nil {
		return errors.Join(err, dir.DropParts())
	}
	path := r.backings.Path(rec)
	if err := tree.Rename(stage, path, unix.RENAME_NOREPLACE); err != nil {
		return fmt.Errorf("put its copy in place: %w", err)
	}
	defer fault.Point("replica.materialised")
	if err := r.disks.Named(rec.Disk).SyncVolumes(); err != nil {
		return err
	}
	return durable.Sync(filepath.Dir(stage))
}
