package engine

import (
	"cmp"
	"context"
	"errors"
	"io"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/copy/delta"
	"github.com/hostpath-csi/hostpath-csi/internal/copy/tree"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/fsquota"
	"github.com/hostpath-csi/hostpath-csi/internal/replication/ownership"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/moments"
	"github.com/hostpath-csi/hostpath-csi/internal/support/fault"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// Shipment is a delta as the primary announces it.
type Shipment struct {
	Delta
	// AsOf and Content are as in Taken.
	AsOf    time.Time      `json:"as_of"`
	Content volume.Content `json:"content"`
}

var errNoBase = volume.ErrPending.Errorf("the standby no longer has what the changes build on: try again")

// Receive applies a delta to a clone of its base, and then makes that the standby's moment in one commit. So a crash
// or a damaged stream leaves the last moment as it was. A delta to an earlier moment than the primary's last is only
// kept as a base.
func (r *Replicas) Receive(ctx context.Context, id string, theirs *state.Volume, s Shipment, stream io.Reader) error {
	isLast := s.Moment == theirs.Replica.History.Last()
	if !moments.IsValid(s.Moment) || s.Base != (ownership.Moment{}) && !moments.IsValid(s.Base) {
		return volume.ErrInvalid.Errorf("the primary has named a moment in a way that this release cannot read: run the same release on both nodes")
	}
	return r.withMoments(ctx, id, func(ctx context.Context, v *liveVolume, dir moments.Dir) error {
		if err := r.settle(ctx, v, dir); err != nil {
			return err
		}
		// accept commits what a step of the protocol leaves, and with whole, the moment too.
		accept := func(whole bool) error {
			rec := *v.Record()
			if rec.Replica.Whole {
				return volume.ErrPending.Errorf("node %q still has the copy of an earlier move: try again", r.nodeKey)
			}
			home, refusal := rec.Replica.Receive(theirs.Replica.Home)
			if refusal != nil {
				return errors.Join(volume.ErrPending.Errorf("%w: try again", refusal), r.saveHome("replica.home", v, rec, home))
			}
			if !whole {
				return nil
			}
			rec.SetHome(home)
			rec.Replica.AsOf, rec.FilesystemBytes = s.AsOf.UnixNano(), s.Content.FilesystemBytes
			rec.ChargedBytes = s.Content.ChargedBytes
			return r.saveHome("replica.receive", v, rec, home)
		}
		if err := underLock(ctx, v, func() error { return accept(false) }); err != nil {
			return err
		}
		if err := r.apply(ctx, v.Record(), dir, s.Delta, stream); err != nil || !isLast {
			return err
		}
		fault.Point("replica.applied")
		return underLock(ctx, v, func() error { return accept(true) })
	})
}

// apply makes a delta's moment whole and durable.
func (r *Replicas) apply(ctx context.Context, rec *state.Volume, dir moments.Dir, d Delta, stream io.Reader) error {
	if dir.Has(d.Moment) {
		_, err := io.Copy(io.Discard, stream)
		return err
	}
	if err := r.preparePart(ctx, rec, dir, d); err != nil {
		return err
	}
	o := delta.Options{Floor: r.disks.Named(rec.Disk).Floor(rec.ID)}
	isWhole := d.Base == ownership.Moment{}
	if isWhole {
		o.Checkpoint = func(position int64) error { return dir.Checkpoint(d.Moment, position) }
	}
	if err := delta.Apply(ctx, stream, dir.PartPath(d.Moment), o); err != nil {
		// What a full disk has stopped is not worth the room that it takes.
		if found, _ := dir.List(); found.Position == 0 || volume.IsFull(err) || errors.Is(err, tree.ErrBelowFloor) {
			return errors.Join(err, dir.DropParts())
		}
		return err
	}
	return cmp.Or(dir.Finish(d.Moment), dir.DropParts())
}

// preparePart makes what a delta is applied to. A copy of the whole begins with the standby's own moment, so that it
// takes room only for what differs.
func (r *Replicas) preparePart(ctx context.Context, rec *state.Volume, dir moments.Dir, d Delta) error {
	if d.Position > 0 {
		if found, err := dir.List(); err != nil || found.Partial != d.Moment || found.Position != d.Position {
			return cmp.Or(err, errNoBase)
		}
		return nil
	}
	if err := cmp.Or(dir.Make(), dir.DropParts()); err != nil {
		return err
	}
	part, base := dir.PartPath(d.Moment), cmp.Or(d.Base, rec.Replica.History.Last())
	switch {
	case fsquota.IsPlainOnBtrfs(dir.Path(base)): // The disk has been restored from an archive.
		if err := fsquota.Make(part, volume.MaxBytes); err != nil {
			return err
		}
		return tree.Copy(ctx, dir.Path(base), part, tree.Options{})
	case dir.Has(base):
		src, err := momentSource(rec, dir.Path(base))
		if err != nil {
			return err
		}
		return r.clone(ctx, rec, src, part)
	case d.Base != ownership.Moment{}:
		return errNoBase
	case rec.Kind == state.Image:
		return makeEmptyImage(part, isThick(rec))
	}
	return fsquota.Make(part, volume.MaxBytes)
}
