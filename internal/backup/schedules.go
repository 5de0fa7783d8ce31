package backup

import (
	"context"
	"slices"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/schedule"
	"github.com/hostpath-csi/hostpath-csi/internal/schedule/queue"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// rescan has every volume checked for a backup or a trial restore that is due. It runs when the catalog has changed,
// and often enough to notice a jump of the clock.
func (s *Service) rescan(context.Context, struct{}) (time.Duration, error) {
	for id := range s.volumes.Scheduled() {
		s.backups.Add(id)
	}
	for id := range s.store.cached().volumes {
		if s.volumes.Record(id) != nil {
			s.trials.Add(id)
		}
	}
	return schedule.ClockCheckInterval, nil
}

// backUpIfDue returns when to check the volume again. What is due follows from the repository, and so outlasts a
// restart. Older backups expire only after a new one has been made.
func (s *Service) backUpIfDue(ctx context.Context, volumeID string) (time.Duration, error) {
	rec := s.volumes.Record(volumeID)
	if rec == nil || len(volume.BackupScheduleOf(rec)) == 0 {
		return queue.Never, nil
	}
	period := volume.BackupScheduleOf(rec).Shortest()
	c, err := s.store.loaded(ctx)
	if err != nil {
		if ctx.Err() == nil {
			s.ledger.recordOutcome(volumeID, err)
		}
		return period, err
	}
	if wait := untilDue(c, volumeID, rec); wait > 0 {
		return wait, nil
	}
	made, err := s.create(ctx, volume.Source{Volume: volumeID}, state.Schedule, nil)
	if err != nil {
		return period, err
	}
	s.log.Info("made a scheduled backup", "name", made.VolumeName, "id", volumeID, "backup", made.ID)
	if made.Inexact != "" {
		s.log.Warn("a backup does not have everything as it is", "name", made.VolumeName, "backup", made.ID, "differences", made.Inexact)
	}
	s.ledger.update(func(p *pending) { p.ToExpire[volumeID] = true })
	s.maintenance.runNow()
	return 0, nil
}

func untilDue(c *catalog, volumeID string, rec *state.Volume) time.Duration {
	backups := c.volumes[volumeID].backupsOf(rec.Restored)
	last := slices.IndexFunc(backups, entry.isScheduled)
	if last < 0 {
		return 0
	}
	return schedule.UntilDue(volumeID, volume.BackupScheduleOf(rec), volume.WarmupOf(rec), backups[last].Created)
}

func (s *Service) logFailure(volumeID string, err error, retry time.Duration) {
	if !isPreempted(err) {
		s.log.Warn("a scheduled backup failed", "id", volumeID, "next_try", retry.String(), "error", err)
	}
}
