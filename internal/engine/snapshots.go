package engine

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"slices"
	"strings"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/linux/durable"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/fspath"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/watchdog"
	"github.com/hostpath-csi/hostpath-csi/internal/records"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/disk"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/trash"
	"github.com/hostpath-csi/hostpath-csi/internal/support/fault"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/internal/volume/ident"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// Snapshots are the operations on snapshots.
type Snapshots struct {
	*parts
	sources *sources
}

// snapshotPatience is how long a caller is kept waiting. Nomad holds one lock for the whole cluster meanwhile.
const snapshotPatience = 20 * time.Second

// Create snapshots a volume, or returns the snapshot of that name if it is of that volume. If that takes long it
// returns ErrPending and carries on.
func (ss *Snapshots) Create(ctx context.Context, name, volumeID string, parameters map[string]string) (volume.Snapshot, error) {
	if err := volume.CheckName(name); err != nil {
		return volume.Snapshot{}, err
	}
	fuzzy, err := volume.ParseConsistency(parameters)
	if err != nil {
		return volume.Snapshot{}, volume.About("snapshot", name, err)
	}
	return runCopy(ctx, ss.work, ss.snapshots.NameLock(name), attempt{"snapshot", name, fmt.Sprint(volumeID, fuzzy)}, func(ctx context.Context) (volume.Snapshot, error) {
		return ss.create(ctx, name, volumeID, fuzzy)
	})
}

// runCopy is run for the making of snapshots, whose caller is not kept waiting for long.
func runCopy[T any](ctx context.Context, w *worker, lock lockFunc, key attempt, fn func(context.Context) (T, error)) (T, error) {
	caller, cancel := context.WithTimeout(ctx, snapshotPatience)
	defer cancel()
	made, err := run(caller, w, lock, func(ctx context.Context) (T, error) {
		return withCachedFailure(caller, w, key, func() (T, error) { return fn(ctx) })
	})
	if errors.Is(err, context.DeadlineExceeded) && caller.Err() != nil && ctx.Err() == nil {
		err = volume.ErrPending.Errorf("it is still being copied: repeat the request to get the result")
	}
	return made, volume.About(key.noun, key.name, err)
}

func (ss *Snapshots) create(ctx context.Context, name, volumeID string, fuzzy bool) (none volume.Snapshot, _ error) {
	if s := ss.snapshots.ByName(name); s != nil {
		if err := ss.repeatCreate(ctx, s, volumeID, fuzzy); !s.IsRemoved() {
			return volume.DescribeSnapshot(s.Record()), err
		}
	}
	src, err := ss.sources.pinVolume(ctx, volumeID)
	if err != nil {
		return none, err
	}
	defer src.Close()
	src.Fuzzy = fuzzy
	c := &capture{Snapshots: ss, source: src}
	if err := c.keep(ctx, name, state.User); err != nil {
		return none, err
	}
	return volume.DescribeSnapshot(&c.rec), nil
}

// repeatCreate answers a create whose name is held. If the holder is on its way out, it is removed.
func (ss *Snapshots) repeatCreate(ctx context.Context, s *liveSnapshot, volumeID string, fuzzy bool) error {
	unlock, err := s.Lock(ctx)
	if err != nil {
		return err
	}
	defer unlock()
	if err := ss.reconcile(ctx, s); err != nil || s.IsRemoved() {
		return err
	}
	if existing := volume.DescribeSnapshot(s.Record()); existing.VolumeID != volumeID || s.Record().Fuzzy != fuzzy {
		return volume.ErrExists.Errorf("it already exists, of volume %s or with other parameters: choose another name", existing.VolumeID)
	}
	return s.RewriteIfUncertain()
}

// reconcile removes a snapshot that is not ready: its moment has passed, so a copy is never resumed. Its lock is held.
func (ss *Snapshots) reconcile(ctx context.Context, s *liveSnapshot) error {
	rec := s.Record()
	if rec.Phase == state.Ready {
		ss.releaseSharedRoom(s)
		return nil
	}
	d, err := ss.disks.Usable(rec.Disk)
	if err != nil {
		return err
	}
	// As in Volumes.resumeCreate, the state may be older than the disk.
	if rec.Phase == state.Creating {
		if logged := ss.interrupted[d]().Snapshots[rec.ID]; logged != nil {
			return s.Save("snapshot.ready", *logged)
		}
	}
	return ss.destroy(ctx, s)
}

// releaseSharedRoom frees what the first release reserved for a snapshot that shares its blocks.
func (ss *Snapshots) releaseSharedRoom(s *liveSnapshot) {
	rec := *s.Record()
	d := ss.disks.Named(rec.Disk)
	if d == nil || rec.Reserved == 0 {
		return
	}
	ofImageFile := rec.Kind == state.Image && ss.plugins.Builtin(rec.Plugin) != nil
	if rec.Native || ofImageFile && d.Usable(watchdog.LongWait) == nil && d.CanShare(d.Dir) {
		rec.Reserved = 0
		s.Remember(rec)
	}
}

// Delete removes a snapshot. It succeeds if there is none.
func (ss *Snapshots) Delete(ctx context.Context, id string) error {
	return ss.DeleteKeeping(ctx, id, forGood)
}

// DeleteKeeping is Delete, but keeps the snapshot for an undelete for some time.
func (ss *Snapshots) DeleteKeeping(ctx context.Context, id string, keep time.Duration) error {
	s, err := ss.snapshots.Find(id)
	if err == nil && s.Record().Group.ID != "" {
		return volume.ErrInvalid.Errorf("snapshot %q is part of the group snapshot %q, and cannot be deleted alone: delete the group, as with \"hostpath-csi snapshot delete --group\"", s.Record().Name, s.Record().Group.Name)
	}
	if err == nil {
		err = volume.About("snapshot", s.Record().Name, ss.work.do(ctx, s.Lock, func(ctx context.Context) error {
			switch rec := s.Record(); {
			case rec.Deleted != 0:
				return s.RewriteIfUncertain() // This call has waited behind another.
			case keep != forGood && rec.Phase == state.Ready:
				return ss.keep(s, keep)
			}
			return ss.delete(ctx, s)
		}))
	}
	if errors.Is(err, volume.ErrNotFound) {
		return nil
	}
	return err
}

func (ss *Snapshots) delete(ctx context.Context, s *liveSnapshot) error {
	if err := ss.checkDeletable(s); err != nil {
		return err
	}
	if err := ss.store.Commit("snapshot.delete.intent", beginDeleting([]*liveSnapshot{s})...); err != nil {
		return err
	}
	return ss.destroy(ctx, s)
}

// checkDeletable refuses the delete of a snapshot whose disk is absent, or that is still to be read.
func (ss *Snapshots) checkDeletable(s *liveSnapshot) error {
	rec := s.Record()
	if _, err := ss.disks.Usable(rec.Disk); err != nil {
		return err
	}
	if v := ss.volumeRecord(rec.VolumeID); v != nil && isWrittenOver(v) && v.Deleted == 0 && (v.Intent.Snapshot == rec.ID || v.Intent.Replaced == rec.ID) {
		return volume.ErrPrecondition.Errorf("the revert of volume %q needs it: delete it again when that has ended", v.Name)
	}
	return s.CheckUnpinned()
}

// lockAll takes the locks of snapshots, in the order of their IDs, and returns those that are still there.
func lockAll(ctx context.Context, wanted []*liveSnapshot) (locked []*liveSnapshot, unlock func(), err error) {
	var unlocks []func()
	unlock = func() {
		for _, one := range unlocks {
			one()
		}
	}
	slices.SortFunc(wanted, func(a, b *liveSnapshot) int { return strings.Compare(a.WholeID(), b.WholeID()) })
	for _, s := range wanted {
		switch one, err := s.Lock(ctx); {
		case err == nil:
			locked, unlocks = append(locked, s), append(unlocks, one)
		case !errors.Is(err, records.ErrRemoved):
			unlock()
			return nil, nil, err
		}
	}
	return locked, unlock, nil
}

// beginDeleting returns the changes that begin the delete of locked snapshots.
func beginDeleting(snapshots []*liveSnapshot) (changes []records.Change) {
	for _, s := range snapshots {
		if rec := *s.Record(); records.IsListed(rec.Phase) {
			rec.Phase = state.Deleting
			changes = append(changes, s.Put(rec))
		}
	}
	return changes
}

// abandon removes a snapshot that never became Ready, now or else in a later round of the maintenance.
func (ss *Snapshots) abandon(s *liveSnapshot) {
	rec := *s.Record()
	if rec.Phase = state.Abandoned; s.Save("snapshot.abandon", rec) != nil {
		s.Remember(rec)
	}
	if err := ss.destroy(ss.work.ctx, s); err != nil {
		ss.logUnremoved(s, err)
	}
}

func (ss *Snapshots) logUnremoved(s *liveSnapshot, err error) {
	ss.noteUnremoved("a snapshot that is no longer wanted", s.Record().Name, s.Record().ID, s.Record().Disk, err)
}

// destroy removes a snapshot's data, and then its record. The data is the entry snapshots/ID, so it is always ours.
func (ss *Snapshots) destroy(ctx context.Context, s *liveSnapshot) error {
	rec := s.Record()
	d, err := ss.disks.Usable(rec.Disk)
	if err != nil {
		return err
	}
	if err := s.PrepareRemoval(); err != nil {
		return err
	}
	if err := ss.ballast.Spend(func() error { return d.Write(ctx, func() error { return ss.removeData(ctx, d, rec) }) }); err != nil {
		return err
	}
	fault.Point("snapshot.delete.data")
	if err := durable.Sync(d.SnapshotsDir()); err != nil {
		return err
	}
	d.WakePurge()
	ss.room.noteRemoval(rec.Disk, rec.ID)
	if err := ss.store.Commit("snapshot.delete.record", s.Remove()); err != nil {
		return err
	}
	ss.chores.succeed(rec.ID)
	ss.checkSnapshotData(d, s)
	return nil
}

func (ss *Snapshots) removeData(ctx context.Context, d *disk.Disk, rec *state.Snapshot) error {
	path := d.SnapshotPath(rec.ID)
	if fspath.IsAbsent(path) {
		return nil
	}
	// An unfinished record says Native even if the plugin declined and a copy was begun.
	if cloner := ss.plugins.Cloner(rec.Plugin); cloner != nil && rec.Native && cloner.Discard(ctx, path) == nil {
		return nil
	}
	return trash.Move(path, d.TrashDir())
}

// Get returns a snapshot.
func (ss *Snapshots) Get(id string) (volume.Snapshot, error) {
	s, err := ss.snapshots.Find(id)
	if err != nil {
		return volume.Snapshot{}, err
	}
	return volume.DescribeSnapshot(s.Record()), nil
}

// Holds reports whether a snapshot has the name, even one that is still being made or removed.
func (ss *Snapshots) Holds(name string) bool { return ss.snapshots.ByName(name) != nil }

// List returns the snapshots after an ID, in the order of their IDs: of one volume, or of all if volumeID is empty.
// A limit of 0 means all.
func (ss *Snapshots) List(volumeID, afterID string, limit int) []volume.Snapshot {
	local, _, _ := ident.Split(volumeID)
	page := ss.snapshots.Page(afterID, limit, func(rec *state.Snapshot) bool {
		return volumeID == "" || rec.VolumeID == local && volume.DescribeSnapshot(rec).VolumeID == volumeID
	})
	list := make([]volume.Snapshot, len(page))
	for i, rec := range page {
		list[i] = volume.DescribeSnapshot(rec)
	}
	return list
}

// After yields all the snapshots after an ID, without holding them all in memory.
func (ss *Snapshots) After(afterID string) iter.Seq[volume.Snapshot] {
	list := func(afterID string, limit int) []volume.Snapshot { return ss.List("", afterID, limit) }
	return volume.Paged(afterID, list, func(s volume.Snapshot) string { return s.ID })
}
