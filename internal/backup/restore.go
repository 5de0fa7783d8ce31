package backup

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"path/filepath"
	"sync/atomic"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/backup/restic"
	"github.com/hostpath-csi/hostpath-csi/internal/support/fault"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/internal/volume/ident"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// Find implements engine.Repository. It always asks the repository, since any node may have removed the backup, and
// restic would still restore it until the next prune.
func (s *Service) Find(ctx context.Context, id string) (volume.Backup, error) {
	since := time.Now()
	if asked := s.listedEarly.get(id); asked != nil && s.listedEarly.CompareAndDelete(id, asked) {
		since = *asked
	}
	e, err := s.find(ctx, id, since)
	return e.Backup, err
}

// listEarly begins the reading of the repository that the next Find of a backup needs, so that a restore can read the
// backup's record meanwhile. The restore calls end when it is over.
func (s *Service) listEarly(ctx context.Context, id string) (end func()) {
	asked := new(time.Now())
	s.listedEarly.Store(id, asked)
	go func() { _, _ = s.index.since(ctx, *asked) }() // After a failure, Find tries again.
	return func() { s.listedEarly.CompareAndDelete(id, asked) }
}

// Describe is quicker than Find, and no evidence that the backup is still there. The engine calls Find before it restores one.
func (s *Service) Describe(ctx context.Context, id string) (volume.Backup, error) {
	e, err := s.describe(ctx, id)
	return e.Backup, err
}

func (s *Service) describe(ctx context.Context, id string) (entry, error) {
	if e, isKnown := s.index.known().backups[id]; isKnown {
		return e, nil
	}
	return s.find(ctx, id, time.Now())
}

// find looks for a backup in a list that is no older than since.
func (s *Service) find(ctx context.Context, id string, since time.Time) (entry, error) {
	c, err := s.index.since(ctx, since)
	if err != nil {
		return entry{}, err
	}
	if e, isKnown := c.backups[id]; isKnown {
		return e, nil
	}
	return entry{}, volume.NotFound("backup", id)
}

// Restored returns how many bytes of a backup have been written by a restore that is under way.
func (s *Service) Restored(id string) int64 {
	if p := s.restoring.get(id); p != nil {
		return p.Load()
	}
	return 0
}

// RestoreFiles implements engine.Repository.
func (s *Service) RestoreFiles(ctx context.Context, b volume.Backup, visited string) error {
	return s.restore(ctx, b, func(r reader) error { return r.RestoreFiles(ctx, b, visited) })
}

// RestoreImage implements engine.Repository.
func (s *Service) RestoreImage(ctx context.Context, b volume.Backup, w io.Writer) error {
	return s.restore(ctx, b, func(r reader) error { return r.RestoreImage(ctx, b, w) })
}

// restore runs read when it is its turn, and keeps its progress for Restored.
func (s *Service) restore(ctx context.Context, b volume.Backup, read func(reader) error) error {
	leave, err := takePlace(ctx, s.restores)
	if err != nil {
		return err
	}
	defer leave()
	p := new(atomic.Int64)
	s.restoring.Store(b.ID, p)
	defer s.restoring.CompareAndDelete(b.ID, p)
	fault.Point("restore.read.before")
	return read(reader{s, restic.Reading{Progress: func(done, _ int64) { p.Store(done) }, Stalled: leave}})
}

// reader is a transfer.Restorer that reads in one way.
type reader struct {
	service *Service
	how     restic.Reading
}

func (r reader) RestoreFiles(ctx context.Context, b volume.Backup, visited string) error {
	return r.service.explain(ctx, b, r.service.restic.Restore(ctx, b.Snapshot, filepath.Dir(visited), r.how))
}

func (r reader) RestoreImage(ctx context.Context, b volume.Backup, w io.Writer) error {
	return r.service.explain(ctx, b, r.service.restic.Dump(ctx, b.Snapshot, volume.VisitedName, w, r.how))
}

// explain gives the failure to read a backup its kind and its fix.
func (s *Service) explain(ctx context.Context, b volume.Backup, err error) error {
	if err == nil || ctx.Err() != nil || volume.IsFull(err) || volume.HasKind(err) {
		return err
	}
	if s.isRemoved(ctx, b.ID) {
		return volume.NotFound("backup", b.ID)
	}
	return volume.ErrPrecondition.Errorf("backup %s could not be restored, and may be damaged: run \"hostpath-csi backup check\", or restore another; %s", b.ID, err.Error())
}

// isRemoved reports whether a backup could not be read because another node has removed it.
func (s *Service) isRemoved(ctx context.Context, id string) bool {
	_, err := s.find(ctx, id, time.Now())
	return errors.Is(err, volume.ErrNotFound)
}

// record returns the one that a backup's volume had.
func (s *Service) record(ctx context.Context, e entry, how restic.Reading) (record state.Volume, _ error) {
	id := e.ID
	text, err := s.restic.ReadFile(ctx, e.snapshot, recordName, how)
	if err == nil {
		err = json.Unmarshal(text, &record)
	}
	switch {
	case err != nil && s.isRemoved(ctx, id):
		return record, volume.NotFound("backup", id)
	case volume.HasKind(err):
		return record, err
	case err != nil:
		return record, fmt.Errorf("the record in backup %s cannot be read, so use \"hostpath-csi volume create --from\": %w", id, err)
	case record.Format > state.Format() || ident.Join(record.ID, record.BornOn) != e.VolumeID:
		return record, volume.ErrPrecondition.Errorf("backup %s is of a later release, or has been tampered with: upgrade the driver, or use \"hostpath-csi volume create --from\"", id)
	}
	return record, nil
}

// RestoreAs makes a new volume on this node from a backup, like the one that it was taken of.
func (s *Service) RestoreAs(ctx context.Context, id, name string) (volume.Volume, error) {
	defer s.listEarly(ctx, id)()
	e, err := s.describe(ctx, id)
	if err != nil {
		return volume.Volume{}, err
	}
	record, err := s.record(ctx, e, restic.Reading{})
	if err != nil {
		return volume.Volume{}, err
	}
	return s.engine.CreateLike(ctx, &record, name, e.Backup)
}
