package volumes

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/hashicorp/go-hclog"

	"github.com/hostpath-csi/hostpath-csi/internal/copy/transfer"
	"github.com/hostpath-csi/hostpath-csi/internal/engine/live"
	"github.com/hostpath-csi/hostpath-csi/internal/engine/room"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/durable"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/fspath"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/holders"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/watchdog"
	"github.com/hostpath-csi/hostpath-csi/internal/records"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/backing"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/changes"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/disk"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/snapshotter"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// Storage has the steps on a volume's storage that several operations share. The caller holds the volume's lock.
type Storage struct {
	log          hclog.Logger
	store        *records.Store
	disks        *disk.Set
	ballast      *disk.Ballast
	backings     *backing.Node
	snapshotters snapshotter.Set
	copier       *transfer.Copier
	attacher     volume.Attacher
	room         *room.Keeper
}

// Pin opens a volume whose lock is held, and whose storage has been located.
func (st *Storage) Pin(v *live.Volume) (_ *transfer.Source, err error) {
	rec := v.Record()
	content := &volume.Content{
		Plugin: rec.Plugin, Image: rec.Kind != state.Directory, Filesystem: rec.Filesystem, Bytes: rec.Bytes, FilesystemBytes: rec.FilesystemBytes,
		LeastBytes: st.leastRequest(v), SectorBytes: rec.SectorBytes, Advisory: !rec.Enforced, Owner: rec.Owner,
	}
	if content.Image {
		// A plugin may have made more than the recorded size, and all of it must be copied.
		if content.Bytes, err = fspath.Size(st.backings.Path(rec)); err != nil {
			return nil, volume.About("source volume", rec.Name, err)
		}
	}
	return &transfer.Source{
		Content: content, Storage: st.backings.Storage(rec), Disk: rec.Disk, Live: true, Enforced: rec.Enforced, Unpin: v.Pin(),
		Protected: volume.IsProtected(rec) && st.copier.Changes().Check() == nil,
	}, nil
}

// changesOf returns the bookmarks of a volume's image. Whatever changes the image's file, but not through its loop
// device, must go through them.
func (st *Storage) changesOf(rec *state.Volume) changes.Log {
	return st.copier.Changes().Of(rec.ID, st.backings.Path(rec))
}

// leastRequest returns a size that is enough to ask for in a copy of a volume, and no more than was asked for the
// volume itself: Kubernetes refuses to restore into a claim below a snapshot's size.
func (st *Storage) leastRequest(v *live.Volume) int64 {
	rec := v.Record()
	if rec.Requested > 0 || rec.Bytes == 0 {
		return min(rec.Requested, rec.Bytes)
	}
	// The record is of the first release, and has only what the request was rounded to.
	if plugin, err := v.Plugin(); err == nil && rec.Managed {
		if plan, err := st.backings.Plan(plugin, rec, volume.Bounds(volume.Range{Min: 1}, 0)); err == nil && plan.Bytes >= rec.Asked.Min {
			return 1
		}
	}
	return max(rec.Asked.Min-volume.MiB+1, 1)
}

// CheckIdle makes sure that nothing on the machine uses a volume. Its lock is held.
func (st *Storage) CheckIdle(ctx context.Context, v *live.Volume) error {
	if mounts := st.attacher.Mounts(v.Record().ID); len(mounts) > 0 {
		return volume.InUseAt(mounts[0])
	}
	return asInUse(st.release(ctx, v))
}

func asInUse(err error) error {
	if errors.Is(err, volume.ErrPrecondition) {
		return fmt.Errorf("%w: %w", volume.ErrInUse, err)
	}
	return err
}

// release frees what an unused volume still holds. It searches the whole machine for users, since the storage is about to
// be replaced, and will not wait in the trash until they have gone.
func (st *Storage) release(ctx context.Context, v *live.Volume) error {
	if err := st.checkNoWorker(v.Record()); err != nil {
		return err
	}
	s := st.backings.Storage(v.Record())
	s.External = true
	if fspath.IsAbsent(s.Path) {
		s.Path = ""
	}
	return st.attacher.Release(ctx, s)
}

// checkNoWorker refuses a directory in which a process works by the volume's own path, and not through a mount. What that
// process wrote after a revert, a move or a conversion would go to the old directory, and be lost without an error.
func (st *Storage) checkNoWorker(rec *state.Volume) error {
	path := st.backings.Path(rec)
	if rec.Kind != state.Directory || path == "" {
		return nil
	}
	var uniqueEnd string
	if rec.Managed {
		uniqueEnd = filepath.Base(filepath.Dir(path)) + "/" + rec.ID
	}
	if pid := holders.WorkerIn(path, uniqueEnd); pid != 0 {
		return volume.ErrPrecondition.Errorf("process %d works in %s: end it, then try again", pid, path)
	}
	return nil
}

// Fill makes new, durable storage for a built-in volume at a path on the disk of rec, with a source's content and the
// volume's size. A thick image gets its room only once the old one has gone. The caller saves rec, whose ExcessBytes it sets.
func (st *Storage) Fill(ctx context.Context, v *live.Volume, rec *state.Volume, src *transfer.Source, path string) error {
	d := st.disks.Named(rec.Disk)
	kind, to := st.snapshotters.For(snapshotter.OfVolume(rec), d), snapshotter.Target{Disk: d, Path: path, Floor: d.Floor(rec.ID)}
	if src.SharesWith(d) {
		to.Floor = nil // The copy takes no room, and so may be made on a disk that is down to its reserve.
	}
	if rec.Kind == state.Image {
		if err := snapshotter.Take(ctx, kind, src, to); err != nil {
			return err
		}
		return Lengthen(path, max(rec.Bytes, src.Content.Bytes))
	}
	plugin, err := v.Plugin()
	if err != nil {
		return err
	}
	err = kind.Clone(ctx, src, to)
	cloned := err == nil
	if !cloned && !errors.Is(err, errors.ErrUnsupported) {
		return err
	}
	req := st.backings.Request(rec, rec.Asked)
	req.Path, req.First, req.HadBytes = path, true, 0
	if _, err := v.Backing().Create(ctx, plugin, rec, req); err != nil {
		return err
	}
	var fill func() error
	if !cloned {
		fill = func() error { return kind.Copy(ctx, src, to) }
	}
	if err := st.backings.FillQuota(ctx, v.Backing(), rec, req, src, fill); err != nil {
		return err
	}
	return durable.SyncFilesystem(path)
}

// Lengthen gives an image its volume's size, durably.
func Lengthen(image string, bytes int64) error {
	if err := os.Truncate(image, bytes); err != nil {
		return err
	}
	return durable.Sync(image)
}

// Reallocate fills the holes of a thick image if its disk has the room, and measures the headroom of any volume.
// That changes no data, so the volume may be in use; but a copy would take it for a write. The volume's lock is held.
func (st *Storage) Reallocate(ctx context.Context, v *live.Volume) {
	if v.CheckUnpinned() != nil {
		st.room.Measure(ctx, v)
		return
	}
	st.AllocateNew(ctx, v)
}

// AllocateNew is Reallocate for storage that has just been put in place, and that no copy can be reading yet.
func (st *Storage) AllocateNew(ctx context.Context, v *live.Volume) {
	defer st.room.Measure(ctx, v)
	rec := v.Record()
	holes := st.backings.Unallocated(rec)
	if holes == 0 {
		return
	}
	plugin, _ := v.Plugin()
	refiller, refills := plugin.(volume.Refiller)
	if !refills {
		return
	}
	// If there is no room, the volume's health says so.
	_ = st.disks.Named(rec.Disk).FillHoles(rec.ID, holes, func() error {
		if err := st.changesOf(rec).Preserve(func() error { return refiller.Refill(ctx, st.backings.Request(rec, rec.Asked)) }); err != nil {
			st.log.Warn("a thick image has holes, which could not be allocated", "name", rec.Name, "id", rec.ID, "error", err)
		} else {
			st.log.Info("allocated the holes of a thick image", "name", rec.Name, "id", rec.ID, "bytes", holes)
		}
		return nil
	})
}

// CheckRoomToProtect returns ErrNoRoom if a scheduled snapshot of a volume, or else a moment, would be refused for lack
// of room now. The volume's lock is held.
func (st *Storage) CheckRoomToProtect(ctx context.Context, v *live.Volume, forSchedule bool) error {
	rec := v.Record()
	d := st.disks.Named(rec.Disk)
	if d == nil || records.Reservation(rec) == 0 || d.Usable(watchdog.ShortWait) != nil {
		return nil
	}
	src, err := st.Pin(v)
	if err != nil {
		return nil //nolint:nilerr // The volume's health says what is wrong with its storage.
	}
	defer src.Close()
	if st.copier.CanTrack(src) {
		if forSchedule {
			_, err = st.room.Find(ctx, d, func(space disk.Space) error { return st.room.CheckLayer(ctx, src, space) })
		}
		return err
	}
	c := st.room.Claim(ctx, src, d)
	if c == nil {
		return nil
	}
	defer c.End()
	_, err = st.room.Find(ctx, d, func(space disk.Space) error {
		if space.Kept() == 0 {
			return nil
		}
		return space.CheckHeadroom()
	})
	return err
}
