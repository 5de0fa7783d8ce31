package backup

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/backup/restic"
	"github.com/hostpath-csi/hostpath-csi/internal/schedule/queue"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// A volume's first trial, and the next after one that has failed or was skipped, come after trialRetry, unless its
// interval is shorter. If the repository was out of reach, the next comes after outageRetry.
const trialRetry, outageRetry = 24 * time.Hour, time.Hour

// trial is how the trial restores of one volume have gone.
type trial struct {
	Passed  time.Time `json:"passed,omitzero"`
	Failure string    `json:"failure,omitempty"` // of a trial since Passed
	Skipped string    `json:"skipped,omitempty"` // why the last trial was skipped
	// The next is due one interval after Tried, or after Retry if that is set and shorter.
	Tried time.Time     `json:"tried"`
	Retry time.Duration `json:"retry,omitempty"`
}

func (t trial) untilDue(interval time.Duration, now time.Time) time.Duration {
	if t.Retry > 0 {
		interval = min(interval, t.Retry)
	}
	if t.Tried.After(now.Add(interval)) {
		return 0 // The clock has been set back.
	}
	return t.Tried.Add(interval).Sub(now)
}

// after returns the state after one more trial. A trial that is skipped leaves a failure standing.
func (t trial) after(err error, now time.Time) trial {
	t.Tried, t.Retry, t.Skipped = now, trialRetry, ""
	switch {
	case err == nil:
		return trial{Passed: now, Tried: now}
	case errors.Is(err, volume.ErrNoRoom), errors.Is(err, volume.ErrNotFound):
		t.Skipped = err.Error()
	case errors.Is(err, volume.ErrUnavailable):
		t.Failure, t.Retry = err.Error(), outageRetry
	default:
		t.Failure = err.Error()
	}
	return t
}

// Verify restores the newest backup of one of this node's volumes as a trial, and returns that backup. It returns
// ErrNoRoom for a trial that was skipped. progress may be nil.
func (s *Service) Verify(ctx context.Context, volumeID string, progress restic.Progress) (volume.Backup, error) {
	if err := s.trialSlot.Acquire(ctx, 1); err != nil {
		return volume.Backup{}, err
	}
	defer s.trialSlot.Release(1)
	rec := s.volumes.Record(volumeID)
	if rec == nil {
		return volume.Backup{}, volume.NotFound("volume", volumeID)
	}
	b, err := s.tryNewest(ctx, volumeID, rec, progress)
	if ctx.Err() == nil && s.lifetime.Err() == nil {
		s.ledger.update(func(p *pending) { p.Trials[volumeID] = p.Trials[volumeID].after(err, time.Now()) })
	}
	return b, err
}

func (s *Service) tryNewest(ctx context.Context, volumeID string, rec *state.Volume, progress restic.Progress) (volume.Backup, error) {
	c, err := s.store.complete(ctx)
	if err != nil {
		return volume.Backup{}, err
	}
	if slices.Contains(c.damaged(), rec.Name) {
		return volume.Backup{}, volume.ErrPrecondition.Errorf("one of its backups, which may be the newest, is damaged: %s", c.unreadable().Error())
	}
	e, exists := newest(c.volumes[volumeID].backupsOf(rec.Restored))
	if !exists {
		return e.Backup, volume.ErrNotFound.Errorf("it has no backup: make one with \"hostpath-csi backup create\"")
	}
	how := restic.Reading{Trial: true}
	record, err := s.store.record(ctx, e, how)
	if err != nil {
		return e.Backup, err
	}
	if progress != nil {
		how.Progress = func(done, _ int64) { progress(done, e.Bytes) }
	}
	return e.Backup, s.storage.Verify(ctx, &record, e.Backup, reader{s.store, how})
}

// verifyIfDue returns when to check the volume again. The ledger, not the queue, holds the delay after a failed trial,
// because that must outlast a restart.
func (s *Service) verifyIfDue(ctx context.Context, volumeID string) (time.Duration, error) {
	rec := s.volumes.Record(volumeID)
	if rec == nil || s.store.cached().volumes[volumeID] == nil || volume.VerifyIntervalOf(rec) == 0 {
		return queue.Never, nil
	}
	t, isKnown := s.ledger.read().Trials[volumeID]
	if !isKnown {
		t = trial{Tried: time.Now(), Retry: trialRetry}
		s.ledger.update(func(p *pending) { p.Trials[volumeID] = t })
	}
	if wait := t.untilDue(volume.VerifyIntervalOf(rec), time.Now()); wait > 0 {
		return wait, nil
	}
	if b, err := s.Verify(ctx, volumeID, nil); err == nil {
		s.log.Info("verified a backup", "name", rec.Name, "id", volumeID, "backup", b.ID)
	} else if ctx.Err() == nil {
		s.log.Warn("a backup was not verified", "name", rec.Name, "id", volumeID, "backup", b.ID, "error", err)
	}
	return 0, nil
}
