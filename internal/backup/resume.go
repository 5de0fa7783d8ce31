package backup

import (
	"context"
	"time"
)

const (
	// worthResuming is how long a backup must have run for what it has sent to be kept for the next try.
	worthResuming = 5 * time.Second
	// resumeTime is how long that is kept. No prune runs meanwhile, unless a user deletes a backup.
	resumeTime = 24 * time.Hour
)

// noteUnderWay records a long backup of a volume or a snapshot, so that a later try can resume it even after a kill. The
// caller tells end whether the backup was interrupted, as opposed to finished or refused.
func (s *Service) noteUnderWay(source string) (end func(isInterrupted bool)) {
	_, isResumed := s.ledger.read().Unfinished[source]
	noted := make(chan struct{})
	timer := time.AfterFunc(worthResuming, func() {
		defer close(noted)
		s.ledger.update(func(p *pending) { p.Unfinished[source] = time.Now() })
	})
	return func(isInterrupted bool) {
		if !timer.Stop() {
			<-noted
		} else if !isResumed {
			return
		}
		if isInterrupted {
			s.hasUnindexed.Store(true)
		}
		s.ledger.update(func(p *pending) {
			if p.Unfinished[source] = time.Now(); !isInterrupted {
				delete(p.Unfinished, source)
				p.HasUnused = p.HasUnused || isResumed
			}
		})
	}
}

// prepareResume lets a backup find the data that an interrupted one has sent. Without that, it only sends more.
func (s *Service) prepareResume(ctx context.Context, source string) {
	if _, isUnfinished := s.ledger.read().Unfinished[source]; !isUnfinished || !s.hasUnindexed.Load() {
		return
	}
	err := s.exclusively(ctx, func() error {
		if !s.hasUnindexed.Load() {
			return nil
		}
		err := s.restic.Reindex(ctx, tidyPatience)
		s.hasUnindexed.Store(err != nil)
		return err
	})
	if err != nil && ctx.Err() == nil {
		s.log.Warn("a backup may send some data again", "id", source, "error", err)
	}
}
