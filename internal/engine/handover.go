package engine

import (
	"cmp"
	"context"
	"errors"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"

	"github.com/hostpath-csi/hostpath-csi/internal/linux/durable"
	"github.com/hostpath-csi/hostpath-csi/internal/records"
	"github.com/hostpath-csi/hostpath-csi/internal/replication/ownership"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/moments"
	"github.com/hostpath-csi/hostpath-csi/internal/support/fault"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// HandOver gives up the right to mount a volume, for a standby that has reported holding its last moment. It fails with
// ErrInUse unless the volume has been idle since Capture took that moment. It is one commit.
func (r *Replicas) HandOver(ctx context.Context, id string, to ownership.Report) error {
	return r.locked(ctx, id, func(ctx context.Context, v *liveVolume) error {
		rec := *v.Record()
		if err := cmp.Or(volume.RefuseStandby(&rec), r.ensureAgreed(v)); err != nil {
			return err
		}
		if rec.Deleted != 0 {
			return records.ErrKept
		}
		isWhole := rec.Replica.Whole || r.momentsOf(&rec).Has(rec.Replica.History.Last())
		if r.awaitUnpinned(ctx, v) != nil || r.isMounted(&rec) || !v.isSettled() || !isWhole || rec.Intent.Kind == state.Expand || rec.Intent.Kind == state.Revert {
			return volume.ErrPrecondition.Errorf("%w, or has been since its last changes were sent", ErrInUse)
		}
		home, err := rec.Replica.HandOver(to)
		if err != nil {
			return volume.ErrPending.Errorf("%w: try again", err)
		}
		rec.SetHome(home)
		rec.Replica.AsOf, rec.Replica.Synced = time.Now().UnixNano(), nil
		if err := r.saveHome("replica.handover", v, rec, home); err != nil {
			return err
		}
		return r.store.EnsureLogged(v.Record())
	})
}

// Promote grants the right to mount a volume to this standby, without the primary's consent. TakeOver follows.
func (r *Replicas) Promote(ctx context.Context, id string, from ownership.Term) error {
	return r.withMoments(ctx, id, func(ctx context.Context, v *liveVolume, dir moments.Dir) error {
		if err := r.settle(ctx, v, dir); err != nil {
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
			case !rec.Replica.Whole && !dir.Has(home.History.Last()):
				return errCopyGone
			}
			return r.saveHome("replica.promote", v, rec, home)
		})
	})
}

// TakeOver makes this node the primary of a volume, if it has been granted that. The storage is made first, as a clone
// of the moment. After a crash before the commit, that is a leftover which equals the moment, and is made again.
func (r *Replicas) TakeOver(ctx context.Context, id string) (tookOver bool, _ error) {
	err := r.withMoments(ctx, id, func(ctx context.Context, v *liveVolume, dir moments.Dir) error {
		granted := v.Record().Replica.Home
		if !granted.IsGranted() {
			return nil
		}
		if err := r.settle(ctx, v, dir); err != nil {
			return err
		}
		return underLock(ctx, v, func() error {
			rec := *v.Record()
			home, err := rec.Replica.TakeOver()
			if err != nil || home.History.Last() != granted.History.Last() {
				return nil //nolint:nilerr // A later term has come meanwhile.
			}
			if !rec.Replica.Whole {
				if err := r.materialise(ctx, v, &rec, dir); err != nil {
					return err
				}
			}
			if rec.Deleted != 0 {
				// It has been promoted in order to be undeleted, which may be long after its time was up.
				rec.KeepUntil = time.Now().UnixNano() + max(rec.KeepUntil-rec.Deleted, int64(time.Hour))
			}
			rec.MountFailure, rec.GrowthFailure = "", "" // They were those of other content.
			if err := r.saveHome("replica.takeover", v, rec, home); err != nil {
				return err
			}
			rs := lazily(&v.replica)
			rs.settled.Store(&settledMoment{rs.uses.Load(), home.History.Last()})
			v.lastProblem.Store(nil)
			v.usage.Store(nil)
			tookOver = true
			return nil
		})
	})
	if err == nil && tookOver {
		_ = r.locked(ctx, id, func(ctx context.Context, v *liveVolume) error { // Without the room, the volume's health says so.
			r.volumeOps.reallocate(ctx, v)
			return nil
		})
	}
	return tookOver, err
}

// materialise gives a standby storage that holds its moment. Its lock is held, and the caller saves rec afterwards.
func (r *Replicas) materialise(ctx context.Context, v *liveVolume, rec *state.Volume, dir moments.Dir) error {
	held := rec.Replica.History.Last()
	if !dir.Has(held) {
		return errCopyGone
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
		err = r.fillStage(ctx, v, rec, src, stage)
	} else if err = r.clone(ctx, rec, src, stage); err == nil {
		err = lengthen(stage, max(rec.Bytes, src.Content.Bytes))
	}
	if err != nil {
		return errors.Join(err, dir.DropParts())
	}
	path := r.backings.Path(rec)
	if err := unix.Renameat2(unix.AT_FDCWD, stage, unix.AT_FDCWD, path, unix.RENAME_NOREPLACE); err != nil {
		return &os.PathError{Op: "put its copy at", Path: path, Err: err}
	}
	defer fault.Point("replica.materialised")
	return cmp.Or(r.disks.Named(rec.Disk).SyncVolumes(), durable.Sync(filepath.Dir(stage)))
}
