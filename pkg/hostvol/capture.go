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
	}
	plugin, _ := m.plugins.lookup(rec.Plugin)
	cloner, clones := plugin.(Cloner)
	rec.Native = clones
	if content.Image {
		rec.Kind = state.Image
	}
	if rec.Reserved = rec.Bytes; !content.Image && !src.reserves {
		if err := sizeByContents(ctx, src, src.storage.Path, &rec); err != nil {
			return nil, err
		}
		src.dataBytes = new(rec.Reserved)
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

func (m *Manager) admitSnapshot(ctx context.Context, src *source, rec *state.Snapshot) (*snapshot, error) {
	d, err := m.usableDisk(rec.Disk)
	if err != nil {
		return nil, err
	}
	room, err := m.measure(d)
	if err != nil {
		return nil, err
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
		return to.Sync()
	})
}

func (m *Manager) snapshotTree(ctx context.Context, src *source, path string, rec *state.Snapshot) error {
	if err := os.Mkdir(path, 0o700); err != nil {
		return err
	}
	if err := src.copyTree(ctx, path, tree.Options{Floor: m.disk(rec.Disk).reserveFloor()}); err != nil {
		return err
	}
	if err := durable.SyncFilesystem(path); err != nil || src.reserves {
		return err
	}
	return sizeByContents(ctx, src, path, rec)
}

// sizeByContents is for a source whose own size says nothing of the room that a copy takes, nor, if it is
// advisory, of what a restore will need.
func sizeByContents(ctx context.Context, src *source, dir string, rec *state.Snapshot) error {
	used, err := tree.Measure(ctx, dir)
	rec.Reserved = used.Bytes
	if !src.enforced {
		rec.Bytes = max(src.described.Bytes, Range{Min: used.Bytes}.bounds(mebibyte).Min)
	}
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
