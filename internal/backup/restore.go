package backup

import (
	"context"
	"io"
	"path/filepath"
	"sync/atomic"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/backup/restic"
	"github.com/hostpath-csi/hostpath-csi/internal/support/fault"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

// Find returns a backup. It always asks the repository, since any node may have removed the backup, and
// restic would still restore it until the next prune.
func (s *Service) Find(ctx context.Context, id string) (volume.Backup, error) {
	since := time.Now()
	if asked, isListed := s.listedEarly.LoadAndDelete(id); isListed {
		since = *asked.(*time.Time)
	}
	e, err := s.store.find(ctx, id, since)
	return e.Backup, err
}

// listEarly starts to read the catalog for the next Find of a backup, so that a restore can read the backup's record
// at the same time. The restore calls end when it is over.
func (s *Service) listEarly(ctx context.Context, id string) (end func()) {
	asked := new(time.Now())
	s.listedEarly.Store(id, asked)
	go func() { _, _ = s.store.since(ctx, *asked) }() // After a failure, Find tries again.
	return func() { s.listedEarly.CompareAndDelete(id, asked) }
}

// Describe is Find from the cached catalog. It is quicker, but does not prove that the backup still exists.
func (s *Service) Describe(ctx context.Context, id string) (volume.Backup, error) {
	e, err := s.store.describe(ctx, id)
	return e.Backup, err
}

// Restored returns how many bytes of a backup have been written by a restore that is under way.
func (s *Service) Restored(id string) int64 {
	if written, isRestoring := s.restoring.Load(id); isRestoring {
		return written.(*atomic.Int64).Load()
	}
	return 0
}

// RestoreFiles writes a backup's files into the directory visited, whose name is volume.VisitedName.
func (s *Service) RestoreFiles(ctx context.Context, b volume.Backup, visited string) error {
	return s.restore(ctx, b, func(r reader) error { return r.RestoreFiles(ctx, b, visited) })
}

// RestoreImage writes the bytes of a raw block backup.
func (s *Service) RestoreImage(ctx context.Context, b volume.Backup, w io.Writer) error {
	return s.restore(ctx, b, func(r reader) error { return r.RestoreImage(ctx, b, w) })
}

// restore runs read once a slot is free, and records its progress for Restored.
func (s *Service) restore(ctx context.Context, b volume.Backup, read func(reader) error) error {
	release, err := acquireSlot(ctx, s.restoreSlots)
	if err != nil {
		return err
	}
	defer release()
	p := new(atomic.Int64)
	s.restoring.Store(b.ID, p)
	defer s.restoring.CompareAndDelete(b.ID, p)
	fault.Point("restore.read.before")
	return read(reader{s.store, restic.Reading{Progress: func(done, _ int64) { p.Store(done) }, Stalled: release}})
}

// reader is a transfer.Restorer with the options for one restore.
type reader struct {
	store *store
	how   restic.Reading
}

func (r reader) RestoreFiles(ctx context.Context, b volume.Backup, visited string) error {
	return r.explain(ctx, b, r.store.restic.Restore(ctx, b.Snapshot, filepath.Dir(visited), r.how))
}

func (r reader) RestoreImage(ctx context.Context, b volume.Backup, w io.Writer) error {
	return r.explain(ctx, b, r.store.restic.Dump(ctx, b.Snapshot, volume.VisitedName, w, r.how))
}

// explain classifies a failure to read a backup, and says what to do about it.
func (r reader) explain(ctx context.Context, b volume.Backup, err error) error {
	if err == nil || ctx.Err() != nil || volume.IsFull(err) || volume.HasKind(err) {
		return err
	}
	if r.store.isRemoved(ctx, b.ID) {
		return volume.NotFound("backup", b.ID)
	}
	return volume.ErrPrecondition.Errorf("backup %s could not be restored, and may be damaged: run \"hostpath-csi backup check\", or restore another; %s", b.ID, err.Error())
}

// RestoreAs makes a new volume on this node from a backup, like the one that it was taken of.
func (s *Service) RestoreAs(ctx context.Context, id, name string) (volume.Volume, error) {
	defer s.listEarly(ctx, id)()
	e, err := s.store.describe(ctx, id)
	if err != nil {
		return volume.Volume{}, err
	}
	record, err := s.store.record(ctx, e, restic.Reading{})
	if err != nil {
		return volume.Volume{}, err
	}
	return s.storage.CreateLike(ctx, &record, name, e.Backup)
}
