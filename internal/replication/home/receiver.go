package home

import (
	"cmp"
	"context"
	"errors"
	"io"
	"time"

	"github.com/hashicorp/go-hclog"

	"github.com/hostpath-csi/hostpath-csi/internal/copy/delta"
	"github.com/hostpath-csi/hostpath-csi/internal/copy/tree"
	"github.com/hostpath-csi/hostpath-csi/internal/engine/live"
	"github.com/hostpath-csi/hostpath-csi/internal/engine/snapshots"
	"github.com/hostpath-csi/hostpath-csi/internal/engine/volumes"
	"github.com/hostpath-csi/hostpath-csi/internal/replication/ownership"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/backing"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/disk"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/moments"
	"github.com/hostpath-csi/hostpath-csi/internal/support/fault"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// Receiver is the standby's side of a sync, of a handover and of a promotion.
type Receiver struct {
	nodeKey     string
	log         hclog.Logger
	disks       *disk.Set
	backings    *backing.Node
	snapshotOps *snapshots.Snapshots
	storage     *volumes.Storage
	replayer    *volumes.Replayer
	records     *Records
	moments     *Moments
}

// Shipment is a delta as the primary announces it.
type Shipment struct {
	Delta
	// These are as in Captured.
	AsOf    time.Time      `json:"as_of"`
	Content volume.Content `json:"content"`
}

var errNoBase = volume.ErrPending.Errorf("the standby no longer has what the changes build on: try again")

// Receive applies a delta to a clone of its base, or stages it, and then makes that the standby's moment in one commit. So a crash
// or a damaged stream leaves the last moment as it was. A delta to an earlier moment than the primary's last is only
// kept as a base.
func (r *Receiver) Receive(ctx context.Context, id string, theirs *state.Volume, s Shipment, stream io.Reader) error {
	isLast := s.Moment == theirs.Replica.History.Last()
	if !moments.IsValid(s.Moment) || s.Base != (ownership.Moment{}) && !moments.IsValid(s.Base) {
		return volume.ErrInvalid.Errorf("the primary has named a moment in a way that this release cannot read: run the same release on both nodes")
	}
	return r.moments.withMoments(ctx, id, func(ctx context.Context, v *live.Volume, dir moments.Dir) error {
		if err := r.demote(ctx, v, dir); err != nil {
			return err
		}
		// accept checks that this standby may take the primary's moment. With isApplied, it also commits that moment.
		accept := func(isApplied bool) error {
			rec := *v.Record()
			if rec.Replica.OneStream {
				return volume.ErrPending.Errorf("node %q still has the copy of an earlier move: try again", r.nodeKey)
			}
			home, refusal := rec.Replica.Receive(theirs.Replica.Home)
			// A draft replaces nothing, and may come before the primary has a moment that could.
			if moments.IsDraft(s.Moment) && (errors.Is(refusal, ownership.ErrNoCopy) || errors.Is(refusal, ownership.ErrStale)) {
				refusal = nil
			}
			if refusal != nil {
				return errors.Join(volume.ErrPending.Errorf("%w: try again", refusal), r.records.saveHome("replica.home", v, rec, home))
			}
			if !isApplied {
				return nil
			}
			rec.SetHome(home)
			rec.Replica.AsOf, rec.FilesystemBytes = s.AsOf.UnixNano(), s.Content.FilesystemBytes
			rec.ChargedBytes, rec.Replica.Length = s.Content.ChargedBytes, s.Content.Bytes
			return r.records.saveHome("replica.receive", v, rec, home)
		}
		if err := underLock(ctx, v, func() error { return accept(false) }); err != nil {
			return err
		}
		if err := r.apply(ctx, v.Record(), dir, s.Delta, stream); err != nil || !isLast {
			return err
		}
		fault.Point("replica.applied")
		if err := underLock(ctx, v, func() error { return accept(true) }); err != nil {
			return err
		}
		if rec := v.Record(); s.Base == (ownership.Moment{}) && r.moments.IsTracked(rec) {
			_ = r.moments.logAt(rec, dir.Path(s.Moment)).Mark(moments.Bookmark(s.Moment)) // Otherwise the next sync compares checksums.
		}
		return r.applyStaged(ctx, v.Record(), dir)
	})
}

// apply makes a delta's moment whole and durable.
func (r *Receiver) apply(ctx context.Context, rec *state.Volume, dir moments.Dir, d Delta, stream io.Reader) error {
	if dir.Has(d.Moment) {
		_, err := io.Copy(io.Discard, stream)
		return err
	}
	if d.Base != (ownership.Moment{}) && r.moments.IsTracked(rec) {
		return r.stage(ctx, rec, dir, d, stream)
	}
	if err := r.preparePart(ctx, rec, dir, d); err != nil {
		return err
	}
	o := delta.Options{Floor: r.disks.Named(rec.Disk).Floor(rec.ID)}
	isFullCopy := d.Base == ownership.Moment{}
	if isFullCopy {
		o.Checkpoint = func(position int64) error { return dir.Checkpoint(d.Moment, position) }
	}
	if err := r.moments.differ(rec).Receive(ctx, stream, dir.PartPath(d.Moment), o); err != nil {
		// The part is kept only if the copy can resume from a checkpoint, and the disk is not short of room.
		if found, _ := dir.List(); found.Position == 0 || volume.IsFull(err) || errors.Is(err, tree.ErrBelowFloor) {
			return errors.Join(err, dir.DropParts())
		}
		return err
	}
	err := dir.Finish(d.Moment)
	return errors.Join(err, dir.DropParts()) // A part that has not become the moment is not worth its room.
}

// preparePart makes the part: the unfinished clone that a delta is applied to. A full copy begins with a clone of the
// standby's own moment, if there is one, so that the copy takes room only for what differs.
func (r *Receiver) preparePart(ctx context.Context, rec *state.Volume, dir moments.Dir, d Delta) error {
	if d.Position > 0 {
		if found, err := dir.List(); err != nil || found.Partial != d.Moment || found.Position != d.Position {
			return cmp.Or(err, errNoBase)
		}
		return nil
	}
	if err := dir.Make(); err != nil {
		return err
	}
	if err := dir.DropParts(); err != nil {
		return err
	}
	var from string
	if base := cmp.Or(d.Base, rec.Replica.History.Last()); dir.Has(base) {
		from = dir.Path(base)
	} else if d.Base != (ownership.Moment{}) {
		return errNoBase
	}
	return r.moments.cloneOrMakeEmpty(ctx, rec, from, dir.PartPath(d.Moment))
}
