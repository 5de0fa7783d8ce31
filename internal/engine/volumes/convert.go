package volumes

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"time"

	"github.com/google/uuid"

	"github.com/hostpath-csi/hostpath-csi/internal/copy/transfer"
	"github.com/hostpath-csi/hostpath-csi/internal/copy/tree"
	"github.com/hostpath-csi/hostpath-csi/internal/engine/live"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/durable"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/filesystem"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/disk"
	"github.com/hostpath-csi/hostpath-csi/internal/support/fault"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

const (
	// settleTime is longer than any write takes on a disk that works; see tree.Mirror.
	settleTime = 30 * time.Second
	// While a conversion waits, it looks at the volume's mounts every idlePoll. Between two rounds of copying it rests
	// for settleTime, and for roundRest times as long as the last round took.
	idlePoll, roundRest = 200 * time.Millisecond, 10
)

// Conversion asks for a directory volume to become an image.
type Conversion struct {
	Plugin     string
	Bytes      int64  // 0 for the volume's size
	Filesystem string // empty for that of the volume's parameters, or the default
	// Tell is called with nil whenever the conversion begins to copy, and with the reason whenever it waits.
	Tell func(inUse error)
}

// conversion is one run of Convert. It fills an image in a stage beside the volume, in rounds and without the volume's
// lock. Only the last round has the lock, and needs the volume idle. convert_switch.go has what follows that.
type conversion struct {
	Conversion
	vs     *Volumes
	v      *live.Volume
	intent state.Intent
	image  volume.Storage
	mirror tree.Mirror
	unpin  func() // the pin keeps the directory from being deleted, reverted or moved
}

// Convert turns a built-in directory into an image under the same ID. It waits for the volume to be idle for as long as
// its caller does, and otherwise leaves the volume as it was.
func (vs *Volumes) Convert(caller context.Context, id string, asked Conversion) error {
	v, err := vs.volumes.Find(id)
	if err != nil {
		return err
	}
	c := &conversion{Conversion: asked, vs: vs, v: v, mirror: tree.Mirror{Settle: settleTime}}
	return volume.About("volume", v.Record().Name, vs.work.ForCaller(caller, nil, func(ctx context.Context) error {
		ctx, cancel := context.WithCancel(ctx)
		defer cancel()
		defer context.AfterFunc(vs.work.Lifetime(), cancel)() // A stop must not wait for the workload.
		if err := c.locked(ctx, c.begin); err != nil || c.unpin == nil {
			return err
		}
		err := c.run(ctx)
		return errors.Join(err, c.end())
	}))
}

// locked runs a step under the volume's lock, once the volume is ready for use.
func (c *conversion) locked(ctx context.Context, step func(context.Context) error) error {
	unlock, err := c.v.Lock(ctx)
	if err != nil {
		return err
	}
	defer unlock()
	if err := c.vs.sources.EnsureReady(ctx, c.v); err != nil {
		return err
	}
	return step(ctx)
}

// begin plans the image, and pins the volume. It does neither if an earlier call has done the work.
func (c *conversion) begin(ctx context.Context) error {
	rec := *c.v.Record()
	switch {
	case c.Plugin != volume.DefaultImagePlugin:
		return volume.ErrInvalid.Errorf("it can be converted only to the plugin image: for %q, export its files and import them into a new volume", c.Plugin)
	case rec.ConvertedFrom != "" && c.Bytes <= rec.Bytes && cmp.Or(c.Filesystem, rec.Filesystem) == rec.Filesystem:
		return nil
	case rec.Plugin == c.Plugin:
		return volume.ErrInvalid.Errorf("it is an image already: \"hostpath-csi volume expand\" makes it larger")
	case !volume.IsConvertible(&rec):
		return volume.ErrInvalid.Errorf("only a volume of the plugin mkdir or quota can be converted, and no inline one: export its files, and import them with --plugin image")
	case c.Bytes != 0 && c.Bytes < rec.Requested:
		return volume.ErrOutOfRange.Errorf("it has %s, and volumes never shrink: give a larger --size, or none", volume.Human(rec.Bytes))
	case rec.Asked.Limit > 0 && c.Bytes > rec.Asked.Limit:
		return volume.ErrOutOfRange.Errorf("it was made with a limit of %s, by which its orchestrator goes: expand it there, and then convert it without --size", volume.Human(rec.Asked.Limit))
	case isConverting(c.v).Load():
		return volume.ErrPrecondition.Errorf("another command is converting it: wait for that, or interrupt it; one whose program was killed ends within two minutes")
	}
	size := volume.Range{Min: max(c.Bytes, rec.Bytes), Max: rec.Asked.Limit}
	if err := cmp.Or(volume.CheckRange(size), c.checkUnshared()); err != nil {
		return err
	}
	plugin, err := c.vs.backings.PluginForNew(ctx, volume.Options{}, c.Plugin)
	if err != nil {
		return err
	}
	rec.Asked, rec.Filesystem = volume.Bounds(size, volume.DefaultBytes), c.Filesystem
	plan, err := c.vs.backings.PlanExisting(plugin, &rec)
	if err != nil {
		return err
	}
	d := c.vs.disks.Named(rec.Disk)
	c.intent = state.Intent{Kind: state.Convert, Size: volume.Widen(rec.Asked, plan), Filesystem: plan.Filesystem, SectorBytes: d.SectorBytes()}
	image := converted(rec, c.intent)
	if err := cmp.Or(c.vs.rules.CheckSchedule(&image, image.Kind), c.vs.rules.checkBackupSchedule(&image, nil)); err != nil {
		return err
	}
	if _, err := c.vs.room.Find(ctx, d, func(space disk.Space) error { return space.Fits(image.Bytes, true) }); err != nil {
		return fmt.Errorf("its image needs room beside its directory: %w", err)
	}
	if err := c.vs.storage.removeConversionStage(ctx, c.v); err != nil {
		return err
	}
	// Under the volume's own ID, the attacher would take the workload's mount for the image's.
	c.image = c.vs.backings.Storage(&image)
	c.image.ID, c.image.Path = uuid.NewString(), conversionStage(d, rec.ID)
	c.unpin = c.v.Pin()
	isConverting(c.v).Store(true)
	return nil
}

// checkUnshared refuses a volume that has more to it than its directory.
func (c *conversion) checkUnshared() error {
	rec := c.v.Record()
	if rec.Replica != nil && len(rec.Replica.View.Homes) > 1 {
		return volume.ErrPrecondition.Errorf("it has other homes, whose copies are directories: finish its move, or run \"hostpath-csi volume standby remove\", then convert it again")
	}
	if inner := filesystem.MountUnder(c.vs.backings.Path(rec)); inner != "" {
		return volume.ErrPrecondition.Errorf("something is mounted inside it, at %q: unmount that, then convert it again", inner)
	}
	if rec.Intent.Kind != "" {
		return volume.ErrPrecondition.Errorf("an earlier %s of it has not ended: see \"hostpath-csi doctor\", then convert it again", rec.Intent.Kind)
	}
	return nil
}

func (c *conversion) run(ctx context.Context) error {
	c.Tell(nil)
	if err := c.makeImage(ctx); err != nil {
		return err
	}
	var nextRound time.Time
	for {
		if began := time.Now(); began.After(nextRound) {
			c.Tell(nil)
			if err := c.copy(ctx, true); err != nil {
				return err
			}
			fault.Point("convert.round")
			nextRound = time.Now().Add(settleTime + roundRest*time.Since(began))
		}
		err := c.checkUnused()
		if err == nil {
			err = c.finish(ctx)
		}
		if !errors.Is(err, volume.ErrInUse) {
			return err
		}
		c.Tell(err)
		fault.Point("convert.waiting")
		select {
		case <-ctx.Done():
			return volume.ErrPrecondition.Errorf("it has not been converted, since it is in use: stop its workload, then convert it again")
		case <-time.After(idlePoll):
		}
	}
}

// checkUnused is a quick look for what would make the last round fail with volume.ErrInUse.
func (c *conversion) checkUnused() error {
	if mounts := c.vs.attacher.Mounts(c.v.Record().ID); len(mounts) > 0 {
		return volume.InUseAt(mounts[0])
	}
	return asInUse(c.vs.storage.checkNoWorker(c.v.Record()))
}

// makeImage makes the empty filesystem, and refuses one that is too small before anything is copied.
func (c *conversion) makeImage(ctx context.Context) error {
	rec := converted(*c.v.Record(), c.intent)
	d, req := c.vs.disks.Named(rec.Disk), c.vs.backings.Request(&rec, rec.Asked)
	req.Path, req.First, req.HadBytes = c.image.Path, true, 0
	plugin, lack := c.v.Backing().Plugin(&rec)
	if lack != nil {
		return volume.AsError(lack)
	}
	if err := d.Write(ctx, func() error { return durable.MkdirAll(filepath.Dir(req.Path)) }); err != nil {
		return err
	}
	allocate := func() error {
		_, err := c.v.Backing().Create(ctx, plugin, &rec, req)
		return volume.AsNoRoom(err)
	}
	if err := d.Allocate(rec.Bytes-volume.MiB, allocate); err != nil {
		return err
	}
	fault.Point("convert.allocated")
	if err := c.vs.attacher.Format(ctx, c.image); err != nil {
		return err
	}
	if err := allocate(); err != nil { // mkfs leaves holes.
		return err
	}
	fault.Point("convert.formatted")
	used, err := tree.Measure(ctx, c.vs.backings.Path(&rec))
	if err != nil {
		return err
	}
	return c.vs.attacher.Visit(ctx, c.image, func(root string) error {
		room, err := volume.StatFilesystem(root)
		if err == nil && (used.Bytes > room.AvailableBytes || used.Inodes > room.TotalInodes) {
			return c.tooSmall(used)
		}
		return err
	})
}

// tooSmall names a size that leaves a fifth free, beside a journal and at ext4's one inode for each 16 KiB.
func (c *conversion) tooSmall(used tree.Usage) error {
	enough := max(used.Bytes+128*volume.MiB, used.Inodes*16<<10, c.intent.Size.Min) * 5 / 4
	return volume.ErrOutOfRange.Errorf("its %d files of %s do not fit in %s of %s: convert it with --size %dMiB",
		used.Inodes, volume.Human(used.Bytes), volume.Human(c.intent.Size.Min), c.image.Filesystem, enough/volume.MiB+1)
}

// copy runs one round, and makes it durable.
func (c *conversion) copy(ctx context.Context, fuzzy bool) error {
	dir := c.vs.backings.Path(c.v.Record())
	err := c.vs.attacher.Visit(ctx, c.image, func(root string) error {
		if err := c.mirror.Update(ctx, dir, root, tree.Options{Fuzzy: fuzzy}); err != nil {
			return err
		}
		if err := fault.Error("convert.copied"); err != nil {
			return err
		}
		return durable.SyncFilesystem(root) // An unmount would flush too, but would not tell of a failure.
	})
	if volume.IsFull(err) {
		used, _ := tree.Measure(ctx, dir) // Without it, the advice is still a larger size.
		return fmt.Errorf("%w; or if one has large extended attributes, with --filesystem xfs (%s)", c.tooSmall(used), err.Error())
	}
	return transfer.Explain(err)
}

// finish copies the last changes, and puts the image in the directory's place. It fails with volume.ErrInUse unless
// the volume is idle.
func (c *conversion) finish(ctx context.Context) error {
	unlock, err := c.vs.volumes.LockMoments(ctx, c.v.Record().ID)
	if err != nil {
		return err
	}
	defer unlock()
	return c.locked(ctx, func(ctx context.Context) error {
		c.unpin()
		defer func() { c.unpin = c.v.Pin() }()
		if err := c.checkUnshared(); err != nil {
			return err
		}
		if has := c.v.Record().Bytes; has > c.intent.Size.Min {
			return volume.ErrPrecondition.Errorf("it has been expanded to %s meanwhile: convert it again", volume.Human(has))
		}
		if err := c.vs.storage.CheckIdle(ctx, c.v); err != nil {
			return err
		}
		if c.v.AwaitUnpinned(ctx) != nil {
			return volume.ErrInUse
		}
		c.Tell(nil)
		if err := c.copy(ctx, false); err != nil {
			return err
		}
		if err := c.vs.attacher.Release(ctx, c.image); err != nil {
			return err
		}
		if err := c.checkUnused(); err != nil { // The lock has kept out only mounts.
			return err
		}
		return c.vs.sources.switchToImage(c.v, c.intent)
	})
}

// end gives up the stage. Sources.EnsureReady then removes it, as it does after a crash.
func (c *conversion) end() error {
	ctx := c.vs.work.Context()
	c.vs.copier.Changes().Forget(c.image.ID)
	c.unpin()
	isConverting(c.v).Store(false)
	return c.locked(ctx, func(ctx context.Context) error {
		c.vs.storage.Reallocate(ctx, c.v)
		return nil
	})
}
