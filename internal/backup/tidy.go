package backup

import (
	"context"
	"errors"
	"maps"
	"slices"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/backup/restic"
	"github.com/hostpath-csi/hostpath-csi/internal/engine"
	"github.com/hostpath-csi/hostpath-csi/internal/support/fault"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

const (
	// tidyInterval is how soon a node learns of others' backups if nothing else has it look.
	tidyInterval = time.Hour
	// The pause after a failure doubles between these.
	firstTidyRetry, longestTidyRetry = 2 * time.Second, 15 * time.Minute
	// tidyPatience is how long a node holds its own backups back for the lock that keeps all others out. Since nodes that
	// want it make no backups, one of them gets it.
	tidyPatience = 20 * time.Second
	// pruneRest is how many times as long as a prune has taken the repository is then left to others.
	pruneRest = 20
	// lockedTooLong is how long backups, of which a first one can take very long, may keep the repository from being tidied.
	lockedTooLong = 24 * time.Hour
)

// keepTidy writes notes, and removes what is no longer kept, until the engine closes.
func (s *Service) keepTidy() {
	var t tidier
	for retry := firstTidyRetry; ; {
		err := t.tidy(s.lifetime, s)
		sleep := tidyInterval
		if s.lifetime.Err() != nil {
			return
		}
		switch s.noteTidying(err); {
		case err != nil:
			sleep, retry = retry, min(2*retry, longestTidyRetry)
			s.log.Warn("the repository for backups could not be tidied, which will be retried", "next_try", sleep.String(), "error", err)
		case s.isPruneWanted():
			sleep, retry = min(sleep, time.Until(t.pruneAt)), firstTidyRetry
		default:
			retry = firstTidyRetry
		}
		select {
		case <-s.lifetime.Done():
		case <-s.tidyUp:
		case <-time.After(sleep):
		}
	}
}

// noteTidying makes a failure a problem of the node, unless it is the first or comes from a lock: those are usually others
// at work in the repository.
func (s *Service) noteTidying(err error) {
	if err == nil {
		s.tidyFailures.Store(0)
		s.ledger.update(func(p *pending) { p.Tidying = failure{} })
		return
	}
	isRepeated := s.tidyFailures.Add(1) > 1
	s.ledger.update(func(p *pending) {
		if p.Tidying.At.IsZero() {
			p.Tidying.At = time.Now()
		}
		if isRepeated && (!errors.Is(err, restic.ErrLocked) || time.Since(p.Tidying.At) > lockedTooLong) {
			p.Tidying.Cause = err.Error()
		}
	})
}

// isPruneWanted reports whether there is room to free, and no backup that would resume from what a prune removes.
func (s *Service) isPruneWanted() bool {
	p := s.ledger.read()
	return p.HasUnused && len(p.Unfinished) == 0
}

// tidier is what one round of tidying leaves to the next.
type tidier struct{ pruneAt time.Time }

func (t *tidier) tidy(ctx context.Context, s *Service) error {
	c, err := s.index.fresh(ctx)
	if err != nil {
		return err
	}
	s.locate()
	s.ledger.update(s.dropOutdated)
	if !s.index.hasSeen() {
		return nil
	}
	s.replan.send()
	s.reverify.send()
	// A lock that cannot be removed matters only once it is in the way.
	if err := s.restic.DropOwnLocks(ctx); errors.Is(err, volume.ErrUnavailable) {
		return err
	}
	if err := s.writeNotes(ctx, c); err != nil {
		return err
	}
	if expiring := s.ledger.read().ToExpire; len(s.garbage(expiring)) == 0 && !t.isPruneDue(s) {
		s.noteExpired(expiring)
		return c.unreadable()
	}
	if err := s.exclusively(ctx, func() error { return t.removeGarbage(ctx, s) }); err != nil && c.unreadable() == nil {
		return err
	}
	return c.unreadable() // It makes every prune fail.
}

func (t *tidier) isPruneDue(s *Service) bool {
	return s.isPruneWanted() && !time.Now().Before(t.pruneAt)
}

func (t *tidier) removeGarbage(ctx context.Context, s *Service) error {
	fault.Point("backup.forget.before")
	expiring := s.ledger.read().ToExpire
	if garbage := s.garbage(expiring); len(garbage) > 0 {
		if err := s.forget(ctx, garbage, tidyPatience); err != nil {
			return err
		}
	}
	s.noteExpired(expiring)
	if !t.isPruneDue(s) {
		return nil
	}
	fault.Point("backup.prune.before")
	began, forgotten := time.Now(), s.forgets.Load()
	if err := s.restic.Prune(ctx); err != nil {
		return err
	}
	// A user's delete may have ended after the prune had read the list.
	s.ledger.update(func(p *pending) { p.HasUnused = s.forgets.Load() != forgotten })
	t.pruneAt = time.Now().Add(pruneRest * time.Since(began))
	return nil
}

func (s *Service) noteExpired(done map[string]bool) {
	s.ledger.update(func(p *pending) { maps.DeleteFunc(p.ToExpire, func(id string, _ bool) bool { return done[id] }) })
}

// exclusively runs work while none of this node's backups is under way, unless they take too long to end.
func (s *Service) exclusively(ctx context.Context, work func() error) error {
	waiting, cancel := context.WithTimeout(ctx, tidyPatience)
	defer cancel()
	if s.underWay.Acquire(waiting, allRuns) != nil {
		return volume.ErrUnavailable.Errorf("%w by this node's own backups", restic.ErrLocked)
	}
	defer s.underWay.Release(allRuns)
	return work()
}

// dropOutdated removes what is pending for volumes that have gone, and gives up backups that nobody has resumed.
func (s *Service) dropOutdated(p *pending) {
	maps.DeleteFunc(p.ToExpire, func(id string, _ bool) bool { return s.engine.Record(id) == nil })
	maps.DeleteFunc(p.Failures, func(id string, _ failure) bool { return s.engine.Record(id) == nil })
	maps.DeleteFunc(p.Lost, func(id string, _ *state.Volume) bool {
		rec := s.engine.Record(id)
		return rec != nil && rec.Phase == state.Ready && !s.engine.HasLostData(id)
	})
	maps.DeleteFunc(p.Trials, func(id string, _ trial) bool { return s.engine.Record(id) == nil || s.index.known().volumes[id] == nil })
	if !s.underWay.TryAcquire(allRuns) {
		return
	}
	defer s.underWay.Release(allRuns)
	for id, at := range p.Unfinished {
		if time.Since(at) > resumeTime {
			delete(p.Unfinished, id)
			p.HasUnused = true
		}
	}
	p.HasUnused = p.HasUnused && s.index.hasSeen()
}

// garbage is exact only while none of this node's backups is under way. expiring is a pending.ToExpire.
func (s *Service) garbage(expiring map[string]bool) []string {
	scheduled := s.engine.Scheduled()
	maps.DeleteFunc(scheduled, func(id string, _ *state.Volume) bool { return !expiring[id] })
	return s.index.known().garbage(scheduled, s.installation)
}

// writeNotes tells the repository which of its volumes have been deleted here, and which have come here.
func (s *Service) writeNotes(ctx context.Context, c *catalog) error {
	for id, standing := range s.engine.Standings(slices.Collect(maps.Keys(c.volumes))) {
		h, incarnation, restoredFrom := c.volumes[id], int64(0), int64(0)
		if rec := s.engine.Record(id); rec != nil {
			incarnation, restoredFrom = rec.Restored, rec.RestoredFrom
		} else if standing == engine.Here {
			continue // It has gone just now.
		}
		for _, note := range h.notesDue(standing, incarnation, s.installation) {
			note.VolumeID, note.VolumeName, note.Node, note.installation = id, h.backups[0].VolumeName, s.node, s.installation
			note.restoredFrom = restoredFrom
			if err := s.saveRecord(ctx, &note, &state.Volume{Name: note.VolumeName}); err != nil {
				return err
			}
			s.index.add(note)
			s.replan.send() // The note of a restore tells which backups count.
		}
	}
	return nil
}
