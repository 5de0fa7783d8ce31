package home

import (
	"context"
	"errors"
	"fmt"

	"github.com/hostpath-csi/hostpath-csi/internal/copy/transfer"
	"github.com/hostpath-csi/hostpath-csi/internal/engine/live"
	"github.com/hostpath-csi/hostpath-csi/internal/engine/snapshots"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/fspath"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/watchdog"
	"github.com/hostpath-csi/hostpath-csi/internal/replication/ownership"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/moments"
	"github.com/hostpath-csi/hostpath-csi/internal/support/fault"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// NeedsDemotion reports whether a standby has anything for Demote to do.
func (r *Receiver) NeedsDemotion(rec *state.Volume) bool {
	return rec.IsStandby() && (rec.Replica.Role != ownership.Standby || r.hasSpareStorage(rec) || r.hasStagedMoment(rec))
}

// hasStagedMoment reports whether a standby's image has yet to be given its last sync, as after a crash.
func (r *Receiver) hasStagedMoment(rec *state.Volume) (isStaged bool) {
	if d := r.disks.Named(rec.Disk); d != nil && d.Usable(watchdog.ShortWait) == nil {
		_, isStaged = moments.Of(d, rec.ID).Staged(rec.Replica.History.Last())
	}
	return isStaged
}

// hasSpareStorage reports whether a standby has storage beside its moment, as it has after it was the primary.
// The source of a move keeps that until the target has taken over.
func (r *Receiver) hasSpareStorage(rec *state.Volume) bool {
	d := r.disks.Named(rec.Disk)
	return rec.HasOnlyMoments() && rec.Replica.View.HasHome(r.nodeKey) && d != nil && d.Usable(watchdog.ShortWait) == nil && !fspath.IsAbsent(d.VolumePath(rec.ID))
}

// Demote makes an ordinary standby of a node that was the primary, or whose copy has diverged. What the primary's
// history lacks is kept as a snapshot first. It fails with volume.ErrInUse while the volume is still mounted here.
func (r *Receiver) Demote(ctx context.Context, id string) error {
	return r.moments.withMoments(ctx, id, r.demote)
}

func (r *Receiver) demote(ctx context.Context, v *live.Volume, dir moments.Dir) error {
	if err := r.applyStaged(ctx, v.Record(), dir); err != nil {
		return err
	}
	if v.Record().Replica.Role == ownership.Deposed {
		if err := r.captureDeposed(ctx, v, dir); err != nil {
			return err
		}
	}
	if v.Record().Replica.Role == ownership.Diverged {
		if err := underLock(ctx, v, func() error { return r.keepDiverged(ctx, v, dir) }); err != nil {
			return err
		}
	}
	if r.hasSpareStorage(v.Record()) {
		return r.retireStorage(ctx, v, dir)
	}
	return nil
}

// captureDeposed puts what a deposed primary has written into a last moment.
func (r *Receiver) captureDeposed(ctx context.Context, v *live.Volume, dir moments.Dir) error {
	if rec := v.Record(); !rec.Managed || !fspath.IsAbsent(r.backings.Path(rec)) {
		taken, err := r.moments.capture(ctx, v, dir, ownership.Deposed, CaptureOptions{Idle: true})
		if err != nil {
			return err
		}
		taken.Close()
	} else if err := underLock(ctx, v, func() error { return r.storage.CheckIdle(ctx, v) }); errors.Is(err, volume.ErrInUse) {
		return err // A workload can go on writing to an image that has been removed.
	}
	return underLock(ctx, v, func() error {
		rec := *v.Record()
		rec.Intent = state.Intent{}
		return r.records.saveHome("replica.home", v, rec, rec.Replica.Demote())
	})
}

// keepDiverged keeps a diverged copy as a snapshot. After a crash in between, it is kept once more. The lock is held.
func (r *Receiver) keepDiverged(ctx context.Context, v *live.Volume, dir moments.Dir) error {
	rec := v.Record()
	if rec.Replica.Role != ownership.Diverged {
		return nil
	}
	path := dir.Path(rec.Replica.History.Last())
	if rec.Replica.OneStream || fspath.IsAbsent(path) && r.moments.hasImageOf(rec, rec.Replica.History.Last()) {
		path = r.backings.Path(rec)
	}
	if !rec.Managed || !fspath.IsAbsent(path) { // Otherwise it has gone with a disk that was replaced.
		if err := r.keepAsDivergence(ctx, v, path); err != nil {
			return err
		}
	}
	return r.records.saveHome("replica.keep", v, *rec, rec.Replica.Keep())
}

// keepAsDivergence snapshots a volume's storage or one of its moments. Its lock is held.
func (r *Receiver) keepAsDivergence(ctx context.Context, v *live.Volume, path string) (err error) {
	rec := v.Record()
	var src *transfer.Source
	if rec.Replica.OneStream {
		if err = r.replayer.EnsureReplayed(ctx, v); err == nil {
			src, err = r.storage.Pin(v)
		}
	} else if src, err = momentSource(rec, path); err == nil {
		src.Protected = r.moments.IsTracked(rec)
	}
	if err != nil {
		return err
	}
	defer src.Close()
	name := snapshots.TimedName(rec.Name, "-diverged")
	if _, err := r.snapshotOps.Take(ctx, src, name, state.Divergence); err != nil {
		return fmt.Errorf("what a promotion has left behind could not be kept as a snapshot: %w", err)
	}
	r.log.Warn("kept writes that a promotion has left behind as a snapshot", "name", rec.Name, "id", v.WholeID(), "snapshot", name)
	return nil
}

// retireStorage removes a standby's spare storage, on the evidence that its moment holds the same. If it does not,
// because someone has written there by hand, the storage is kept as a snapshot first. A tracked image has no
// other copy, and so becomes the moment.
func (r *Receiver) retireStorage(ctx context.Context, v *live.Volume, dir moments.Dir) (err error) {
	rec := v.Record()
	path, held := r.backings.Path(rec), rec.Replica.History.Last()
	if err := underLock(ctx, v, func() error { return r.storage.CheckIdle(ctx, v) }); err != nil {
		return err
	}
	isSame := dir.Has(held)
	isOnlyCopy := !isSame && r.moments.hasImageOf(rec, held)
	if isOnlyCopy {
		isSame = r.moments.logOf(rec).IsAt(moments.Bookmark(held))
	} else if isSame {
		if isSame, err = r.moments.differ(rec).Equal(ctx, dir.Path(held), path); err != nil {
			return err
		}
	}
	unlock, err := v.Lock(ctx)
	if err != nil {
		return err
	}
	defer unlock()
	if v.Record().Phase != state.Ready {
		return live.ErrBeingDeleted
	}
	if !isSame {
		if err := r.keepAsDivergence(ctx, v, path); err != nil {
			return err
		}
	}
	d := r.disks.Named(rec.Disk)
	v.SetReplayed(false)
	defer fault.Point("replica.retired")
	if isOnlyCopy {
		return r.moments.logOf(rec).Rename(func() error { return dir.MoveIn(held, path) })
	}
	if err := d.Discard(path); err != nil {
		return err
	}
	return d.SyncVolumes()
}
