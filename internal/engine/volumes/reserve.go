package volumes

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"time"

	"github.com/google/uuid"

	"github.com/hostpath-csi/hostpath-csi/internal/linux/watchdog"
	"github.com/hostpath-csi/hostpath-csi/internal/records"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/backing"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/disk"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// Room returns nil if Create would take on the spec now, and otherwise the reason.
func (vs *Volumes) Room(spec volume.Spec) error {
	return volume.About("volume", spec.Name, vs.checkRoom(vs.work.Context(), spec))
}

func (vs *Volumes) checkRoom(ctx context.Context, spec volume.Spec) error {
	o, err := volume.CheckSpec(spec)
	if err != nil {
		return err
	}
	c := &creation{vs: vs, flags: spec.MountFlags}
	if c.source, err = vs.sources.Open(ctx, spec.Source, spec.Archive); err != nil {
		return err
	}
	defer c.source.Close()
	return c.chooseDisk(ctx, spec, o, nil)
}

// reserve gives a new volume its ID, its name and its room, in memory. It returns with the volume's lock held.
func (c *creation) reserve(ctx context.Context, spec volume.Spec, o volume.Options) (unlock func(), err error) {
	err = c.chooseDisk(ctx, spec, o, func(space disk.Space) (err error) {
		switch {
		case c.arriving != nil:
			if err := c.vs.store.NoteArrival(space.Disk, &c.rec); err != nil {
				return err
			}
		case c.isBare():
			c.rec.ID = backing.NewBareID(space.Disk)
		default:
			c.rec.ID = cmp.Or(c.leftoverID(), c.rec.ID)
		}
		c.v = c.vs.volumes.New(&c.rec)
		unlock, err = c.vs.volumes.Insert(c.v, c.rec, space, volume.IsThick(c.plan))
		return err
	})
	return unlock, err
}

// leftoverID returns the ID that an earlier try of the same request left storage under, if any. That of a failed move
// is another volume's.
func (c *creation) leftoverID() string {
	for _, old := range c.vs.store.Leftovers.All() {
		if old.Name == c.rec.Name && old.Namespace == c.rec.Namespace && old.Plugin == c.rec.Plugin && old.Disk == c.rec.Disk &&
			maps.Equal(old.Parameters, c.rec.Parameters) && old.Arrived == 0 && c.vs.volumes.ByID(old.ID) == nil {
			return old.ID
		}
	}
	return ""
}

// chooseDisk finds the plugin, and plans the volume on one disk after another until take accepts one. The creation
// then holds the claim for its source's headroom. With a nil take, it only answers as Room does.
func (c *creation) chooseDisk(ctx context.Context, spec volume.Spec, o volume.Options, take func(disk.Space) error) error {
	asked, err := c.asked(spec, o)
	if err != nil {
		return err
	}
	if c.plugin, err = c.vs.backings.PluginForNew(ctx, o, asked.Plugin); err != nil {
		return ofThisNode(err)
	}
	var sourcesDisk string // A copy there can share its blocks.
	if c.source != nil {
		sourcesDisk = c.source.Disk
	}
	candidates, err := c.vs.disks.Candidates(o.Disk, sourcesDisk)
	if err != nil {
		return err
	}
	wait := watchdog.ShortWait
	if len(candidates) == 1 {
		wait = watchdog.LongWait
	}
	fits := func(space disk.Space) error {
		c.rec = asked
		if err := c.planOn(ctx, space, spec.Mutable); err != nil {
			return err
		}
		if err := space.Fits(records.Reservation(&c.rec), volume.IsThick(c.plan)); err != nil || c.claim == nil || space.Kept() == 0 {
			return err
		}
		return space.CheckHeadroom()
	}
	var refusal error
	for _, d := range candidates {
		c.claim = c.vs.room.Claim(ctx, c.source, d)
		space, err := c.vs.room.FindWithin(ctx, d, wait, fits)
		if err == nil && take != nil {
			if err = take(space); err == nil {
				return nil
			}
		}
		c.claim.End()
		if err == nil {
			return nil
		}
		// A disk that is merely full says more than one that could never serve.
		isFirstFull := errors.Is(err, volume.ErrNoRoom) && !errors.Is(refusal, volume.ErrNoRoom)
		if refusal == nil || isFirstFull || errors.Is(refusal, volume.ErrPrecondition) && !errors.Is(err, volume.ErrPrecondition) {
			refusal = err
		}
	}
	return ofThisNode(refusal)
}

func (c *creation) asked(spec volume.Spec, o volume.Options) (state.Volume, error) {
	if c.arriving != nil {
		return *c.arriving, nil
	}
	return newRecord(spec, o, c.content(), c.vs.store.NewMeta(c.maker))
}

// newRecord returns what a request says of a volume, whichever disk it goes to.
func newRecord(spec volume.Spec, o volume.Options, source *volume.Content, meta state.Meta) (state.Volume, error) {
	rec := state.Volume{
		Meta: meta, ID: uuid.NewString(), Name: spec.Name, Phase: state.Creating, Created: time.Now().UnixNano(),
		Namespace: o.Namespace, Plugin: o.PluginFor(spec.Access, source), Borrowed: o.Registers, Parameters: o.Rest,
		Shared: o.Shared, Volatile: o.Volatile, Claim: spec.Claim,
		FromSnapshot: spec.Source.Snapshot, FromVolume: spec.Source.Volume, FromArchive: spec.Archive != nil,
		Block: spec.Access.Block, Filesystem: spec.Access.Filesystem,
		Requested: spec.Size.Min, Asked: volume.Bounds(spec.Size, volume.DefaultBytes),
	}
	if source == nil {
		return rec, nil
	}
	err := volume.ShapeLike(&rec, *source, spec.Size)
	return rec, err
}

// planOn completes the record for one disk, or returns why that cannot serve.
func (c *creation) planOn(ctx context.Context, space disk.Space, mutable map[string]string) (err error) {
	rec := &c.rec
	rec.Disk = space.Disk.Name
	if c.arriving != nil {
		c.plan, err = c.vs.backings.PlanExisting(c.plugin, rec)
	} else {
		c.plan, err = c.vs.backings.Plan(c.plugin, rec, rec.Asked)
	}
	if err != nil {
		return err
	}
	rec.Asked = volume.Widen(rec.Asked, c.plan)
	rec.Bytes, rec.Enforced, rec.Managed, rec.Thin = rec.Asked.Min, c.plan.Enforced, c.plan.Managed, c.plan.Thin
	rec.Requested = cmp.Or(rec.Requested, rec.Bytes)
	if rec.Managed {
		rec.Filesystem = c.plan.Filesystem
	}
	// A workload sees the sectors of raw block, and a copy keeps those that its filesystem was made for.
	if c.plan.Image && !rec.Block && !c.copiesImage() {
		rec.SectorBytes = space.Disk.SectorBytes()
	}
	if err := cmp.Or(volume.CheckFlags(rec, c.flags), c.checkSource(), c.checkSettings(space.Disk)); err != nil {
		return err
	}
	if err := volume.Modify(rec, mutable); err != nil {
		return err
	}
	if err := c.vs.rules.checkBackupSchedule(rec, c.arriving); err != nil {
		return err
	}
	if c.arriving == nil {
		rec.Unused = volume.BeginsEmpty(rec) && len(volume.ScheduleOf(rec))+len(volume.BackupScheduleOf(rec)) > 0
	}
	if !rec.Managed {
		return nil
	}
	// An advisory volume needs no room by the count, but is of no use on a full disk.
	if full := space.Problem(); full != nil {
		return volume.ErrNoRoom.Errorf("%s", full.Message)
	}
	if c.plan.Image {
		if err := c.vs.rules.CheckSchedule(rec, state.Image); err != nil {
			return err
		}
	}
	if c.source != nil && !volume.IsThick(c.plan) {
		return c.source.CheckRoom(ctx, space)
	}
	return nil
}

// checkSettings refuses a new volume whose settings are wrong, or cannot be met on a disk.
func (c *creation) checkSettings(d *disk.Disk) error {
	if c.arriving != nil {
		return nil
	}
	if err := volume.CheckSettings(&c.rec); err != nil || volume.ReplicationOf(&c.rec).Standbys == 0 {
		return err
	}
	kind := state.Directory
	if c.plan.Image {
		kind = state.Image
	}
	if err := c.vs.rules.CheckStandbysOn(&c.rec, kind, d); err != nil || c.vs.allowsStandbys {
		return err
	}
	return volume.ErrInvalid.Errorf("standbys need other nodes: connect some with --peers, or leave out the parameter %s", volume.StandbysKey)
}

// ofThisNode marks a refusal that comes from the state of this node's plugins and disks.
func ofThisNode(err error) error {
	if errors.Is(err, volume.ErrPrecondition) {
		return volume.NotHere(err)
	}
	return err
}
