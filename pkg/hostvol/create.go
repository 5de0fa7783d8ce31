package hostvol

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/hostpath-csi/hostpath-csi/internal/fault"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// Create makes a volume, or returns the one of that name if it matches.
func (m *Manager) Create(ctx context.Context, spec Spec) (Volume, error) {
	o, err := checkSpec(spec)
	if err != nil {
		return Volume{}, about("volume", spec.Name, err)
	}
	caller := ctx
	if spec.Archive != nil {
		// The archive is the caller's to close, so the caller must outwait the reading of it.
		ctx = context.WithoutCancel(ctx)
	}
	made, err := exclusive(ctx, m, &m.volumeLocks, spec.Name, func(ctx context.Context) (Volume, error) {
		if spec.Source == (Source{}) {
			return m.create(ctx, spec, o)
		}
		key := attempt{"volume", spec.Name, fmt.Sprint(spec.Size, spec.Access, spec.Parameters, spec.Source)}
		return retell(caller, m, key, func() (Volume, error) { return m.create(ctx, spec, o) })
	})
	return made, about("volume", spec.Name, err)
}

func (m *Manager) create(ctx context.Context, spec Spec, o options) (Volume, error) {
	if v := m.volumeNamed(spec.Name); v != nil {
		if v.record().Phase != state.Ready {
			if err := m.settle(ctx, v); err != nil && !v.gone.Load() {
				return Volume{}, fmt.Errorf("its name is held by an earlier volume that could not be removed: %w", err)
			}
		}
		if rec := v.record(); !v.gone.Load() {
			return m.describe(rec), cmp.Or(m.differences(rec, spec, o), checkFlags(rec, spec.MountFlags), m.affirm(v))
		}
	}
	src, err := m.openSource(ctx, spec.Source, spec.Archive)
	if err != nil {
		return Volume{}, err
	}
	defer src.close()
	if err := m.recentFailure(src); err != nil {
		return Volume{}, err
	}
	c, err := m.admit(ctx, spec, o, src, true)
	if err != nil {
		return Volume{}, err
	}
	if err := m.save("create.intent", c.volume, *c.volume.record()); err != nil {
		return Volume{}, errors.Join(err, m.forget("rollback.record", c.volume))
	}
	if err := m.build(ctx, c); err != nil {
		return Volume{}, m.rollBack(ctx, c.volume, err, false)
	}
	return m.describe(c.volume.record()), nil
}

// build takes a recorded intent to a ready volume.
func (m *Manager) build(ctx context.Context, c *creation) error {
	v := c.volume
	rec := *v.record()
	req := m.request(&rec, rec.Asked, true)
	cloned, err := m.cloneNatively(ctx, c, req.Path)
	if err != nil {
		return err
	}
	if isExternal(&rec) {
		awaitFileClock(rec.Created) // A rollback tells new storage from old by its birth time.
	}
	plugin := c.plugin
	if c.plan.thick() {
		plugin = allocator{plugin, m, m.disk(rec.Disk)}
	}
	answer, err := runCreate(ctx, "create.plugin", plugin, req)
	if errors.Is(err, ErrDeclined) {
		return notHere{err}
	} else if err != nil {
		return ofThisNode(err)
	}
	if err := m.takeFirstAnswer(v, &rec, answer, c.plan); err != nil {
		return err
	}
	// From here on, a rollback can tell the plugin its own path.
	m.adopt(v, new(rec))
	if err := checkFlags(&rec, c.flags); err != nil && rec.Kind == state.Directory {
		return err
	}

	flush, err := m.furnish(ctx, c, &rec, cloned)
	if err != nil {
		return err
	}
	if err := checkFlags(&rec, c.flags); err != nil {
		return err // A device's filesystem is known only now.
	}
	if c.plan.thick() {
		// mkfs and copies leave holes, which this fills.
		if _, err := c.plugin.Create(ctx, req); err != nil {
			return err
		}
	}
	fault.Point("create.filled")
	if err := m.sync(&rec, flush); err != nil {
		return err
	}
	rec.Phase = state.Ready
	if err := m.save("create.ready", v, rec); err != nil {
		return err
	}
	v.replayed.Store(true)
	_ = m.dropLeftover(rec.ID) // One that stays is hidden by this volume, and goes with it.
	return nil
}

func runCreate(ctx context.Context, step string, plugin Plugin, req Request) (Answer, error) {
	fault.Point(step + ".before")
	answer, err := plugin.Create(ctx, req)
	fault.Point(step + ".after")
	return answer, asNoRoom(err)
}

// resume redoes a creation that an earlier run began.
func (m *Manager) resume(ctx context.Context, v *volume) error {
	rec := v.record()
	// A label is written only for a ready volume, so this state is older than the disk: a copy put back by
	// hand. Starting over would wipe what has been written since.
	if label := decodeLabel[state.Volume](m.labelsOf(rec.Disk), rec.ID, volumeLabel); label != nil {
		return m.save("create.ready", v, *label)
	}
	plugin, err := m.pluginOf(rec)
	if err != nil {
		return err
	}
	c := &creation{volume: v, plugin: plugin}
	if err := m.startOver(ctx, c); err != nil {
		return m.rollBack(ctx, v, err, true)
	}
	return nil
}

func (m *Manager) startOver(ctx context.Context, c *creation) (err error) {
	rec := c.volume.record()
	if rec.FromArchive {
		return errors.New("its import was interrupted")
	}
	if c.source, err = m.openSource(ctx, sourceOf(rec), nil); err != nil {
		return err
	}
	defer c.source.close()
	if c.plan, err = m.plan(c.plugin, rec, rec.Asked, true); err != nil {
		return err
	}
	if err := c.source.suits(rec, c.plan); err != nil {
		return err
	}
	if rec.Managed {
		if err := m.removeStorage(ctx, "resume", c.volume, m.createdPath(c.volume)); err != nil {
			return err
		}
	}
	return m.build(ctx, c)
}

// pluginOf returns a record's plugin, if that and the record's disk are there.
func (m *Manager) pluginOf(rec *state.Volume) (Plugin, error) {
	if _, err := m.usableDisk(rec.Disk); err != nil {
		return nil, err
	}
	return m.plugins.find(rec.Plugin)
}
