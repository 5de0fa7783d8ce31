package backup

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"path/filepath"
	"slices"
	"sync/atomic"

	"github.com/hostpath-csi/hostpath-csi/internal/engine"
	"github.com/hostpath-csi/hostpath-csi/internal/fault"
	"github.com/hostpath-csi/hostpath-csi/internal/ident"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// Find implements engine.Repository. It always asks the repository, since any node may have removed the backup, and
// restic would still restore it until the next prune.
func (s *Service) Find(ctx context.Context, id string) (volume.Backup, error) {
	e, err := s.find(ctx, id)
	return e.Backup, err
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
	return s.find(ctx, id)
}

func (s *Service) find(ctx context.Context, id string) (entry, error) {
	c, err := s.index.fresh(ctx)
	if err != nil {
		return entry{}, err
	}
	if e, isKnown := c.backups[id]; isKnown {
		return e, nil
	}
	return entry{}, volume.NotFound("backup", id)
}

// progress counts the bytes that a restore has written.
type progress struct{ atomic.Int64 }

func (p *progress) Write(data []byte) (int, error) {
	p.Add(int64(len(data)))
	return len(data), nil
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
	return s.restore(ctx, b, func(p *progress) error {
		return s.restic.Restore(ctx, b.Snapshot, filepath.Dir(visited), func(done, _ int64) { p.Store(done) })
	})
}

// RestoreImage implements engine.Repository.
func (s *Service) RestoreImage(ctx context.Context, b volume.Backup, w io.Writer) error {
	return s.restore(ctx, b, func(p *progress) error {
		return s.restic.Dump(ctx, b.Snapshot, volume.VisitedName, io.MultiWriter(w, p))
	})
}

func (s *Service) restore(ctx context.Context, b volume.Backup, read func(*progress) error) error {
	if err := s.restores.Acquire(ctx, 1); err != nil {
		return err
	}
	defer s.restores.Release(1)
	p := new(progress)
	s.restoring.Store(b.ID, p)
	defer s.restoring.CompareAndDelete(b.ID, p)
	fault.Point("restore.read.before")
	err := read(p)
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
	_, err := s.find(ctx, id)
	return errors.Is(err, volume.ErrNotFound)
}

// Record returns the record that a backup's volume had.
func (s *Service) Record(ctx context.Context, id string) (record state.Volume, _ error) {
	e, err := s.describe(ctx, id)
	if err != nil {
		return record, err
	}
	text, err := s.restic.ReadFile(ctx, e.snapshot, recordName)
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

// Lost returns the newest backup of each volume that the repository takes for this node's, and that has no data here.
// One whose primary is another node, or that was deleted, is not lost.
func (s *Service) Lost(ctx context.Context) (lost []Listed, _ error) {
	c, err := s.index.fresh(ctx)
	if err != nil {
		return nil, err
	}
	standings := s.engine.Standings(slices.Collect(maps.Keys(c.volumes)))
	for id, h := range c.volumes {
		isMissing := standings[id] == engine.Elsewhere && h.last.Node == s.node && h.last.kind != deletedKind
		if !isMissing && !s.engine.HasLostData(id) || volume.IsReservedName(h.backups[0].Content.Plugin) {
			continue
		}
		if _, isPrimary, _ := s.peers.Holder(ctx, id); !isPrimary {
			lost = append(lost, Listed{Backup: h.newest().Backup})
		}
	}
	// Of two that had one name, the later gets it.
	slices.SortFunc(lost, func(a, b Listed) int {
		return cmp.Or(cmp.Compare(a.VolumeName, b.VolumeName), b.Created.Compare(a.Created))
	})
	return lost, nil
}

// Reinstate makes a backup's volume again on this node, under its old ID, unless some node has it.
func (s *Service) Reinstate(ctx context.Context, id string) (none volume.Volume, _ error) {
	record, err := s.Record(ctx, id)
	if err != nil {
		return none, err
	}
	switch holder, isPrimary, err := s.peers.Holder(ctx, ident.Join(record.ID, record.BornOn)); {
	case err != nil:
		return none, err
	case isPrimary:
		return none, volume.ErrExists.Errorf("node %q has its volume, and a restore never overwrites one: restore the backup as a new volume, or if the data there is gone, run this on that node", holder)
	}
	return s.engine.Reinstate(ctx, record, id)
}

// RestoreAs makes a new volume on this node from a backup, like the one that it was taken of, but without standbys.
func (s *Service) RestoreAs(ctx context.Context, id, name string) (volume.Volume, error) {
	record, err := s.Record(ctx, id)
	if err != nil {
		return volume.Volume{}, err
	}
	return s.engine.CreateLike(ctx, &record, name, id)
}
