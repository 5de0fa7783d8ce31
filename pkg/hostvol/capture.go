package hostvol

import (
	"cmp"
	"context"
	"errors"
	"io/fs"
	"os"
	"time"

	"github.com/google/uuid"

	"github.com/hostpath-csi/hostpath-csi/internal/durable"
	"github.com/hostpath-csi/hostpath-csi/internal/fault"
	"github.com/hostpath-csi/hostpath-csi/internal/trash"
	"github.com/hostpath-csi/hostpath-csi/internal/tree"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// capture records an intent and copies a volume into a snapshot, which is durable but not yet Ready.
// With nativeOnly, it returns errors.ErrUnsupported instead of copying a tree.
func (m *Manager) capture(ctx context.Context, name string, src *source, nativeOnly bool) (*snapshot, error) {
	if err := m.recentFailure(src); err != nil {
		return nil, err
	}
	content := src.described
	rec := state.Snapshot{
		ID: uuid.NewString(), Name: name, Phase: state.Creating, Created: time.Now().UnixNano(),
		VolumeID: src.storage.ID, Plugin: content.Plugin, Disk: cmp.Or(src.disk, defaultDisk), Kind: state.Directory,
		Filesystem: content.Filesystem, Fuzzy: src.fuzzy, Bytes: content.Bytes, FilesystemBytes: content.FilesystemBytes,
		LeastBytes: content.LeastBytes, SectorBytes: content.SectorBytes,
	}
	plugin, _ := m.plugins.lookup(rec.Plugin)
	cloner, clones := plugin.(Cloner)
	rec.Native = clones
	if content.Image {
		rec.Kind = state.Image
	}
	if err := m.sizeSnapshot(ctx, src, &rec); err != nil {
		return nil, err
	}
	s, err := m.admitSnapshot(ctx, src, &rec)
	if err != nil {
		return nil, err
	}
	if err = m.saveSnapshot("snapshot.intent", s, rec); err == nil {
		err = m.copyToSnapshot(ctx, src, &rec, cloner, nativeOnly)
	}
	if err != nil {
		m.abandonSnapshot(s)
		return nil, explainCopy(err)
	}
	m.adoptSnapshot(s, &rec)
	return s, nil
}

// sizeSnapshot finds the room that a snapshot takes, which is none if it shares its blocks with its volume.
func (m *Manager) sizeSnapshot(ctx context.Context, src *source, rec *state.Snapshot) (err error) {
	d, err := m.usableDisk(rec.Disk)
	if err != nil {
		return err
	}
	shares := !src.storage.Device && d.canShare(src.storage.Path)
	switch {
	case shares && src.enforced:
		return nil
	case src.storage.Device:
		rec.Reserved = rec.Bytes // Its holes show only when it is read.
		return nil
	}
	used, err := src.measure(ctx)
	if !shares {
		rec.Reserved = used
	}
	src.cover(rec, used)
	return err
}

// cover makes the snapshot of an advisory volume as large as what that holds.
func (s *source) cover(rec *state.Snapshot, used int64) {
	if !s.enforced && used > rec.Bytes {
		rec.Bytes, rec.LeastBytes = Range{Min: used}.bounds(mebibyte).Min, 0
	}
}

// releaseSharedRoom frees what the first release reserved for a snapshot that shares its blocks.
func (m *Manager) releaseSharedRoom(s *snapshot) {
	rec := *s.record()
	if d := m.disk(rec.Disk); d != nil && rec.Reserved > 0 && (rec.Native || rec.Plugin == imagePlugin && d.present() == nil && d.canShare(d.dir)) {
		rec.Reserved = 0
		m.adoptSnapshot(s, &rec)
	}
}

func (m *Manager) admitSnapshot(ctx context.Context, src *source, rec *state.Snapshot) (*snapshot, error) {
	d, err := m.usableDisk(rec.Disk)
	if err != nil {
		return nil, err
	}
	room, err := m.measure(d)
	if err != nil {
		return nil, err
	}
	if m.unreserved(room) == 0 {
		return nil, ErrNoRoom.Errorf("disk %q of node %q has no room above its reserve: free some space, or delete a volume or snapshot", d.name, m.key)
	}
	if err := m.checkRoomForCopy(ctx, src, room); err != nil {
		return nil, err
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if err := m.fits(room, rec.Reserved, false); err != nil {
		return nil, err
	}
	s := new(snapshot)
	s.rec.Store(new(*rec))
	m.account(rec.Disk, &s.reserved, rec.Reserved)
	m.snapshots.add(rec.ID, rec.Name, s)
	return s, nil
}

func (m *Manager) copyToSnapshot(ctx context.Context, src *source, rec *state.Snapshot, cloner Cloner, nativeOnly bool) error {
	path := m.entryPath(rec.Disk, snapshotsDir, rec.ID)
	fault.Point("snapshot.copy.before")
	err := errors.ErrUnsupported
	switch {
	case rec.Kind == state.Image:
		err = m.snapshotImage(ctx, src, path, rec)
	case cloner != nil:
		err = cloner.Clone(ctx, src.storage.Path, path)
	}
	if errors.Is(err, errors.ErrUnsupported) && rec.Kind == state.Directory && !nativeOnly {
		rec.Native = false
		err = m.snapshotTree(ctx, src, path, rec)
	}
	if err != nil {
		return err
	}
	fault.Point("snapshot.copy.after")
	return durable.Sync(m.disk(rec.Disk).path(snapshotsDir))
}

func (m *Manager) snapshotImage(ctx context.Context, src *source, path string, rec *state.Snapshot) error {
	return withFile(path, os.O_RDWR|os.O_CREATE|os.O_EXCL, func(to *os.File) (err error) {
		if err := m.copyImage(ctx, src, to, m.disk(rec.Disk).reserveFloor()); err != nil {
			return err
		}
		// The volume may have been expanded since it was described.
		if rec.Bytes, err = sizeOf(path); err != nil {
			return err
		}
		if rec.Bytes != src.described.Bytes {
			rec.LeastBytes = 0
		}
		if err = to.Sync(); rec.Reserved > 0 {
			rec.Reserved = rec.Bytes - holesIn(path)
		}
		return err
	})
}

func (m *Manager) snapshotTree(ctx context.Context, src *source, path string, rec *state.Snapshot) error {
	if err := os.Mkdir(path, 0o700); err != nil {
		return err
	}
	if err := src.copyTree(ctx, path, tree.Options{Floor: m.disk(rec.Disk).reserveFloor()}); err != nil {
		return err
	}
	if err := durable.SyncFilesystem(path); err != nil || src.enforced && rec.Reserved == 0 {
		return err
	}
	used, err := tree.Measure(ctx, path)
	if rec.Reserved > 0 {
		rec.Reserved = used.Bytes
	}
	src.cover(rec, used.Bytes)
	return err
}

func (m *Manager) saveSnapshot(step string, s *snapshot, rec state.Snapshot) error {
	if err := write(step, func() error { return m.store.PutSnapshot(&rec) }); err != nil {
		if leavesDoubt(err, s.record().Phase, rec.Phase) {
			s.inDoubt.Store(true)
		}
		return err
	}
	s.inDoubt.Store(false)
	m.adoptSnapshot(s, &rec)
	if rec.Phase == state.Ready {
		m.label(rec.Disk, labelLine(rec.ID, snapshotLabel, &rec))
	}
	return nil
}

// affirmSnapshot is affirm for a snapshot.
func (m *Manager) affirmSnapshot(s *snapshot) error {
	if !s.inDoubt.Load() {
		return nil
	}
	return m.ballast.spend(func() error { return m.saveSnapshot("snapshot.affirm", s, *s.record()) })
}

func (m *Manager) adoptSnapshot(s *snapshot, rec *state.Snapshot) {
	m.mu.Lock()
	defer m.mu.Unlock()
	s.rec.Store(rec)
	m.account(rec.Disk, &s.reserved, rec.Reserved)
}

// abandonSnapshot removes a snapshot that never became Ready, now or else in a later round of chores.
func (m *Manager) abandonSnapshot(s *snapshot) {
	rec := *s.record()
	rec.Phase = state.Abandoned
	if m.ballast.spend(func() error { return m.saveSnapshot("snapshot.abandon", s, rec) }) != nil {
		m.adoptSnapshot(s, &rec)
	}
	if err := m.discardSnapshot(m.ctx, s); err != nil {
		m.log.Error("an unfinished snapshot could not be removed, which will be retried", "name", rec.Name, "id", rec.ID, "error", err)
	}
}

// discardSnapshot removes a snapshot's data, and then its record.
func (m *Manager) discardSnapshot(ctx context.Context, s *snapshot) error {
	rec := s.record()
	d, err := m.usableDisk(rec.Disk)
	if err != nil {
		return err
	}
	if err := m.affirmSnapshot(s); err != nil {
		return err
	}
	m.label(rec.Disk, tombstone(rec.ID))
	if err := m.ballast.spend(func() error { return m.removeSnapshotData(ctx, d, rec) }); err != nil {
		return err
	}
	fault.Point("snapshot.delete.data")
	if err := durable.Sync(d.path(snapshotsDir)); err != nil {
		return err
	}
	m.wakePurge()
	if err := m.ballast.spend(func() error {
		return write("snapshot.delete.record", func() error { return m.store.DeleteSnapshot(rec.ID) })
	}); err != nil {
		return err
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	s.doomed = true
	m.snapshots.remove(rec.ID, rec.Name)
	m.account(rec.Disk, &s.reserved, 0)
	return nil
}

func (m *Manager) removeSnapshotData(ctx context.Context, d *disk, rec *state.Snapshot) error {
	path := d.path(snapshotsDir, rec.ID)
	if _, err := os.Lstat(path); errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	plugin, _ := m.plugins.lookup(rec.Plugin)
	// An unfinished record says Native even if the plugin declined and a copy was begun.
	if cloner, ok := plugin.(Cloner); ok && rec.Native && cloner.Discard(ctx, path) == nil {
		return nil
	}
	return trash.Move(path, d.path(trashDir))
}
