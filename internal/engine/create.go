package engine

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/hostpath-csi/hostpath-csi/internal/copy/transfer"
	"github.com/hostpath-csi/hostpath-csi/internal/records"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/disk"
	"github.com/hostpath-csi/hostpath-csi/internal/support/fault"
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
	made, err := run(caller, vs.work, vs.volumes.NameLock(spec.Name), func(ctx context.Context) (volume.Volume, error) {
		create := func() (volume.Volume, error) { return vs.create(ctx, spec, o, state.User) }
		if spec.Source == (volume.Source{}) {
			return create()
		}
		return withCachedFailure(caller, vs.work, attempt{"volume", spec.Name, fmt.Sprint(spec.Size, spec.Access, spec.Parameters, spec.Source)}, create)
	})
	return made, volume.About("volume", spec.Name, err)
}

func (vs *Volumes) create(ctx context.Context, spec volume.Spec, o volume.Options, maker state.Maker) (none volume.Volume, _ error) {
	if v := vs.volumes.ByName(spec.Name); v != nil {
		if err := vs.repeatCreate(ctx, v, spec, o, maker); holdsName(v) {
			return vs.backings.Describe(v.Record()), err
		}
	}
	src, err := vs.sources.open(ctx, spec.Source, spec.Archive)
	if err != nil {
		return none, err
	}
	defer src.Close()
	if src != nil {
		if err := vs.copier.RecentFailure(src); err != nil {
			return none, err
		}
	}
	c := &creation{parts: vs.parts, source: src, flags: spec.MountFlags, maker: maker}
	if err := vs.locateNamesakes(ctx, spec.Name, o.PluginFor(spec.Access, c.content())); err != nil {
		return none, err
	}
	err = growFromBackup(src, spec.Size, func() error {
		*c = creation{parts: vs.parts, source: src, flags: spec.MountFlags, maker: maker}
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
	defer c.claim.end()
	if !c.isBare() {
		if err := c.v.Save("create.intent", c.rec); err != nil {
			return errors.Join(err, vs.removeRecord("rollback.record", c.v))
		}
	}
	if err := c.build(ctx); err != nil {
		return vs.rollBack(ctx, c.v, err, false)
	}
	return nil
}

func holdsName(v *liveVolume) bool { return !v.IsRemoved() && v.Record().Deleted == 0 }

// locateNamesakes replays the volumes that a plugin knows by the name of a new one: those deleted, or undeleted under
// another name. If it goes by name, its answer for the new one is then known to be theirs, and is refused.
func (vs *Volumes) locateNamesakes(ctx context.Context, name, plugin string) error {
	for _, v := range vs.volumes.Under(records.FormerlyNamed(name)) {
		if rec := v.Record(); rec.Plugin != plugin || !volume.IsExternal(rec) {
			continue
		}
		unlock, err := v.Lock(ctx)
		if err == nil {
			err = vs.replayer.locate(ctx, v)
			unlock()
		}
		if err != nil && !v.IsRemoved() {
			return volume.ErrPrecondition.Errorf("its plugin knows volume %s by this name too, and might answer with that one's storage: purge or repair that volume, or choose another name: %s", v.WholeID(), err.Error())
		}
	}
	return nil
}

// repeatCreate answers a create whose name is held. If the holder turns out to be on its way out, it is removed.
func (vs *Volumes) repeatCreate(ctx context.Context, v *liveVolume, spec volume.Spec, o volume.Options, maker state.Maker) error {
	unlock, err := v.Lock(ctx)
	if err != nil {
		return err
	}
	defer unlock()
	if v.Record().Phase != state.Ready && holdsName(v) {
		if err := vs.reconcile(ctx, v); err != nil {
			return fmt.Errorf("its name is held by an earlier volume that could not be removed: %w", err)
		}
	}
	if !holdsName(v) {
		return nil
	}
	if v.Record().Maker != maker {
		return volume.ErrExists.Errorf("it already exists, and only one of the two is an inline volume: choose another name")
	}
	return cmp.Or(volume.CheckRepeat(v.Record(), spec, o), v.RewriteIfUncertain())
}

// resumeCreate redoes a creation that an earlier run began.
func (vs *Volumes) resumeCreate(ctx context.Context, v *liveVolume) error {
	rec := v.Record()
	d, err := vs.disks.Usable(rec.Disk)
	if err != nil {
		return err
	}
	// Only a ready volume is in the record log, so this state is older than the disk: a copy put back by hand.
	// Starting over would wipe what has been written since.
	if logged := vs.interrupted[d]().Volumes[rec.ID]; logged != nil {
		defer vs.announce(v)
		return v.Save("create.ready", *logged)
	}
	c := &creation{parts: vs.parts, v: v, rec: *rec}
	if c.plugin, err = pluginOf(v); err != nil {
		return err
	}
	if err := vs.locateNamesakes(ctx, rec.Name, rec.Plugin); err != nil {
		return err
	}
	if err := vs.startOver(ctx, c); err != nil {
		return vs.rollBack(ctx, v, err, true)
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
	if c.source, err = vs.sources.open(ctx, volume.SourceOf(&c.rec), nil); err != nil {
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
		if err := vs.removeStorage(ctx, "resume", c.v, c.v.backing.JudgeRollback(&c.rec)); err != nil {
			return err
		}
	}
	return c.build(ctx)
}

// creation is one run of the making of a volume.
type creation struct {
	*parts
	v      *liveVolume  // set once the name and the room are reserved
	rec    state.Volume // the record as far as this run has got
	plugin volume.Plugin
	plan   volume.Plan
	source *transfer.Source // nil for an empty volume
	flags  []string         // that it is to be mounted with
	maker  state.Maker
	claim  *claim // for the headroom of a source whose blocks it will share
	// arriving, if set, is the record of a volume that comes from another node, or back from a backup.
	arriving *state.Volume
}

// content returns what the source is known to hold. It is nil for an archive and for an empty volume.
func (c *creation) content() *volume.Content {
	if c.source == nil {
		return nil
	}
	return c.source.Content
}

// copiesImage reports whether the source is the bytes of a device, and not files.
func (c *creation) copiesImage() bool { return c.content() != nil && c.content().Image }

func (c *creation) checkSource() error {
	if c.source == nil {
		return nil
	}
	return volume.CheckFill(&c.rec, c.plan, c.source.Content)
}

// isBare reports whether the volume is no more than an empty directory, and so needs no recorded intent.
func (c *creation) isBare() bool { return c.plan.Bare && c.plan.Managed && c.source == nil }

// build takes a reserved volume to Ready.
func (c *creation) build(ctx context.Context) error {
	req := c.backings.Request(&c.rec, c.rec.Asked)
	if !volume.IsThick(c.plan) {
		defer c.keepRoom(newHeadroom(&c.rec))()
	}
	cloned, err := c.cloneNatively(ctx, req.Path)
	if err != nil {
		return err
	}
	answer, err := c.runPlugin(ctx, req)
	if errors.Is(err, volume.ErrDeclined) {
		return volume.NotHere(err)
	} else if err != nil {
		return ofThisNode(err)
	}
	if err := c.takeAnswer(answer); err != nil {
		return err
	}
	// A device's filesystem, and so which flags it takes, is known only once it has been populated.
	if err := volume.CheckFlags(&c.rec, c.flags); err != nil && c.rec.Kind == state.Directory {
		return err
	}
	if err := c.checkSchedule(&c.rec, c.rec.Kind); err != nil {
		return err
	}
	if volume.IsThick(c.plan) && c.source != nil && c.disks.Named(c.rec.Disk).CanShare(c.source.Storage.Path) {
		// A clone frees the blocks that have just been allocated.
		defer c.keepRoom(disk.Headroom{Holes: c.rec.Bytes})()
	}
	written, err := c.populate(ctx, cloned)
	if err := cmp.Or(err, volume.CheckFlags(&c.rec, c.flags)); err != nil {
		return err
	}
	if volume.IsThick(c.plan) {
		// mkfs and copies leave holes, which this fills.
		if _, err := c.v.backing.Create(ctx, c.plugin, &c.rec, req); err != nil {
			return err
		}
	}
	fault.Point("create.filled")
	if err := c.backings.Sync(&c.rec, written); err != nil {
		return err
	}
	c.rec.Phase = state.Ready
	c.rec.Intent = state.Intent{}
	if err := c.store.Leftovers.Drop("create.ready", c.rec.ID, c.v.Put(c.rec)); err != nil {
		return err
	}
	c.v.replayed.Store(true)
	c.chores.succeed(c.rec.ID)
	c.room.measure(ctx, c.v)
	c.announce(c.v)
	return nil
}

// newHeadroom returns that of a thin image or a quota that is still empty.
func newHeadroom(rec *state.Volume) disk.Headroom {
	if rec.Thin {
		return disk.Headroom{Thin: records.Reservation(rec)}
	}
	return disk.Headroom{Unused: records.Reservation(rec)}
}

// keepRoom claims headroom for the new volume until the result is called.
func (c *creation) keepRoom(h disk.Headroom) (release func()) {
	if h == (disk.Headroom{}) {
		return func() {}
	}
	return c.disks.Named(c.rec.Disk).ClaimHeadroom(c.rec.ID, h)
}

// cloneNatively has the plugin make the volume as a clone, if the source is its own and it can.
func (c *creation) cloneNatively(ctx context.Context, to string) (bool, error) {
	cloner, ok := c.plugin.(volume.Cloner)
	if !ok || c.source == nil || c.source.Disk != c.rec.Disk || c.source.Content.Plugin != c.rec.Plugin {
		return false, nil
	}
	err := cloner.Clone(ctx, c.source.Storage.Path, to)
	if errors.Is(err, errors.ErrUnsupported) {
		return false, nil
	}
	return err == nil, err
}

func (c *creation) runPlugin(ctx context.Context, req volume.Request) (answer volume.Answer, err error) {
	create := func() (err error) {
		answer, err = runCreate(ctx, "create.plugin", c.v, c.plugin, req)
		return err
	}
	if volume.IsThick(c.plan) {
		// The record of the intent may have taken a little since the room was reserved.
		err = c.disks.Named(c.rec.Disk).Allocate(req.MinBytes-volume.MiB, create)
	} else {
		err = create()
	}
	return answer, err
}

// takeAnswer puts the plugin's answer into the record. From then on, a rollback can tell the plugin its own path.
func (c *creation) takeAnswer(answer volume.Answer) error {
	rec := &c.rec
	l, err := c.v.backing.Locate(rec, answer)
	if err != nil {
		return err
	}
	if earlier := rec.Path; rec.Claimed && l.Kind == state.Device && l.Path != earlier {
		// It may be half written, and cannot be told from another's device. So it is neither used nor written
		// over, and the rollback goes on as if the plugin had never answered.
		rec.Path, rec.RealPath, rec.Claimed = "", "", false
		c.v.Remember(*rec)
		c.backings.Release(rec.ID)
		return fmt.Errorf("its creation was interrupted, and its device has since gone from %q to %q", earlier, l.Path)
	}
	// If the plugin answers with other storage than in an earlier run, that must be found empty again.
	rec.Claimed = rec.Claimed && l.Path == rec.Path && !l.Replaces(rec)
	l.Apply(rec)
	c.v.backing.Confirm(l)
	defer func() { c.v.Remember(*rec) }()
	if l.Kind == state.Directory {
		if rec.Block {
			return volume.ErrInvalid.Errorf("plugin %q makes directories, which cannot be used as raw block: ask for mount access, or use the plugin image", rec.Plugin)
		}
		rec.Filesystem = ""
	}
	return volume.Resize(rec, l.Bytes, 0, rec.Asked, c.plan)
}
