package backup

import (
	"context"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/schedule"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// replanRest keeps a burst of changes to volumes from having the schedules read for each.
const replanRest = 100 * time.Millisecond

// turn is the state of one volume's schedule. What is due follows from the repository, and so outlasts a restart.
type turn struct {
	running   bool
	pause     time.Duration // after the last failure
	notBefore time.Time
}

type outcome struct {
	volumeID string
	err      error
}

// followSchedules begins each backup that is due, until the engine closes.
func (s *Service) followSchedules() {
	turns, ended := map[string]turn{}, make(chan outcome)
	for s.lifetime.Err() == nil {
		schedules, sleep := s.engine.Scheduled(), schedule.LongestSleep
		for id, t := range turns {
			if schedules[id] == nil && !t.running {
				delete(turns, id)
			}
		}
		for id, rec := range schedules {
			t := turns[id]
			switch wait := max(time.Until(t.notBefore), untilDue(s.index.known(), id, rec)); {
			case t.running:
			case wait > 0:
				sleep = min(sleep, wait)
			default:
				turns[id] = turn{running: true, pause: t.pause}
				s.background.Go(func() {
					select {
					case ended <- outcome{id, s.takeScheduled(s.lifetime, id, rec)}:
					case <-s.lifetime.Done():
					}
				})
			}
		}
		select {
		case <-s.lifetime.Done():
		case <-time.After(sleep):
		case <-s.replan:
			time.Sleep(replanRest)
		case o := <-ended:
			turns[o.volumeID] = s.nextTurn(turns[o.volumeID], o, schedules[o.volumeID])
		}
	}
}

func untilDue(c *catalog, volumeID string, rec *state.Volume) time.Duration {
	var last time.Time
	for _, e := range c.volumes[volumeID].backupsOf(rec.Restored) {
		if e.isScheduled() {
			last = e.Created
			break
		}
	}
	return schedule.UntilDue(volumeID, volume.BackupScheduleOf(rec), volume.WarmupOf(rec), last)
}

func (s *Service) nextTurn(last turn, o outcome, rec *state.Volume) turn {
	if o.err == nil || rec == nil {
		return turn{}
	}
	pause := schedule.NextPause(last.pause, volume.BackupScheduleOf(rec))
	if !isCalledOff(o.err) && s.lifetime.Err() == nil {
		s.log.Warn("a scheduled backup failed", "id", o.volumeID, "next_try", pause.String(), "error", o.err)
	}
	return turn{pause: pause, notBefore: time.Now().Add(pause)}
}

// takeScheduled makes a backup if one is due, and has the older ones pruned only if that has succeeded.
func (s *Service) takeScheduled(ctx context.Context, volumeID string, rec *state.Volume) error {
	c, err := s.index.loaded(ctx)
	if err != nil {
		s.noteOutcome(volumeID, err)
		return err
	}
	if untilDue(c, volumeID, rec) > 0 {
		return nil
	}
	made, err := s.create(ctx, volume.Source{Volume: volumeID}, state.Schedule, nil)
	if err != nil {
		return err
	}
	s.log.Info("made a scheduled backup", "name", made.VolumeName, "id", volumeID, "backup", made.ID)
	if made.Inexact != "" {
		s.log.Warn("a backup does not have everything as it is", "name", made.VolumeName, "backup", made.ID, "differences", made.Inexact)
	}
	s.ledger.update(func(p *pending) { p.ToExpire[volumeID] = true })
	s.tidyUp.send()
	return nil
}
