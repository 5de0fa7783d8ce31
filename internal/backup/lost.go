package backup

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/backup/local"
	"github.com/hostpath-csi/hostpath-csi/internal/backup/restic"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// Lost returns the newest backup of each volume that the repository lists as this node's, and that has no data here.
// One whose primary is another node, or that was deleted, is not lost. With dryRun, each has the Refusal that Reinstate
// would give once those before it are back. If a part of the repository cannot be read, it returns what it has found
// beside an error.
func (s *Service) Lost(ctx context.Context, dryRun bool) (lost []Listed, _ error) {
	c, err := s.store.complete(ctx)
	if err != nil {
		return nil, err
	}
	if err := s.checkKnowsNode(c); err != nil {
		return nil, err
	}
	for id, standing := range s.volumes.Standings(slices.Collect(maps.Keys(c.volumes))) {
		found, isLost := s.lostBackup(id, c.volumes[id], standing)
		if !isLost || volume.IsReservedName(found.Content.Plugin) {
			continue
		}
		if _, isPrimary, _ := s.peers.Holder(ctx, id); !isPrimary {
			found.VolumeName = s.lastName(c, c.backups[found.ID])
			lost = append(lost, found)
		}
	}
	// If two volumes had the same name, the one with the later backup is restored first and gets the name.
	slices.SortFunc(lost, func(a, b Listed) int {
		return cmp.Or(cmp.Compare(a.VolumeName, b.VolumeName), b.Created.Compare(a.Created))
	})
	var plan local.RestorePlan
	for i, b := range lost {
		if dryRun && b.Refusal == nil {
			lost[i].Refusal = s.planRestore(ctx, b.Backup, &plan)
		}
	}
	if err := c.unreadable(); err != nil {
		return lost, volume.ErrPrecondition.Errorf("a volume may be missing here, or have a newer backup that only restic itself can restore (those with half a backup: %q): %s", c.damaged(), err.Error())
	}
	return lost, nil
}

// checkKnowsNode keeps a wrong repository, or a wrong node ID, from looking as if nothing had been lost.
func (s *Service) checkKnowsNode(c *catalog) error {
	if !s.store.hasSeen() {
		return volume.ErrPrecondition.Errorf("there is no repository at %s: mount its disk, or correct --backup-repository", s.store.location)
	}
	nodes := map[string]bool{}
	for _, e := range c.entries {
		if e.Node != "" {
			nodes[e.Node] = true
		}
	}
	if nodes[s.node] || s.volumes.HasVolumes() {
		return nil
	}
	return volume.ErrNotFound.Errorf("the repository %s has no backup of node %q, and has those of %s: start the driver with its old --node-id and --backup-repository, or restore each backup with --same-id",
		s.store.location, s.node, cmp.Or(strings.Join(slices.Sorted(maps.Keys(nodes)), ", "), "no other"))
}

func (s *Service) lostBackup(id string, h *history, standing local.Standing) (_ Listed, isLost bool) {
	if rec := s.volumes.Record(id); rec != nil && s.volumes.HasLostData(id) {
		e, exists := newest(h.backupsOf(rec.Restored))
		return Listed{Backup: e.Backup}, exists
	}
	last, wasHere := h.lastOn(s.node)
	if standing != local.Elsewhere || !wasHere || h.isDeletedFor(s.installation) {
		return Listed{}, false
	}
	e, exists := newest(h.backupsOf(last.incarnation))
	found := Listed{Backup: e.Backup}
	other, isInDoubt := h.successorOf(last.incarnation)
	if !isInDoubt {
		other, isInDoubt = h.rivalOf(e, s.node)
	}
	if isInDoubt {
		found.Refusal = volume.ErrPrecondition.Errorf("a later restore of it, as node %q, has made backups too, the last as of %s: run \"hostpath-csi backup restore %s --same-id\", or if that was a rehearsal, \"hostpath-csi backup restore %s --same-id\"",
			other.Node, other.Created.UTC().Format(time.RFC3339), other.ID, e.ID)
	}
	return found, exists
}

func (s *Service) planRestore(ctx context.Context, b volume.Backup, plan *local.RestorePlan) error {
	record, err := s.recordToReinstate(ctx, b.ID)
	if err != nil {
		return err
	}
	return s.storage.PlanReinstate(ctx, record, b, plan)
}

// Reinstate makes a backup's volume again on this node, under its old ID, unless some node has it.
func (s *Service) Reinstate(ctx context.Context, id string) (volume.Volume, error) {
	defer s.listEarly(ctx, id)()
	record, err := s.recordToReinstate(ctx, id)
	if err != nil {
		return volume.Volume{}, err
	}
	volumeID := record.WholeID()
	if s.volumes.HasLostData(volumeID) {
		s.ledger.update(func(p *pending) { p.Lost[volumeID] = s.volumes.Record(volumeID) })
	}
	made, err := s.storage.Reinstate(ctx, record, id)
	if err == nil {
		s.ledger.update(func(p *pending) { delete(p.Lost, volumeID) })
	}
	return made, err
}

// recordToReinstate returns the record for a new incarnation of a backup's volume.
func (s *Service) recordToReinstate(ctx context.Context, id string) (record state.Volume, _ error) {
	e, err := s.store.describe(ctx, id)
	if err != nil {
		return record, err
	}
	if record, err = s.store.record(ctx, e, restic.Reading{}); err != nil {
		return record, err
	}
	switch holder, isPrimary, err := s.peers.Holder(ctx, record.WholeID()); {
	case err != nil:
		return record, err
	case isPrimary:
		return record, volume.ErrExists.Errorf("node %q has its volume, and a restore never overwrites one: restore the backup as a new volume, or if the data there is gone, run this on that node", holder)
	}
	c := s.store.cached()
	// An older backup brings back older data, but the schedules of the newest backup, if that can be read.
	if latest, exists := newest(c.volumes[e.VolumeID].backupsOf(e.incarnation)); exists && latest.ID != id {
		if later, err := s.store.record(ctx, latest, restic.Reading{}); err == nil {
			record.Mutable = later.Mutable
		}
	}
	if lost := s.ledger.read().Lost[e.VolumeID]; lost != nil {
		local.TakeSettings(&record, lost)
	}
	volume.SetName(&record, s.lastName(c, e))
	record.Restored, record.RestoredFrom = c.nextSerial(e.VolumeID), e.serial
	return record, nil
}

// lastName returns the name that a backup's volume was last known by. After a rename, the name in the backup may be
// another volume's, whose workload would then get this one's data.
func (s *Service) lastName(c *catalog, b entry) string {
	if rec := cmp.Or(s.volumes.Record(b.VolumeID), s.ledger.read().Lost[b.VolumeID]); rec != nil {
		return rec.Name
	}
	if h := c.volumes[b.VolumeID]; h != nil && h.lastOf(b.incarnation).kind != deletedKind {
		return cmp.Or(h.lastOf(b.incarnation).VolumeName, b.VolumeName)
	}
	return b.VolumeName
}
