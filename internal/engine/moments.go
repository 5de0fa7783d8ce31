package engine

import (
	"cmp"
	"context"
	"errors"
	"os"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/copy/delta"
	"github.com/hostpath-csi/hostpath-csi/internal/copy/transfer"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/filesystem"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/fspath"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/fsquota"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/watchdog"
	"github.com/hostpath-csi/hostpath-csi/internal/replication/ownership"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/disk"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/moments"
	"github.com/hostpath-csi/hostpath-csi/internal/support/fault"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// Taken is a volume's last moment, as the primary has found it at some time.
type Taken struct {
	Record *state.Volume // whose history ends in the moment
	// AsOf is a time up to which the moment has every write.
	AsOf time.Time
	// Content is what the moment holds.
	Content volume.Content

	live *liveMoment // nil if the moment has a clone
}

// Moment returns the moment.
func (t Taken) Moment() ownership.Moment { return t.Record.Replica.History.Last() }

func (p *parts) momentsOf(rec *state.Volume) moments.Dir {
	return moments.Of(p.disks.Named(rec.Disk), rec.ID)
}

// checkInstant refuses a disk on which a volume of a kind would have no instant snapshots.
func (p *parts) checkInstant(rec *state.Volume, kind state.Kind, d *disk.Disk) error {
	switch {
	case !rec.Managed:
	case kind == state.Image && d.CanShare(d.Dir):
		return nil
	case kind == state.Directory && p.plugins.Cloner(rec.Plugin) != nil:
		if found, _ := fsquota.Probe(d.VolumesDir()); found == fsquota.Btrfs {
			return nil
		}
	}
	return volume.ErrInvalid.Errorf("standbys need instant snapshots, and a volume of plugin %q has none on disk %q of node %q: use the plugin image in a pool (--pool, and the parameter disk) or on XFS or btrfs, or the plugin quota on btrfs",
		rec.Plugin, d.Name, p.nodeKey)
}

// CheckInstant returns why a volume cannot have standbys where it is, or nil.
func (r *Replicas) CheckInstant(rec *state.Volume) error {
	d, err := r.disks.Usable(rec.Disk)
	if err != nil {
		return err
	}
	return r.checkInstant(rec, rec.Kind, d)
}

// withMoments runs fn as the only one at work on a volume's moments. It gives way to a user's request that needs the
// volume's storage to itself, and ends with its caller. This lock comes before the volume's.
func (r *Replicas) withMoments(caller context.Context, id string, fn func(context.Context, *liveVolume, moments.Dir) error) error {
	v, err := r.find(id)
	if err != nil {
		return err
	}
	unlock, err := r.momentLocks.Lock(caller, id)
	if err != nil {
		return err
	}
	// Not the caller but fn decides when this returns, since it may be reading the caller's stream.
	return r.work.do(context.Background(), func(context.Context) (func(), error) { return unlock, nil }, func(ctx context.Context) error {
		ctx, end := beginBackground(ctx, &lazily(&v.replica).running)
		defer end()
		defer context.AfterFunc(caller, lazily(&v.replica).running.Load().interrupt)()
		var unpin func()
		err := underLock(ctx, v, func() error {
			if !v.Record().IsHome() {
				return volume.NotFound("volume", id)
			}
			_, err := r.disks.Usable(v.Record().Disk)
			if err = cmp.Or(err, r.ensureAgreed(v)); err == nil {
				unpin = v.Pin()
			}
			return err
		})
		if err != nil {
			return err
		}
		defer unpin()
		if err = fn(ctx, v, r.momentsOf(v.Record())); err != nil && ctx.Err() != nil && caller.Err() == nil {
			return volume.ErrPending.Errorf("its sync has given way to another request: try again")
		}
		return transfer.Explain(err)
	})
}

// underLock runs fn under the lock of a volume that is still ready.
func underLock(ctx context.Context, v *liveVolume, fn func() error) error {
	unlock, err := v.Lock(ctx)
	if err != nil {
		return err
	}
	defer unlock()
	if v.Record().Phase != state.Ready {
		return errBeingDeleted
	}
	return fn()
}

// CaptureOptions say how Capture is to work.
type CaptureOptions struct {
	// Anew asks for a new moment even if nothing has changed.
	Anew bool
	// Idle has it fail with ErrInUse unless the volume is idle, so that HandOver can follow.
	Idle bool
	// Thorough has it look at a subvolume even if that has not been mounted since its last moment, as Idle does too.
	// Someone may have written to it by hand. It is for a user who waits, so a quiet image is also synced without headroom.
	Thorough bool
	// Synced is to be recorded with a new moment; see state.Replica.
	Synced map[string]int64
}

// Capture has the primary take a moment of a volume, unless its last one still has all that was written.
func (r *Replicas) Capture(ctx context.Context, id string, o CaptureOptions) (taken Taken, err error) {
	err = r.withMoments(ctx, id, func(ctx context.Context, v *liveVolume, dir moments.Dir) (err error) {
		taken, err = r.capture(ctx, v, dir, ownership.Primary, o)
		return err
	})
	return taken, err
}

// momentCapture is one run of Capture.
type momentCapture struct {
	source *transfer.Source
	taken  Taken
	next   ownership.Home // if the content has changed
	uses   uint64
	idle   bool
	// unused says that the volume is taken to be as it was, which spares a walk of its files.
	unused bool
}

func (r *Replicas) capture(ctx context.Context, v *liveVolume, dir moments.Dir, role ownership.Role, o CaptureOptions) (Taken, error) {
	var c momentCapture
	if err := underLock(ctx, v, func() error { return r.beginCapture(ctx, v, role, o, &c) }); err != nil {
		return Taken{}, err
	}
	defer c.source.Close()
	changed := true
	if !c.taken.Record.Replica.Whole {
		// The moments of an earlier release lack the charge, without which a standby could not keep the volume's room.
		if rec := c.taken.Record; role == ownership.Primary && hasQuota(rec) && rec.ChargedBytes == 0 && !r.lacksLimit(rec) {
			o.Anew = true
		}
		var err error
		if changed, err = r.cloneIfChanged(ctx, v, dir, &c, o); err != nil {
			return Taken{}, errors.Join(err, dir.DropParts())
		}
	}
	if c.taken.Content.ChargedBytes = c.taken.Record.ChargedBytes; changed {
		c.taken.Content.ChargedBytes = r.charge(c.source, !c.taken.Record.Replica.Whole)
	}
	err := underLock(ctx, v, func() error {
		rec := *v.Record()
		if rec.Replica.Role != role || rec.Replica.View.Term != c.next.View.Term {
			return cmp.Or(volume.RefuseStandby(&rec), volume.ErrPending.Errorf("its primary has changed meanwhile: try again"))
		}
		if changed {
			home, err := rec.Replica.Capture(c.next.History.Last().Branch)
			if err != nil {
				return err
			}
			rec.SetHome(home)
			rec.ChargedBytes = c.taken.Content.ChargedBytes
			if rec.Replica.AsOf = c.taken.AsOf.UnixNano(); o.Synced != nil {
				rec.Replica.Synced = o.Synced
			}
			if err := r.saveHome("replica.capture", v, rec, home); err != nil {
				return err
			}
		}
		if c.taken.Record = v.Record(); c.idle {
			lazily(&v.replica).settled.Store(&settledMoment{c.uses, c.taken.Moment()})
		}
		return nil
	})
	return c.taken, err
}

// beginCapture pins the volume as the source of a moment. Its lock is held.
func (r *Replicas) beginCapture(ctx context.Context, v *liveVolume, role ownership.Role, o CaptureOptions, c *momentCapture) (err error) {
	rs, replayer := lazily(&v.replica), r.volumeOps.replayer
	if rec := v.Record(); rec.Replica.Role != role {
		return cmp.Or(volume.RefuseStandby(rec), volume.ErrPending.Errorf("its primary has changed meanwhile: try again"))
	}
	if rec := v.Record(); role == ownership.Deposed && rec.Managed && rec.Kind == state.Image {
		// The image is kept as it is. A replay would refuse one that is shorter than the volume is by now.
		if err = replayer.checkAnswers(v); err == nil {
			err = r.ensureAgreed(v)
		}
	} else {
		err = replayer.locate(ctx, v)
	}
	if err != nil {
		return err
	}
	if err := replayer.finishIntent(ctx, v); err != nil {
		return err
	}
	rec := v.Record()
	c.uses, c.taken.AsOf, c.taken.Record = rs.uses.Load(), time.Now(), rec
	c.unused = rec.Kind == state.Directory && !o.Idle && !o.Thorough && v.isSettled() && !r.isMounted(rec)
	if c.idle = c.unused; !c.idle {
		if err = r.checkIdle(ctx, v); err != nil && (o.Idle || rec.Replica.Whole || !errors.Is(err, ErrInUse)) {
			return err
		}
		c.idle = err == nil
	}
	if term := rec.Replica.View.Term; rs.branch == "" || rs.branchTerm != term {
		rs.branch, rs.branchTerm = newToken(), term
	}
	if c.next, err = rec.Replica.Capture(rs.branch); err != nil {
		return err
	}
	if c.source, err = r.volumeOps.sources.pinLocked(v); err == nil {
		c.taken.Content, c.source.FreezeOnlyIfBusy = *c.source.Content, true
	}
	return err
}

// cloneIfChanged makes the next moment durable, unless the last one has the same content.
func (r *Replicas) cloneIfChanged(ctx context.Context, v *liveVolume, dir moments.Dir, c *momentCapture, o CaptureOptions) (changed bool, _ error) {
	rec := c.taken.Record
	last, next := rec.Replica.History.Last(), c.next.History.Last()
	mayBeSame := !o.Anew && dir.Has(last)
	if mayBeSame {
		if same, err := r.isUnchanged(ctx, c, dir.Path(last)); err != nil || same {
			return false, err
		}
	}
	claim := r.room.claim(ctx, c.source, r.disks.Named(rec.Disk))
	defer claim.end()
	// Nothing writes to an idle volume, and the next mount gives the moment up if the headroom is lacking then.
	if !c.idle {
		err := r.room.findRoomForMoment(ctx, v)
		if errors.Is(err, volume.ErrNoRoom) && o.Thorough && rec.Kind == state.Image {
			if err := r.watchLive(ctx, v, c, err); err != nil {
				return false, err
			}
			return true, dir.LeaveTrace(next, last)
		} else if err != nil {
			return false, err
		}
		mayBeSame = mayBeSame && dir.Has(last)
	}
	// An earlier try may have got as far as the moment, and not recorded it.
	if err := cmp.Or(dir.Make(), dir.DropParts(), dir.Drop(next)); err != nil {
		return false, err
	}
	if err := r.clone(ctx, rec, c.source, dir.PartPath(next)); err != nil {
		return false, err
	}
	if !c.idle {
		if err := claim.confirm(ctx); err != nil {
			return false, err
		}
	}
	if mayBeSame && !c.idle {
		if same, err := delta.Equal(ctx, dir.Path(last), dir.PartPath(next)); err != nil || same {
			return false, cmp.Or(err, dir.DropParts())
		}
	}
	defer fault.Point("replica.captured")
	return true, dir.Finish(next)
}

// isUnchanged reports whether a volume is known, without a clone, to be as in its last moment.
func (r *Replicas) isUnchanged(ctx context.Context, c *momentCapture, lastPath string) (bool, error) {
	switch {
	case c.unused:
		return true, nil
	case c.idle:
		return delta.Equal(ctx, lastPath, c.source.Storage.Path)
	case c.source.Storage.Image:
		return r.copier.IsUnchanged(ctx, c.source, lastPath)
	}
	return false, nil
}

// clone copies a volume or one of its moments in an instant, durably.
func (r *Replicas) clone(ctx context.Context, rec *state.Volume, src *transfer.Source, to string) error {
	if rec.Kind == state.Image {
		// Raw block that is in use is never held still, and so can only be cloned whole.
		if (!rec.Block || !r.copier.IsInUse(src)) && r.momentsOf(rec).TakeSpare(to) {
			return r.copier.UpdateImage(ctx, src, to)
		}
		return r.copier.CopyImage(ctx, src, to, r.disks.Named(rec.Disk).Floor(rec.ID))
	}
	err := errors.ErrUnsupported
	if cloner := r.plugins.Cloner(rec.Plugin); cloner != nil {
		err = cloner.Clone(ctx, src.Storage.Path, to)
	}
	if errors.Is(err, errors.ErrUnsupported) {
		return volume.ErrPrecondition.Errorf("it has no instant snapshots any more, as when its workload has made a subvolume in it: remove that, or its standbys")
	}
	return err
}

// momentSource returns a moment as the source of a copy.
func momentSource(rec *state.Volume, path string) (_ *transfer.Source, err error) {
	image := rec.Kind == state.Image
	content := &volume.Content{Plugin: rec.Plugin, Image: image, Filesystem: rec.Filesystem, Bytes: rec.Bytes, FilesystemBytes: rec.FilesystemBytes, SectorBytes: rec.SectorBytes, Owner: rec.Owner, ChargedBytes: rec.ChargedBytes}
	if image {
		content.Bytes, err = fspath.Size(path)
	}
	return &transfer.Source{
		Content: content, Disk: rec.Disk, Enforced: true,
		Storage: volume.Storage{ID: rec.ID, Name: rec.Name, Path: path, Image: image, Filesystem: rec.Filesystem, Thin: true, SectorBytes: rec.SectorBytes},
	}, err
}

// Moments returns what a volume's directory of moments holds, which is nothing if its disk cannot be used.
func (r *Replicas) Moments(rec *state.Volume) (c moments.Contents) {
	if d := r.disks.Named(rec.Disk); d != nil && d.Usable(watchdog.ShortWait) == nil {
		c, _ = r.momentsOf(rec).List() // What cannot be read is not counted on.
	}
	return c
}

// Prune removes a volume's moments but its last and those that bases returns, or all if it has no other home.
func (r *Replicas) Prune(ctx context.Context, id string, bases func() []ownership.Moment) error {
	return r.withMoments(ctx, id, func(ctx context.Context, v *liveVolume, dir moments.Dir) error {
		rec := v.Record()
		home := rec.Replica
		if home.Role == ownership.Primary && len(home.View.Homes) == 1 {
			return dir.Remove()
		}
		keep := append(bases(), home.History.Last())
		if err := r.keepSpare(ctx, rec, dir, keep); err != nil {
			return errors.Join(err, dir.DropSpare())
		}
		_, err := dir.Prune(keep)
		return err
	})
}

// keepSpare makes the spare of a moment that is not to be kept. It is brought up to the last moment at once, so that
// it takes no room of its own.
func (r *Replicas) keepSpare(ctx context.Context, rec *state.Volume, dir moments.Dir, keep []ownership.Moment) error {
	last := rec.Replica.History.Last()
	if kind, _ := fsquota.Probe(r.disks.Named(rec.Disk).Dir); kind != fsquota.XFS || rec.Kind != state.Image || !dir.Has(last) {
		return nil
	}
	spare, err := dir.Recycle(keep)
	if err != nil || spare == "" {
		return err
	}
	src, err := momentSource(rec, dir.Path(last))
	if err != nil {
		return err
	}
	return r.copier.UpdateImage(ctx, src, spare)
}

// makeEmptyImage makes the file for a standby's first copy. That of a thick image is written in place, as the volume's own is.
func makeEmptyImage(path string, thick bool) error {
	file, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE|os.O_TRUNC, 0o600)
	if err != nil {
		return err
	}
	if thick {
		err = filesystem.WriteInPlace(file)
	}
	return errors.Join(err, file.Close())
}
