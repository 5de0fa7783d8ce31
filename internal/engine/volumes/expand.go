package volumes

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/engine/live"
	"github.com/hostpath-csi/hostpath-csi/internal/engine/work"
	"github.com/hostpath-csi/hostpath-csi/internal/records"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/backing"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/disk"
	"github.com/hostpath-csi/hostpath-csi/internal/support/fault"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// Expand makes a volume's storage at least as large as size asks. Its filesystem follows at ExpandFilesystem or the
// next mount.
func (vs *Volumes) Expand(ctx context.Context, id string, size volume.Range) (volume.Volume, error) {
	return vs.expand(ctx, id, size, func(context.Context, *live.Volume) error { return nil })
}

// ExpandFilesystem is Expand, and then grows the filesystem and the loop devices to match.
func (vs *Volumes) ExpandFilesystem(ctx context.Context, id string, size volume.Range) (volume.Volume, error) {
	return vs.expand(ctx, id, size, func(ctx context.Context, v *live.Volume) error {
		// The volume is as usable as it was. On any other kind of error, the kubelet would keep new pods from starting.
		if err := vs.storage.growFilesystem(ctx, v); err != nil {
			return volume.ErrPrecondition.Errorf("%w", err)
		}
		return nil
	})
}

func (vs *Volumes) expand(ctx context.Context, id string, size volume.Range, then func(context.Context, *live.Volume) error) (volume.Volume, error) {
	v, err := vs.volumes.Find(id)
	if err != nil {
		return volume.Volume{}, err
	}
	if err := cmp.Or(v.Backing().Refusal(v.Record(), backing.Expand), volume.CheckRange(size)); err != nil {
		return volume.Volume{}, volume.About("volume", v.Record().Name, err)
	}
	err = vs.volumes.Change(ctx, v, func(ctx context.Context) error {
		if err := vs.sources.EnsureReady(ctx, v); err != nil {
			return err
		}
		defer vs.volumes.Announce(v, live.NewContent)
		switch has := v.Record().Bytes; {
		case size.Max > 0 && size.Max < has:
			return volume.ErrOutOfRange.Errorf("it has %d bytes and cannot shrink to the limit of %d: raise the limit", has, size.Max)
		case size.Min > has:
			if err := vs.grow(ctx, v, volume.Bounds(size, 0), size.Min); err != nil {
				return err
			}
		}
		return then(ctx, v)
	})
	return vs.backings.Describe(v.Record()), err
}

// grow has the plugin enlarge a volume. Whatever fails, the volume stays as usable as it was. After a crash it is
// run again with the recorded intent, and then the size that was requested is no longer known, and is 0.
func (vs *Volumes) grow(ctx context.Context, v *live.Volume, asked state.Bounds, requested int64) error {
	rec := *v.Record()
	plugin, err := v.Plugin()
	if err != nil {
		return err
	}
	plan, err := vs.backings.Plan(plugin, &rec, asked)
	if err != nil {
		return err
	}
	rec.Intent = state.Intent{Kind: state.Expand, Size: volume.Widen(asked, plan)}
	more := records.Reservation(&rec) - records.Reservation(v.Record())
	space, err := vs.room.Find(ctx, vs.disks.Named(rec.Disk), func(space disk.Space) error { return space.Fits(more, volume.IsThick(plan)) })
	if err != nil {
		return err
	}
	if err := v.Reserve(rec, space, volume.IsThick(plan)); err != nil {
		return err
	}
	if err := v.Save("expand.intent", rec); err != nil {
		return err
	}
	grown, err := vs.runGrowth(ctx, v, plugin, plan)
	if err == nil {
		grown.Requested = requested
		grown.Intent = state.Intent{}
		grown.Amend()
		defer vs.room.Measure(ctx, v)
		return v.Save("expand.record", grown)
	}
	if ctx.Err() != nil {
		return work.ErrClosing
	}
	rec.Intent = state.Intent{}
	return errors.Join(err, v.Save("expand.undo", rec))
}

// runGrowth returns the record of the grown volume.
func (vs *Volumes) runGrowth(ctx context.Context, v *live.Volume, plugin volume.Plugin, plan volume.Plan) (state.Volume, error) {
	rec := *v.Record()
	var answer volume.Answer
	err := vs.storage.changesOf(&rec).Preserve(func() (err error) {
		answer, err = vs.replayer.runPlugin(ctx, "expand.plugin", v, plugin, rec.Intent.Size)
		return err
	})
	if err != nil {
		return rec, err
	}
	l, replaced, err := vs.replayer.relocate(v, &rec, answer, false)
	if err := cmp.Or(err, volume.AsError(replaced)); err != nil {
		return rec, err
	}
	if err := volume.Resize(&rec, l.Bytes, rec.Answered, rec.Intent.Size, plan); err != nil {
		return rec, err
	}
	return rec, vs.backings.Sync(&rec, backing.ItsRoot)
}

// growFilesystem brings a filesystem that is behind its storage up to it. The record says how far it has got, so
// this needs no intent. The volume's lock is held.
func (st *Storage) growFilesystem(ctx context.Context, v *live.Volume) error {
	rec := *v.Record()
	if !volume.IsUngrown(&rec) {
		return nil
	}
	fault.Point("expand.filesystem.before")
	err := st.growUnlessHeld(ctx, st.backings.Storage(&rec))
	if err == nil {
		rec.FilesystemBytes, rec.GrowthFailure = rec.Bytes, ""
		err = v.Save("expand.filesystem", rec)
	}
	if err != nil {
		rec = *v.Record()
		rec.GrowthFailure = err.Error()
		st.saveFailures(v, rec)
	}
	return err
}

// growUnlessHeld stops waiting for a growth once the volume's writes are held. The growth then hangs until the hold has
// ended, and the command that ends it needs the volume's lock.
func (st *Storage) growUnlessHeld(ctx context.Context, s volume.Storage) error {
	const holdPoll = 200 * time.Millisecond
	freezer, ended := st.attacher.Freezer(), make(chan error, 1)
	go func() {
		unlock, err := st.copier.ExcludeFreeze(ctx, s.ID)
		if err == nil {
			defer unlock()
			if err = errHeld; !freezer.IsHeld(s.ID) {
				err = st.attacher.Grow(ctx, s)
			}
		}
		ended <- err
	}()
	for tick := time.Tick(holdPoll); ; {
		select {
		case err := <-ended:
			return err
		case <-tick:
			if freezer.IsHeld(s.ID) {
				return errHeld
			}
		}
	}
}

var errHeld = volume.ErrUnavailable.Errorf("its writes are held, so its filesystem cannot grow: try again when \"hostpath-csi volume inspect\" no longer says so")
