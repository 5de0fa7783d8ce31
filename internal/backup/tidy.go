package backup

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/engine"
	"github.com/hostpath-csi/hostpath-csi/internal/fault"
	"github.com/hostpath-csi/hostpath-csi/internal/restic"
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
)

// keepTidy writes notes, and removes what is no longer kept, until the engine closes.
func (s *Service) keepTidy() {
	var t tidier
	for retry := firstTidyRetry; ; {
		err := t.tidy(s.lifetime, s)
		sleep := tidyInterval
		switch {
		case s.lifetime.Err() != nil:
			return
		case err != nil:
			sleep, retry = retry, min(2*retry, longestTidyRetry)
			s.log.Warn("the repository for backups could not be tidied, which will be retried", "next_try", sleep.String(), "error", err)
		case s.hasUnused.Load():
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

// tidier is what one round of tidying leaves to the next.
type tidier struct{ pruneAt time.Time }

func (t *tidier) tidy(ctx context.Context, s *Service) error {
	c, err := s.index.fresh(ctx)
	if err != nil {
		return err
	}
	if !s.index.hasSeen() {
		s.hasUnused.Store(false)
		return nil
	}
	s.replan.send()
	if err := cmp.Or(s.restic.DropOwnLocks(ctx), s.writeNotes(ctx, c)); err != nil {
		return err
	}
	isPruneDue := func() bool { return s.hasUnused.Load() && !time.Now().Before(t.pruneAt) }
	if len(s.garbage()) == 0 && !isPruneDue() {
		return nil
	}

	waiting, cancel := context.WithTimeout(ctx, tidyPatience)
	defer cancel()
	if s.saves.Acquire(waiting, runsAtOnce) != nil {
		return volume.ErrUnavailable.Errorf("%w by this node's own backups", restic.ErrLocked)
	}
	defer s.saves.Release(runsAtOnce)
	fault.Point("backup.forget.before")
	if garbage := s.garbage(); len(garbage) > 0 {
		if err := s.forget(ctx, garbage, tidyPatience); err != nil {
			return err
		}
	}
	if s.toPrune.Clear(); !isPruneDue() {
		return nil
	}
	fault.Point("backup.prune.before")
	began := time.Now()
	s.hasUnused.Store(false)
	if err := s.restic.Prune(ctx); err != nil {
		s.hasUnused.Store(true)
		return err
	}
	t.pruneAt = time.Now().Add(pruneRest * time.Since(began))
	return nil
}

// garbage is exact only while none of this node's backups is under way.
func (s *Service) garbage() []string {
	schedules := s.engine.Scheduled()
	maps.DeleteFunc(schedules, func(id string, _ volume.Schedule) bool { return !s.toPrune.get(id) })
	return s.index.known().garbage(schedules, s.installation)
}

// writeNotes tells the repository which of its volumes have been deleted here, and which have come here.
func (s *Service) writeNotes(ctx context.Context, c *catalog) error {
	for id, standing := range s.engine.Standings(slices.Collect(maps.Keys(c.volumes))) {
		last := c.volumes[id].last
		due, isDue := noteDue(standing, last, s.node)
		if !isDue {
			continue
		}
		note := entry{Backup: volume.Backup{VolumeID: id, VolumeName: last.VolumeName, Node: s.node}, kind: due, installation: s.installation}
		if err := s.saveRecord(ctx, &note, &state.Volume{Name: last.VolumeName}); err != nil {
			return err
		}
		s.index.add(note)
	}
	return nil
}

// noteDue returns the note that a node owes the repository, whose last word on a volume is last. A node's tombstone
// counts only while the volume was last there, since another may have restored it since.
func noteDue(standing engine.Standing, last entry, node string) (_ kind, isDue bool) {
	isKnownHere := last.Node == node && last.kind != deletedKind
	if standing == engine.Gone {
		return deletedKind, isKnownHere
	}
	return hereKind, standing == engine.Here && !isKnownHere
}
