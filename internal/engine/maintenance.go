package engine

import (
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/go-hclog"

	"github.com/hostpath-csi/hostpath-csi/internal/engine/live"
	"github.com/hostpath-csi/hostpath-csi/internal/engine/room"
	"github.com/hostpath-csi/hostpath-csi/internal/engine/snapshots"
	"github.com/hostpath-csi/hostpath-csi/internal/engine/volumes"
	"github.com/hostpath-csi/hostpath-csi/internal/engine/work"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/watchdog"
	"github.com/hostpath-csi/hostpath-csi/internal/records"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/backing"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/changes"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/disk"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/plugins"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

const (
	// replayWorkers bounds the replays that run at once for one plugin on one disk. Each such pair has its own
	// workers, so a plugin or a disk that hangs delays no other.
	replayWorkers  = 4
	expiryInterval = time.Second
)

// maintenance is what the engine does unasked: at the start, and then at intervals. Each disk has its own goroutines.
type maintenance struct {
	log              hclog.Logger
	work             *work.Worker
	chores           *work.Chores
	store            *records.Store
	volumes          *live.Volumes
	snapshots        *live.Snapshots
	disks            *disk.Set
	ballast          *disk.Ballast
	plugins          *plugins.Registry
	backings         *backing.Node
	changes          *changes.Logs
	room             *room.Keeper
	snapshotOps      *snapshots.Snapshots
	storage          *volumes.Storage
	volumeOps        *volumes.Volumes
	arrivals         *volumes.Arrivals
	deleted          *volumes.Deleted
	inline           *volumes.Inline
	deletedSnapshots *snapshots.Deleted

	replaying atomic.Int64
}

func newMaintenance(h Handle, deletedSnapshots *snapshots.Deleted, ballast *disk.Ballast) *maintenance {
	ops := h.Ops
	return &maintenance{
		log: h.Log, work: h.Work, chores: h.Chores, store: h.Store, volumes: h.Volumes, snapshots: h.Snapshots, disks: h.Disks,
		ballast: ballast, plugins: h.Plugins, backings: h.Backings, changes: h.Copier.Changes(), room: h.Room, snapshotOps: h.SnapshotOps, storage: ops.Storage,
		volumeOps: ops.Volumes, arrivals: ops.Arrivals, deleted: ops.Deleted, inline: ops.Inline, deletedSnapshots: deletedSnapshots,
	}
}

func (m *maintenance) start() {
	volumes, snapshots := m.volumes.All(), m.snapshots.All()
	m.replaying.Store(int64(len(volumes)))
	m.work.Go(func() { m.afterStart(volumes, snapshots) })
	m.work.Go(func() { m.changes.Run(m.work.Context()) })
	m.work.Go(func() {
		m.fingerprint()
		m.repeat(work.RetryInterval, m.fingerprint)
	})
	for _, d := range m.disks.All() {
		m.work.Go(func() { d.KeepPurging(m.work.Context(), m.ballast, m.log) })
		m.work.Go(func() { m.repeat(work.RetryInterval, func() { m.maintain(d) }) })
		m.work.Go(func() { m.repeat(expiryInterval, func() { m.deleted.Expire(d) }) })
		m.work.Go(func() { m.repeat(expiryInterval, func() { m.deletedSnapshots.Expire(d) }) })
		m.work.Go(func() { m.room.Watch(d) })
		m.work.Go(func() {
			m.tidy(d)
			m.repeat(work.RetryInterval, func() { m.tidy(d) })
		})
	}
}

func (m *maintenance) repeat(interval time.Duration, task func()) {
	for {
		select {
		case <-m.work.Context().Done():
			return
		case <-time.After(interval):
			task()
		}
	}
}

// afterStart reconciles the records that the start has loaded, and then looks over each disk.
func (m *maintenance) afterStart(volumes []*live.Volume, snapshots []*live.Snapshot) {
	type lane struct{ disk, plugin string }
	lanes := map[lane][]func(){}
	for _, v := range volumes {
		l := lane{v.Record().Disk, v.Record().Plugin}
		lanes[l] = append(lanes[l], func() {
			m.reconcileVolume(v)
			m.replaying.Add(-1)
		})
	}
	for _, s := range snapshots {
		l := lane{disk: s.Record().Disk}
		lanes[l] = append(lanes[l], func() { m.reconcileSnapshot(s) })
	}
	var all sync.WaitGroup
	for _, tasks := range lanes {
		var next atomic.Int64
		for range replayWorkers {
			all.Go(func() {
				for i := next.Add(1) - 1; i < int64(len(tasks)); i = next.Add(1) - 1 {
					tasks[i]()
				}
			})
		}
	}
	all.Wait()
	for _, d := range m.disks.All() {
		all.Go(func() { m.inspect(d) })
	}
	all.Wait()
	m.log.Info("replay has ended", "volumes", len(volumes))
}

// inspect clears up after the last run on one disk, and reports what has no record.
func (m *maintenance) inspect(d *disk.Disk) {
	if d.Usable(watchdog.ShortWait) == nil {
		m.snapshotOps.DropParts(d)
	}
	unrecorded := m.backings.FindUnrecorded(d, m.store.Has)
	unrecorded.Strays = slices.DeleteFunc(unrecorded.Strays, func(path string) bool { return m.snapshotOps.FinishLayerDelete(d, path) })
	for _, path := range unrecorded.Strays {
		m.log.Warn("found data without a record, and left it alone", "path", path)
	}
	if d.Usable(watchdog.ShortWait) == nil {
		unrecorded.RemoveUnfinished()
		for _, id := range unrecorded.HalfCopies {
			if err := m.arrivals.DropHalfCopy(m.work.Context(), d, id); m.isWorthLogging(err) {
				m.log.Error("the half copy of a move could not be removed", "path", d.VolumePath(id), "error", err)
			}
		}
		for _, s := range m.snapshots.All() {
			if s.Record().Disk == d.Name {
				m.snapshotOps.CheckData(d, s)
			}
		}
		m.inline.Sweep(d)
		m.store.CompactLog(d)
	}
}

// maintain retries the rollbacks and deletes that have failed on one disk, and keeps the disk in order.
func (m *maintenance) maintain(d *disk.Disk) {
	if d.Usable(watchdog.LongWait) != nil {
		return
	}
	for _, v := range m.volumes.All() {
		switch rec := v.Record(); {
		case rec.Disk != d.Name:
		case records.IsLeaving(rec.Phase), rec.Intent.Kind == state.Move && m.chores.HasFailed(rec.ID):
			m.reconcileVolume(v)
		case rec.IsStandby(), rec.Deleted != 0:
		case m.backings.Unallocated(rec) > 0:
			_ = m.volumes.ChangeRecord(m.work.Context(), v, func(ctx context.Context) error {
				m.storage.Reallocate(ctx, v)
				return nil
			})
		}
	}
	for _, s := range m.snapshots.All() {
		if rec := s.Record(); rec.Disk == d.Name && (records.IsLeaving(rec.Phase) || rec.Spare.Disk != "" && m.chores.HasFailed(rec.ID)) {
			m.reconcileSnapshot(s)
		} else if rec.Disk == d.Name {
			m.snapshotOps.CheckData(d, s)
		}
	}
	m.snapshotOps.DropParts(d)
	m.inline.Sweep(d)
	if d.Log.WantsCompaction() {
		m.store.CompactLog(d)
	}
	d.WakePurge()
}

// tidy has a loop of its own, since a merge of layers can take long.
func (m *maintenance) tidy(d *disk.Disk) {
	if d.Usable(watchdog.LongWait) == nil {
		m.snapshotOps.TidyLayers(d)
	}
}

func (m *maintenance) reconcileVolume(v *live.Volume) {
	err := m.volumes.ChangeRecord(m.work.Context(), v, func(ctx context.Context) error { return m.volumeOps.Reconcile(ctx, v) })
	switch rec := v.Record(); {
	case !m.isWorthLogging(err):
	case (!records.IsListed(rec.Phase) || rec.Phase == state.Deleting && rec.Deleted != 0) && !v.IsRemoved():
		m.chores.NoteUnremoved("an unfinished or deleted volume", rec.Name, rec.ID, rec.Disk, err)
	default:
		m.log.Error("replay failed", "name", rec.Name, "id", v.WholeID(), "error", err)
	}
}

func (m *maintenance) reconcileSnapshot(s *live.Snapshot) {
	err := m.work.Do(m.work.Context(), s.Lock, func(ctx context.Context) error { return m.snapshotOps.Reconcile(ctx, s) })
	if m.isWorthLogging(err) {
		m.snapshotOps.NoteUnremoved(s, err)
	}
}

func (m *maintenance) isWorthLogging(err error) bool {
	return err != nil && !errors.Is(err, records.ErrRemoved) && !m.work.IsStop(err)
}

func (m *maintenance) fingerprint() {
	used := map[string]bool{}
	for _, v := range m.volumes.All() {
		if rec := v.Record(); !rec.Borrowed {
			used[rec.Plugin] = true
		}
	}
	m.plugins.Refresh(m.work.Context(), used)
}
