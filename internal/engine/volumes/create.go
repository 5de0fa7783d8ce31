package volumes

import (
	"context"
	"errors"
	"fmt"

	"github.com/hostpath-csi/hostpath-csi/internal/engine/live"
	"github.com/hostpath-csi/hostpath-csi/internal/engine/work"
	"github.com/hostpath-csi/hostpath-csi/internal/records"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// Create makes a volume, or returns the one of that name if it matches.
func (vs *Volumes) Create(caller context.Context, spec volume.Spec) (volume.Volume, error) {
	o, err := volume.CheckSpec(spec)
	if err != nil {
		return volume.Volume{}, volume.About("volume", spec.Name, err)
	}
	if spec.Archive != nil {
		// The archive is the caller's to close, so the caller must outwait the reading of it.
		caller = context.WithoutCancel(caller)
	}
	made, err := work.Run(caller, vs.work, vs.volumes.NameLock(spec.Name), func(ctx context.Context) (volume.Volume, error) {
		create := func() (volume.Volume, error) { return vs.create(ctx, spec, o, state.User) }
		if spec.Source == (volume.Source{}) {
			return create()
		}
		return work.WithCachedFailure(caller, vs.work, work.Attempt{Noun: "volume", Name: spec.Name, Request: fmt.Sprint(spec.Size, spec.Access, spec.Parameters, spec.Source)}, create)
	})
	return made, volume.About("volume", spec.Name, err)
}

func (vs *Volumes) create(ctx context.Context, spec volume.Spec, o volume.Options, maker state.Maker) (none volume.Volume, _ error) {
	if v := vs.volumes.ByName(spec.Name); v != nil {
		if err := vs.repeatCreate(ctx, v, spec, o, maker); holdsName(v) {
			return vs.backings.Describe(v.Record()), err
		}
	}
	src, err := vs.sources.Open(ctx, spec.Source, spec.Archive)
	if err != nil {
		return none, err
	}
	defer src.Close()
	if src != nil {
		if err := vs.copier.RecentFailure(src); err != nil {
			return none, err
		}
	}
	c := &creation{vs: vs, source: src, flags: spec.MountFlags, maker: maker}
	if err := vs.locateNamesakes(ctx, spec.Name, o.PluginFor(spec.Access, c.content())); err != nil {
		return none, err
	}
	err = growFromBackup(src, spec.Size, func() error {
		*c = creation{vs: vs, source: src, flags: spec.MountFlags, maker: maker}
		return vs.make(ctx, c, spec, o)
	})
	if err != nil {
		return none, err
	}
	return vs.backings.Describe(&c.rec), nil
}

// make takes a creation from its reservation to Ready, or rolls it back.
func (vs *Volumes) make(ctx context.Context, c *creation, spec volume.Spec, o volume.Options) error {
	unlock, err := c.reserve(ctx, spec, o)
	if err != nil {
		return err
	}
	defer unlock()
	defer c.claim.End()
	if !c.isBare() {
		if err := c.v.Save("create.intent", c.rec); err != nil {
			return errors.Join(err, vs.remover.RemoveRecord("rollback.record", c.v))
		}
	}
	if err := c.build(ctx); err != nil {
		return vs.remover.rollBack(ctx, c.v, err, false)
	}
	return nil
}

func holdsName(v *live.Volume) bool { return !v.IsRemoved() && v.Record().Deleted == 0 }

// locateNamesakes replays the volumes that a plugin knows by the name of a new one: those deleted, or undeleted under
// another name. If it goes by name, its answer for the new one is then known to be theirs, and is refused.
func (vs *Volumes) locateNamesakes(ctx context.Context, name, plugin string) error {
	for _, v := range vs.volumes.Under(records.FormerlyNamed(name)) {
		if rec := v.Record(); rec.Plugin != plugin || !volume.IsExternal(rec) {
			continue
		}
		unlock, err := v.LockRecord(ctx)
		if err == nil {
			err = vs.replayer.EnsureReplayed(ctx, v)
			unlock()
		}
		if err != nil && !v.IsRemoved() {
			return volume.ErrPrecondition.Errorf("its plugin knows volume %s by this name too, and might answer with that one's storage: purge or repair that volume, or choose another name: %s", v.WholeID(), err.Error())
		}
	}
	return nil
}

// repeatCreate answers a create whose name is held. If the holder turns out to be on its way out, it is removed.
func (vs *Volumes) repeatCreate(ctx context.Context, v *live.Volume, spec volume.Spec, o volume.Options, maker state.Maker) error {
	unlock, err := v.LockRecord(ctx)
	if err != nil {
		return err
	}
	defer unlock()
	if v.Record().Phase != state.Ready && holdsName(v) {
		if err := vs.Reconcile(ctx, v); err != nil {
			return fmt.Errorf("its name is held by an earlier volume that could not be removed: %w", err)
		}
	}
	if !holdsName(v) {
		return nil
	}
	if v.Record().Maker != maker {
		return volume.ErrExists.Errorf("it already exists, and only one of the two is an inline volume: choose another name")
	}
	if err := volume.CheckRepeat(v.Record(), spec, o); err != nil {
		return err
	}
	return v.RewriteIfUncertain()
}

// resumeCreate redoes a creation that an earlier run began.
func (vs *Volumes) resumeCreate(ctx context.Context, v *live.Volume) error {
	rec := v.Record()
	d, err := vs.disks.Usable(rec.Disk)
	if err != nil {
		return err
	}
	// Only a ready volume is in the record log, so this state is older than the disk: a copy put back by hand.
	// Starting over would wipe what has been written since.
	if logged := vs.store.LogOfInterrupted(d).Volumes[rec.ID]; logged != nil {
		defer vs.volumes.Announce(v, live.NewSettings)
		return v.Save("create.ready", *logged)
	}
	c := &creation{vs: vs, v: v, rec: *rec}
	if c.plugin, err = v.Plugin(); err != nil {
		return err
	}
	if err := vs.locateNamesakes(ctx, rec.Name, rec.Plugin); err != nil {
		return err
	}
	if err := vs.startOver(ctx, c); err != nil {
		return vs.remover.rollBack(ctx, v, err, true)
	}
	return nil
}

func (vs *Volumes) startOver(ctx context.Context, c *creation) (err error) {
	if c.rec.Replica != nil {
		return errors.New("its move was interrupted")
	}
	if c.rec.Intent.Kind == state.Restore {
		return errors.New("its restore was interrupted")
	}
	if c.rec.FromArchive {
		return errors.New("its import was interrupted")
	}
	if c.source, err = vs.sources.Open(ctx, volume.SourceOf(&c.rec), nil); err != nil {
		return err
	}
	defer c.source.Close()
	if c.plan, err = vs.backings.Plan(c.plugin, &c.rec, c.rec.Asked); err != nil {
		return err
	}
	if err := c.checkSource(); err != nil {
		return err
	}
	// A plugin's own storage is found again by its create, and is written over only if it was recorded as empty.
	if c.rec.Managed {
		if err := vs.remover.removeStorage(ctx, "resume", c.v, c.v.Backing().JudgeRollback(&c.rec)); err != nil {
			return err
		}
	}
	return c.build(ctx)
}
