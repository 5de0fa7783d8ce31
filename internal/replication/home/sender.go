package home

import (
	"context"
	"errors"
	"io"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/copy/blocks"
	"github.com/hostpath-csi/hostpath-csi/internal/copy/tree"
	"github.com/hostpath-csi/hostpath-csi/internal/engine/live"
	"github.com/hostpath-csi/hostpath-csi/internal/engine/views"
	"github.com/hostpath-csi/hostpath-csi/internal/engine/volumes"
	"github.com/hostpath-csi/hostpath-csi/internal/records"
	"github.com/hostpath-csi/hostpath-csi/internal/replication/ownership"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/moments"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// Sender is the primary's side of a sync and of a handover.
type Sender struct {
	store   *records.Store
	volumes *live.Volumes
	sources *volumes.Sources
	views   *views.Views
	records *Records
	moments *Moments
}

// Capture has the primary take a moment of a volume, unless its last one still has all that was written.
func (s *Sender) Capture(ctx context.Context, id string, o CaptureOptions) (taken Captured, err error) {
	err = s.moments.withMoments(ctx, id, func(ctx context.Context, v *live.Volume, dir moments.Dir) (err error) {
		taken, err = s.moments.capture(ctx, v, dir, ownership.Primary, o)
		return err
	})
	return taken, err
}

// Delta names the changes from one moment to another.
type Delta struct {
	// Base is zero for a copy of the whole.
	Base   ownership.Moment `json:"base,omitzero"`
	Moment ownership.Moment `json:"moment"`
	// Position is from where a copy of the whole that was cut off is resumed.
	Position int64 `json:"position,omitempty"`
}

func (d Delta) paths(dir moments.Dir, t Captured) (base, target string) {
	if d.Base != (ownership.Moment{}) {
		base = dir.Path(d.Base)
	}
	if t.live != nil && d.Moment == t.Moment() {
		return base, t.live.path
	}
	return base, dir.Path(d.Moment)
}

// Measure estimates how many bytes Send writes, or returns 0 if it cannot.
func (s *Sender) Measure(ctx context.Context, t Captured, d Delta) (bytes int64) {
	if t.Record.Replica.OneStream {
		content, _ := s.views.Describe(volume.Source{Volume: volume.Describe(t.Record, "").ID})
		return content.DataBytes
	}
	if t.tracked != nil {
		data, _ := blocks.DataOf(ctx, t.tracked.read.Image)
		return data.Intersect(t.tracked.changed).Bytes()
	}
	base, target := d.paths(s.volumes.MomentsOf(t.Record), t)
	bytes, _ = s.moments.differ(t.Record).Size(ctx, base, target, d.Position)
	return bytes
}

// Send writes a delta. It holds no lock, so that a slow standby holds up nothing.
func (s *Sender) Send(ctx context.Context, t Captured, d Delta, w io.Writer) error {
	if t.Record.Replica.OneStream {
		return s.sendWhole(ctx, t, w)
	} else if t.tracked != nil {
		return t.tracked.send(ctx, w, d)
	}
	dir := s.volumes.MomentsOf(t.Record)
	base, target := d.paths(dir, t)
	err := s.moments.differ(t.Record).Send(ctx, w, base, target, d.Position)
	// A moment that is given up for room is truncated, so Send may have read too little without an error. Hence this
	// check. The standby commits no moment from a stream that ends in an error.
	isLive := target != dir.Path(d.Moment)
	if !isLive && !dir.Has(d.Moment) || base != "" && !dir.Has(d.Base) {
		return volume.ErrPending.Errorf("what was being sent has been given up for room, or deleted: try again")
	}
	if err != nil || !isLive {
		return err
	}
	return t.live.verify()
}

// sendWhole writes an idle volume as a tar stream. It gives way to any use of the volume, and then fails with volume.ErrInUse.
func (s *Sender) sendWhole(caller context.Context, t Captured, w io.Writer) error {
	v, err := s.records.find(volume.Describe(t.Record, "").ID)
	if err != nil {
		return err
	}
	ctx, end := v.BeginWhileIdle(caller)
	defer end()
	src, err := s.sources.PinVolume(ctx, v.WholeID())
	if err != nil {
		return err
	}
	defer src.Close()
	if matchesLastMoment(v) {
		err = src.Pack(ctx, w)
	}
	if caller.Err() == nil && (!matchesLastMoment(v) || ctx.Err() != nil) {
		return volume.ErrPrecondition.Errorf("%w again", volume.ErrInUse)
	}
	if errors.Is(err, tree.ErrChanged) {
		return volume.ErrPrecondition.Errorf("%w, though it is not mounted: stop what writes to %q, then move it again", err, src.Storage.Path)
	}
	return err
}

// HandOver gives up the right to mount a volume, for a standby that has reported holding its last moment. It fails with
// volume.ErrInUse unless the volume has been idle since Capture took that moment. It is one commit.
func (s *Sender) HandOver(ctx context.Context, id string, to ownership.Report) error {
	return s.records.locked(ctx, id, func(ctx context.Context, v *live.Volume) error {
		rec := *v.Record()
		if err := volume.RefuseStandby(&rec); err != nil {
			return err
		}
		if err := s.volumes.EnsureDurable(v); err != nil {
			return err
		}
		if rec.Deleted != 0 {
			return records.ErrKept
		}
		last := rec.Replica.History.Last()
		hasLastMoment := rec.Replica.OneStream || s.volumes.MomentsOf(&rec).Has(last) || s.moments.logOf(&rec).IsAt(moments.Bookmark(last))
		if v.AwaitUnpinned(ctx) != nil || s.volumes.IsMounted(&rec) || !matchesLastMoment(v) || !hasLastMoment || rec.Intent.Kind == state.Expand || rec.Intent.Kind == state.Revert {
			return volume.ErrPrecondition.Errorf("%w, or has been since its last changes were sent", volume.ErrInUse)
		}
		home, err := rec.Replica.HandOver(to)
		if err != nil {
			return volume.ErrPending.Errorf("%w: try again", err)
		}
		rec.SetHome(home)
		rec.Replica.AsOf, rec.Replica.Synced, rec.Replica.Disks = time.Now().UnixNano(), nil, nil
		if err := s.records.saveHome("replica.handover", v, rec, home); err != nil {
			return err
		}
		return s.store.EnsureLogged(v.Record())
	})
}
