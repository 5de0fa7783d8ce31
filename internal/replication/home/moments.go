package home

import (
	"context"
	"errors"
	"slices"

	"github.com/hostpath-csi/hostpath-csi/internal/copy/transfer"
	"github.com/hostpath-csi/hostpath-csi/internal/engine/live"
	"github.com/hostpath-csi/hostpath-csi/internal/engine/room"
	"github.com/hostpath-csi/hostpath-csi/internal/engine/snapshots"
	"github.com/hostpath-csi/hostpath-csi/internal/engine/volumes"
	"github.com/hostpath-csi/hostpath-csi/internal/engine/work"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/fspath"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/watchdog"
	"github.com/hostpath-csi/hostpath-csi/internal/replication/ownership"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/backing"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/disk"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/moments"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/snapshotter"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// Moments takes, lists and removes the clones that a volume's homes compare.
type Moments struct {
	work         *work.Worker
	volumes      *live.Volumes
	disks        *disk.Set
	backings     *backing.Node
	snapshotters snapshotter.Set
	copier       *transfer.Copier
	room         *room.Keeper
	storage      *volumes.Storage
	replayer     *volumes.Replayer
	sources      *volumes.Sources
	snapshotOps  *snapshots.Snapshots
	records      *Records
}

// differ returns how a volume's clones are kept. Its disk must be configured.
func (m *Moments) differ(rec *state.Volume) snapshotter.Differ {
	return m.snapshotters.For(snapshotter.OfVolume(rec), m.disks.Named(rec.Disk)).(snapshotter.Differ)
}

// withMoments runs fn with the lock of a volume's moments held, and with the volume pinned. fn is interrupted when the
// caller's context ends, or when a request needs the volume's storage to itself.
func (m *Moments) withMoments(caller context.Context, id string, fn func(context.Context, *live.Volume, moments.Dir) error) error {
	v, err := m.records.find(id)
	if err != nil {
		return err
	}
	unlock, err := m.volumes.LockMoments(caller, id)
	if err != nil {
		return err
	}
	return m.work.ForCaller(caller, unlock, func(ctx context.Context) error {
		ctx, end := v.BeginBackground(ctx)
		defer end()
		var unpin func()
		err := underLock(ctx, v, func() error {
			if !v.Record().IsHome() {
				return volume.NotFound("volume", id)
			}
			if _, err := m.disks.Usable(v.Record().Disk); err != nil {
				return err
			}
			if err := m.volumes.EnsureDurable(v); err != nil {
				return err
			}
			unpin = v.Pin()
			return nil
		})
		if err != nil {
			return err
		}
		defer unpin()
		m.snapshotOps.Moments().Reconcile(v.Record())
		defer func() { m.snapshotOps.Moments().Reconcile(v.Record()) }()
		if err = fn(ctx, v, m.volumes.MomentsOf(v.Record())); err != nil && ctx.Err() != nil && caller.Err() == nil {
			return volume.ErrPending.Errorf("its sync has given way to another request: try again")
		}
		return transfer.Explain(err)
	})
}

// clone copies a volume or one of its moments to a path in its directory of moments, durably. An image on a disk that
// no longer shares blocks is copied. A directory is not, since its copy would fail whenever it is written to.
func (m *Moments) clone(ctx context.Context, rec *state.Volume, src *transfer.Source, path string) error {
	d, kind := m.disks.Named(rec.Disk), m.differ(rec)
	to := snapshotter.Target{Disk: d, Path: path, Floor: d.Floor(rec.ID)}
	if rec.Kind != state.Image {
		err := kind.Clone(ctx, src, to)
		if errors.Is(err, errors.ErrUnsupported) {
			return volume.ErrPrecondition.Errorf("it has no instant snapshots any more, as when its workload has made a subvolume in it: remove that, or its standbys")
		}
		return err
	}
	// Raw block that is in use is never held still, and so can only be cloned whole.
	if sharer, shares := kind.(snapshotter.ExtentSharer); shares && (!rec.Block || !m.copier.IsInUse(src)) && m.volumes.MomentsOf(rec).TakeSpare(path) {
		return sharer.Refresh(ctx, src, path)
	}
	return snapshotter.Take(ctx, kind, src, to)
}

// cloneOrMakeEmpty makes what a delta is applied to: a clone of a moment or a snapshot, or without one empty storage.
func (m *Moments) cloneOrMakeEmpty(ctx context.Context, rec *state.Volume, from, path string) error {
	kind, made := m.differ(rec), volume.Storage{Path: path, Image: rec.Kind == state.Image, Thin: rec.Thin}
	if from == "" {
		return kind.MakeEmpty(made)
	}
	src, err := momentSource(rec, from)
	if err != nil {
		return err
	}
	if made.Image {
		return m.clone(ctx, rec, src, path)
	}
	to := snapshotter.Target{Disk: m.disks.Named(rec.Disk), Path: path}
	if err := kind.Clone(ctx, src, to); !errors.Is(err, errors.ErrUnsupported) {
		return err
	}
	// The disk has been restored from an archive, which has made a plain directory of the base.
	if err := kind.MakeEmpty(made); err != nil {
		return err
	}
	return kind.Copy(ctx, src, to)
}

// pin keeps a clone from being pruned until unpin is called. It may still be given up for room.
func (m *Moments) pin(ctx context.Context, id string, moment ownership.Moment) (unpin func(), err error) {
	err = m.withMoments(ctx, id, func(_ context.Context, v *live.Volume, dir moments.Dir) error {
		if !dir.Has(moment) {
			return errNoBase
		}
		unpin = stateOf(v).pin(moment)
		return nil
	})
	return unpin, err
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
func (m *Moments) Moments(rec *state.Volume) (c moments.Contents) {
	if d := m.disks.Named(rec.Disk); d != nil && d.Usable(watchdog.ShortWait) == nil {
		c, _ = m.volumes.MomentsOf(rec).List() // What cannot be read is not counted on.
		if rec.HasOnlyMoments() && m.IsTracked(rec) {
			c.Moments = m.withOffer(rec, c.Moments)
		}
	}
	return c
}

// CountBases returns how many moments a volume has, as clones or as bookmarks.
func (m *Moments) CountBases(rec *state.Volume) int {
	return len(moments.WithBookmarks(m.Moments(rec).Moments, m.logOf(rec).Names()))
}

// Hold has each of some nodes hold just the given moments of a volume.
func (m *Moments) Hold(rec *state.Volume, nodes []string, wanted []ownership.Moment) {
	m.snapshotOps.Moments().Hold(rec, nodes, wanted)
}

// Held returns the moments of a volume that any of some nodes holds.
func (m *Moments) Held(rec *state.Volume, nodes []string) []ownership.Moment {
	return m.snapshotOps.Moments().Held(rec, nodes)
}

// Prune removes the moments of a volume that no other home holds, but for its last. Without other homes, that goes too.
func (m *Moments) Prune(ctx context.Context, id string) error {
	return m.withMoments(ctx, id, func(ctx context.Context, v *live.Volume, dir moments.Dir) error {
		rec := v.Record()
		home := rec.Replica
		if home.Role == ownership.Primary && len(home.View.Homes) == 1 {
			m.dropBookmarks(rec, nil)
			return dir.Remove()
		}
		keep := append(slices.Concat(m.Held(rec, home.View.Others(home.Node)), stateOf(v).pinned()), home.History.Last())
		if _, isStaged := dir.Staged(home.History.Last()); !isStaged {
			m.dropBookmarks(rec, keep)
		}
		if err := m.keepSpare(ctx, rec, dir, keep); err != nil {
			return errors.Join(err, dir.DropSpare())
		}
		_, err := dir.Prune(keep)
		return err
	})
}

func (m *Moments) dropBookmarks(rec *state.Volume, keep []ownership.Moment) {
	m.logOf(rec).Drop(func(name string) bool {
		moment, isMoment := moments.OfBookmark(name)
		return isMoment && !slices.Contains(keep, moment)
	})
}

// keepSpare turns a moment that is not in keep into the spare, from which the next clone is made. The spare is at once
// made equal to the last moment, so that it takes no room of its own.
func (m *Moments) keepSpare(ctx context.Context, rec *state.Volume, dir moments.Dir, keep []ownership.Moment) error {
	last := rec.Replica.History.Last()
	sharer, shares := m.differ(rec).(snapshotter.ExtentSharer)
	if m.IsTracked(rec) {
		return dir.DropSpare()
	}
	if !shares || !sharer.RefreshesQuickly(m.disks.Named(rec.Disk)) || !dir.Has(last) {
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
	return sharer.Refresh(ctx, src, spare)
}
