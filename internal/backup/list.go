package backup

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

// deletePatience is how long a user's delete waits for the backups of all nodes to end.
const deletePatience = 2 * time.Minute

// Listed is a backup in a list.
type Listed struct {
	volume.Backup
	VolumeDeleted bool
}

// List returns the backups of all nodes, the oldest first.
func (s *Service) List(ctx context.Context) (list []Listed, _ error) {
	c, err := s.index.fresh(ctx)
	if err != nil {
		return nil, err
	}
	for _, e := range c.backups {
		list = append(list, Listed{e.Backup, c.volumes[e.VolumeID].last.kind == deletedKind})
	}
	slices.SortFunc(list, func(a, b Listed) int { return cmp.Or(a.Created.Compare(b.Created), cmp.Compare(a.ID, b.ID)) })
	return list, nil
}

// Delete removes backups, all or none, and has their room freed in the background.
func (s *Service) Delete(ctx context.Context, ids []string) error {
	c, err := s.index.fresh(ctx)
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
	defer s.tidyUp.send()
	return s.forget(ctx, c.snapshotsOf(func(id string) bool { return wanted[id] }), deletePatience)
}

func (s *Service) forget(ctx context.Context, snapshots []string, patience time.Duration) error {
	s.hasUnused.Store(true)
	if err := s.restic.Forget(ctx, snapshots, patience); err != nil {
		return err
	}
	s.index.drop(snapshots)
	return nil
}

// Check reads all the data of the repository. No backup can be made meanwhile, by any node.
func (s *Service) Check(ctx context.Context) error {
	if err := s.saves.Acquire(ctx, runsAtOnce); err != nil {
		return err
	}
	defer s.saves.Release(runsAtOnce)
	return s.restic.Check(ctx)
}
