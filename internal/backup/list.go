package backup

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/backup/restic"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

// deleteLockTimeout is how long a user's delete waits for the backups of all nodes to end.
const deleteLockTimeout = 2 * time.Minute

// Listed is a backup in a list.
type Listed struct {
	volume.Backup
	VolumeDeleted bool
	// Refusal is why the backup of a lost volume is not restored, or nil.
	Refusal error
}

// List returns the backups of all nodes, the oldest first.
// With mustBeWhole, it fails if one may be missing.
func (s *Service) List(ctx context.Context, mustBeWhole bool) (list []Listed, _ error) {
	c, err := s.store.complete(ctx)
	if err == nil && mustBeWhole {
		err = c.unreadable()
	}
	if err != nil {
		return nil, err
	}
	for _, e := range c.backups {
		list = append(list, Listed{Backup: e.Backup, VolumeDeleted: c.volumes[e.VolumeID].isDeletedFor(s.installation)})
	}
	slices.SortFunc(list, func(a, b Listed) int { return cmp.Or(a.Created.Compare(b.Created), cmp.Compare(a.ID, b.ID)) })
	return list, nil
}

// Delete removes backups, all or none, and has their room freed in the background.
func (s *Service) Delete(ctx context.Context, ids []string) error {
	c, err := s.store.fresh(ctx)
	if err != nil {
		return err
	}
	wanted := map[string]bool{}
	for _, id := range ids {
		if _, isKnown := c.backups[id]; !isKnown {
			return volume.NotFound("backup", id)
		}
		wanted[id] = true
	}
	defer s.maintenance.runNow()
	s.ledger.update(func(p *pending) { clear(p.Unfinished) }) // Unfinished backups would postpone the prune, and may be waiting for its room.
	if err := s.maintenance.forget(ctx, c.snapshotsOf(wanted), deleteLockTimeout); err != nil {
		return err
	}
	if c, err = s.store.fresh(ctx); err != nil {
		return err
	}
	for _, id := range ids {
		if _, remains := c.backups[id]; remains {
			return volume.ErrPrecondition.Errorf("the repository %s still has backup %s: let the node delete there, or wait until the store's object lock has ended", s.store.location, id)
		}
	}
	return nil
}

// Check reads all the data of the repository. No backup can be made meanwhile, by any node.
func (s *Service) Check(ctx context.Context) error {
	if err := s.lock.Acquire(ctx, exclusive); err != nil {
		return err
	}
	defer s.lock.Release(exclusive)
	defer s.maintenance.runNow()
	err := s.restic.Check(ctx)
	s.ledger.update(func(p *pending) {
		if err == nil {
			p.Damage = ""
		} else if errors.Is(err, restic.ErrDamaged) {
			p.Damage = err.Error()
		}
	})
	return err
}
