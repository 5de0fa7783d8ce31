package hostvol

import (
	"cmp"
	"context"
	"errors"

	"github.com/hostpath-csi/hostpath-csi/internal/fault"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// Expand makes a volume's storage at least as large as size asks. Its filesystem follows at
// ExpandFilesystem or the next Mount.
func (m *Manager) Expand(ctx context.Context, id string, size Range) (Volume, error) {
	return m.expand(ctx, id, size, false)
}

// ExpandFilesystem is Expand, and then grows the filesystem and the loop devices to match.
func (m *Manager) ExpandFilesystem(ctx context.Context, id string, size Range) (Volume, error) {
	return m.expand(ctx, id, size, true)
}

func (m *Manager) expand(ctx context.Context, id string, size Range, filesystem bool) (Volume, error) {
	v, err := m.findVolume(id)
	if err != nil {
		return Volume{}, err
	}
	if err := cmp.Or(refuseStatic(v.record(), "expanded"), about("volume", v.record().Name, size.check())); err != nil {
		return Volume{}, err
	}
	err = m.change(ctx, v, func(ctx context.Context) error {
		if err := m.ready(ctx, v); err != nil {
			return err
		}
		rec := v.record()
		if size.Max > 0 && size.Max < rec.Bytes {
			return ErrOutOfRange.Errorf("it has %d bytes and cannot shrink to the limit of %d: raise the limit", rec.Bytes, size.Max)
		}
		if size.Min > rec.Bytes {
			if err := m.grow(ctx, v, size.bounds(0), size.Min); err != nil {
				return err
			}
		}
		if !filesystem {
			return nil
		}
		// The volume is as usable as it was. On any other kind of error, the kubelet would keep new pods from starting.
		if err := m.growFilesystem(ctx, v); err != nil {
			return ErrPrecondition.Errorf("%w", err)
		}
		return nil
	})
	return m.describe(v.record()), err
}

// grow has the plugin enlarge a volume. Whatever fails, the volume stays as usable as it was.
// The size that was requested is 0 if it is no longer known.
func (m *Manager) grow(ctx context.Context, v *volume, asked state.Bounds, requested int64) error {
	rec := *v.record()
	plugin, err := m.pluginOf(&rec)
	if err != nil {
		return err
	}
	plan, err := m.plan(plugin, &rec, asked, false)
	if err != nil {
		return err
	}
	rec.Growing = plan.widen(asked)
	if err := m.reserveGrowth(v, &rec, plan); err != nil {
		return err
	}
	if err := m.save("expand.intent", v, rec); err != nil {
		m.adopt(v, v.record()) // Gives the room back.
		return err
	}

	grown, err := m.runGrowth(ctx, v, rec, plugin, plan)
	if err == nil {
		grown.Requested = requested
		return m.save("expand.record", v, grown)
	}
	if ctx.Err() != nil {
		return errClosing
	}
	rec.Growing = state.Bounds{}
	return errors.Join(err, m.ballast.spend(func() error { return m.save("expand.undo", v, rec) }))
}

func (m *Manager) reserveGrowth(v *volume, rec *state.Volume, plan Plan) error {
	s, err := m.measure(m.disk(rec.Disk))
	if err != nil {
		return err
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if err := m.fits(s, reservation(rec)-v.reserved, plan.thick()); err != nil {
		return err
	}
	m.account(rec.Disk, &v.reserved, reservation(rec))
	return nil
}

// runGrowth returns the record of the grown volume.
func (m *Manager) runGrowth(ctx context.Context, v *volume, rec state.Volume, plugin Plugin, plan Plan) (state.Volume, error) {
	unlock, err := m.excludeFreezeFor(ctx, &rec)
	if err != nil {
		return rec, err
	}
	defer unlock()
	answer, err := runCreate(ctx, "expand.plugin", plugin, m.request(&rec, rec.Growing, false))
	if err != nil {
		return rec, err
	}
	v.answered = answer.Path
	problem, err := m.relocate(v, &rec, answer, false)
	if err := cmp.Or(err, problem.err()); err != nil {
		return rec, err
	}
	if rec.Kind == state.Device {
		size, err := sizeOf(rec.RealPath)
		if err != nil {
			return rec, err
		}
		answer.Bytes = min(cmp.Or(answer.Bytes, size), size)
	}
	if err := takeSize(&rec, answer.Bytes, rec.Answered, rec.Growing, plan); err != nil {
		return rec, err
	}
	rec.Growing = state.Bounds{}
	return rec, m.sync(&rec, itsRoot)
}

// growFilesystem brings a filesystem that is behind its storage up to it.
func (m *Manager) growFilesystem(ctx context.Context, v *volume) error {
	rec := *v.record()
	if !isUngrown(&rec) {
		return nil
	}
	fault.Point("expand.filesystem.before")
	err := m.excludingFreeze(ctx, rec.ID, func() error { return m.cfg.Attacher.Grow(ctx, m.storage(&rec)) })
	if err == nil {
		rec.FilesystemBytes = rec.Bytes
		err = m.save("expand.filesystem", v, rec)
	}
	if err != nil {
		v.ungrown.Store(&Problem{GrowthFailed, "its filesystem has not grown to " + human(rec.Bytes) + ", which the next mount will try again: " + err.Error(), false})
		return err
	}
	v.ungrown.Store(nil)
	return nil
}
