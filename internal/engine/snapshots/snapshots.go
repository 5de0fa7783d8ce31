// Package snapshots takes, keeps and deletes the snapshots of volumes: those of users, of groups and of schedules, the
// temporary ones that are only read, and the moments that syncs send. How one is stored is up to the volume's snapshotter.
//
// All have the same record, state.Snapshot, whose holds say who keeps it: a user, the schedule or another home. It is
// deleted when the last is released (delete.go). A reader's hold is a pin in memory, which refuses that until it ends.
//
// A user's snapshot begins at CreateSnapshot in pkg/controller, which calls Snapshots.Create. A scheduled one begins in
// the package schedule. Both pin the volume and call Snapshots.Take (capture.go), which finds the room, records the
// intent, has the snapshotter copy the volume to snapshots/ID or layers/VOLUME/ID on its disk, and records that the snapshot is ready.
package snapshots

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"sync"
	"time"

	"github.com/hashicorp/go-hclog"

	"github.com/hostpath-csi/hostpath-csi/internal/copy/blocks"
	"github.com/hostpath-csi/hostpath-csi/internal/copy/transfer"
	"github.com/hostpath-csi/hostpath-csi/internal/copy/tree"
	"github.com/hostpath-csi/hostpath-csi/internal/engine/live"
	"github.com/hostpath-csi/hostpath-csi/internal/engine/room"
	"github.com/hostpath-csi/hostpath-csi/internal/engine/work"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/fspath"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/watchdog"
	"github.com/hostpath-csi/hostpath-csi/internal/records"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/backing"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/disk"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/plugins"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/snapshotter"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/internal/volume/ident"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// Snapshots are the operations on snapshots.
type Snapshots struct {
	nodeKey      string
	log          hclog.Logger
	work         *work.Worker
	chores       *work.Chores
	store        *records.Store
	volumes      *live.Volumes
	snapshots    *live.Snapshots
	disks        *disk.Set
	ballast      *disk.Ballast
	plugins      *plugins.Registry
	backings     *backing.Node
	snapshotters snapshotter.Set
	copier       *transfer.Copier
	room         *room.Keeper
	pinVolume    PinVolume
	moments      *Moments
	parts        sync.Map // has the paths of those that are being filled as its keys
}

// PinVolume opens a volume as the source of a copy.
type PinVolume func(ctx context.Context, id string) (*transfer.Source, error)

// Config is what the operations on snapshots work with.
type Config struct {
	NodeKey      string
	Log          hclog.Logger
	Work         *work.Worker
	Chores       *work.Chores
	Store        *records.Store
	Volumes      *live.Volumes
	Snapshots    *live.Snapshots
	Disks        *disk.Set
	Ballast      *disk.Ballast
	Plugins      *plugins.Registry
	Backings     *backing.Node
	Snapshotters snapshotter.Set
	Copier       *transfer.Copier
	Room         *room.Keeper
	PinVolume    PinVolume
}

// New returns the operations on a node's snapshots, on groups of them, and on those that are deleted.
func New(cfg Config) (*Snapshots, *Groups, *Deleted) {
	ss := &Snapshots{
		nodeKey: cfg.NodeKey, log: cfg.Log, work: cfg.Work, chores: cfg.Chores, store: cfg.Store, volumes: cfg.Volumes,
		snapshots: cfg.Snapshots, disks: cfg.Disks, ballast: cfg.Ballast, plugins: cfg.Plugins, backings: cfg.Backings,
		snapshotters: cfg.Snapshotters, copier: cfg.Copier, room: cfg.Room, pinVolume: cfg.PinVolume,
	}
	ss.moments = &Moments{
		nodeKey: cfg.NodeKey, log: cfg.Log, work: cfg.Work, store: cfg.Store, volumes: cfg.Volumes, snapshots: cfg.Snapshots, disks: cfg.Disks, changes: cfg.Copier.Changes(),
	}
	groups := &Groups{
		nodeKey: cfg.NodeKey, work: cfg.Work, store: cfg.Store, snapshots: cfg.Snapshots, copier: cfg.Copier, snapshotOps: ss,
	}
	return ss, groups, &Deleted{work: cfg.Work, chores: cfg.Chores, store: cfg.Store, snapshots: cfg.Snapshots, disks: cfg.Disks, snapshotOps: ss}
}

// longestCallerWait is how long a create may block before it returns ErrPending. The wait is short because Nomad holds
// one lock for the whole cluster during the call.
const longestCallerWait = 20 * time.Second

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
	return runCopy(ctx, ss.work, ss.snapshots.NameLock(name), work.Attempt{Noun: "snapshot", Name: name, Request: fmt.Sprint(volumeID, fuzzy)}, func(ctx context.Context) (volume.Snapshot, error) {
		return ss.create(ctx, name, volumeID, fuzzy)
	})
}

// runCopy is work.Run with a limit on the caller's wait. After longestCallerWait it returns ErrPending, and fn goes on.
func runCopy[T any](ctx context.Context, w *work.Worker, lock work.Lock, key work.Attempt, fn func(context.Context) (T, error)) (T, error) {
	caller, cancel := context.WithTimeout(ctx, longestCallerWait)
	defer cancel()
	made, err := work.Run(caller, w, lock, func(ctx context.Context) (T, error) {
		return work.WithCachedFailure(caller, w, key, func() (T, error) { return fn(ctx) })
	})
	if errors.Is(err, context.DeadlineExceeded) && caller.Err() != nil && ctx.Err() == nil {
		err = volume.ErrPending.Errorf("it is still being copied: repeat the request to get the result")
	}
	return made, volume.About(key.Noun, key.Name, err)
}

func (ss *Snapshots) create(ctx context.Context, name, volumeID string, fuzzy bool) (none volume.Snapshot, _ error) {
	if s := ss.snapshots.ByName(name); s != nil {
		if err := ss.repeatCreate(ctx, s, volumeID, fuzzy); !s.IsRemoved() {
			return volume.DescribeSnapshot(s.Record()), err
		}
	}
	src, err := ss.pinVolume(ctx, volumeID)
	if err != nil {
		return none, err
	}
	defer src.Close()
	src.Fuzzy = fuzzy
	s, err := ss.Take(ctx, src, name, state.User)
	if errors.Is(err, tree.ErrChanged) {
		if v, gone := ss.volumes.Find(volumeID); gone == nil {
			err = volume.SuggestConversion(v.Record(), err)
		}
	}
	if err != nil {
		return none, err
	}
	return volume.DescribeSnapshot(s.Record()), nil
}

// repeatCreate answers a create whose name belongs to s. If s is unfinished or half deleted, repeatCreate removes s.
func (ss *Snapshots) repeatCreate(ctx context.Context, s *live.Snapshot, volumeID string, fuzzy bool) error {
	unlock, err := s.Lock(ctx)
	if err != nil {
		return err
	}
	defer unlock()
	if err := ss.Reconcile(ctx, s); err != nil || s.IsRemoved() {
		return err
	}
	if existing := volume.DescribeSnapshot(s.Record()); existing.VolumeID != volumeID || s.Record().Fuzzy != fuzzy {
		return volume.ErrExists.Errorf("it already exists, of volume %s or with other parameters: choose another name", existing.VolumeID)
	}
	return s.RewriteIfUncertain()
}

// Reconcile removes a snapshot that is not ready. An interrupted copy is never resumed, because the instant that it was
// to show has passed. The caller holds the snapshot's lock.
func (ss *Snapshots) Reconcile(ctx context.Context, s *live.Snapshot) error {
	rec := s.Record()
	if of := ss.volumes.RecordOf(rec.VolumeID); rec.IsMoment() && (of == nil || of.Disk != rec.Disk) {
		return ss.store.Commit("moment.record", s.Remove()) // The state is an old copy, and the start has found that the volume has left.
	}
	if rec.Phase == state.Ready {
		ss.releaseSharedRoom(s)
		return ss.dropSpare(ctx, s)
	}
	d, err := ss.disks.Usable(rec.Disk)
	if err != nil {
		return err
	}
	// Only a ready snapshot is in the record log. If the log's record is the later, the state is an old copy, and the
	// snapshot has been finished since, or has been copied here again.
	logged := ss.store.LogOfInterrupted(d).Snapshots[rec.ID]
	if logged == nil || logged.Revision < rec.Revision || logged.Revision == rec.Revision && rec.Phase != state.Creating {
		return ss.destroy(ctx, s)
	}
	later := *logged
	if other := ss.snapshots.ByName(later.Name); other != nil && other != s {
		later.Name = later.ID
	}
	return s.Save("snapshot.ready", later)
}

// releaseSharedRoom frees what format 1 reserved for an image that shares its blocks. No migration can do that, since
// only the disk can tell, and it may be absent then.
func (ss *Snapshots) releaseSharedRoom(s *live.Snapshot) {
	rec := *s.Record()
	d := ss.disks.Named(rec.Disk)
	if d == nil || rec.Reserved == 0 {
		return
	}
	if rec.Kind == state.Image && ss.plugins.Builtin(rec.Plugin) != nil && d.Usable(watchdog.LongWait) == nil && d.CanShare(d.Dir) {
		rec.Reserved = 0
		s.Remember(rec)
	}
}

// CheckData reports a ready snapshot whose data is missing, or known to be damaged. Otherwise that would show only when it is needed.
func (ss *Snapshots) CheckData(d *disk.Disk, s *live.Snapshot) {
	rec := s.Record()
	key := rec.ID + "/data"
	ss.chores.Succeed(key)
	// A delete changes the record before it removes the data.
	if rec.Phase == state.Ready && rec.Deleted == 0 && !rec.IsMoment() {
		if problem := ss.dataProblem(d, rec); problem != nil && d.Usable(watchdog.ShortWait) == nil {
			ss.chores.Fail(key, d.Name, problem)
		}
	}
	if s.Record() != rec {
		ss.chores.Succeed(key)
	}
}

func (ss *Snapshots) dataProblem(d *disk.Disk, rec *state.Snapshot) *volume.Problem {
	if fspath.IsAbsent(d.PathOf(rec)) {
		return volume.NewImpairment(volume.SnapshotGone, "the data of snapshot %q is gone from %s: bring it back, run \"hostpath-csi volume verify\" for its volume if that has another home, or delete the snapshot", rec.Name, d.PathOf(rec))
	}
	if !rec.Layered {
		return nil
	}
	if err := ss.snapshotters.Layers().Damage(d.PathOf(rec)); errors.Is(err, volume.ErrDamaged) {
		return volume.NewImpairment(volume.SnapshotDamaged, "snapshot %q may not be whole, since %v; run \"hostpath-csi volume verify\" for its volume, which repairs it from another home, or delete the snapshot", rec.Name, err)
	}
	return nil
}

// Pin opens a snapshot as the source of a copy. It cannot be deleted until the source is closed.
func (ss *Snapshots) Pin(ctx context.Context, id string) (*transfer.Source, error) {
	if ident.IsBackupID(id) {
		return nil, volume.ErrInvalid.Errorf("%s is a backup, which only a new volume can be made from: use \"hostpath-csi backup restore\"", id)
	}
	snapshot, err := ss.snapshots.Find(id)
	if err != nil {
		return nil, err
	}
	d, err := ss.disks.Usable(snapshot.Record().Disk)
	if err != nil {
		return nil, volume.About("snapshot", snapshot.Record().Name, err)
	}
	unlock, err := snapshot.Lock(ctx)
	if err == nil {
		defer unlock()
	}
	rec := snapshot.Record()
	switch {
	case errors.Is(err, records.ErrRemoved) || rec.Phase != state.Ready || rec.Deleted != 0:
		return nil, volume.NotFound("snapshot", id)
	case err != nil:
		return nil, err
	}
	if _, err := volume.KindAt(d.PathOf(rec)); err != nil {
		return nil, volume.ErrPrecondition.Errorf("the data of snapshot %q is gone (%w): bring it back, or delete the snapshot", rec.Name, err)
	}
	src := ss.sourceOf(d, rec)
	src.Content.Owner, src.Unpin = ss.volumes.OwnerOr(rec.Owner, rec.VolumeID), snapshot.Pin()
	return src, nil
}

func (ss *Snapshots) sourceOf(d *disk.Disk, rec *state.Snapshot) *transfer.Source {
	image := rec.Kind == state.Image
	src := &transfer.Source{
		Content: &volume.Content{
			Plugin: rec.Plugin, Image: image, Filesystem: rec.Filesystem, Bytes: rec.Bytes, FilesystemBytes: rec.FilesystemBytes,
			LeastBytes: rec.LeastBytes, SectorBytes: rec.SectorBytes, ChargedBytes: rec.ChargedBytes, Owner: rec.Owner,
			Advisory: !image, // A disk that compresses makes a tree larger than it measures.
		},
		Storage: volume.Storage{ID: rec.ID, Name: rec.Name, Path: d.PathOf(rec), Image: image, Filesystem: rec.Filesystem, Thin: true, SectorBytes: rec.SectorBytes},
		Disk:    rec.Disk, WasFrozen: rec.Frozen,
	}
	if rec.Layered {
		src.OpenLayers = func() (blocks.Image, error) { return ss.snapshotters.Layers().Open(d.PathOf(rec), nil) }
	}
	return src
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
