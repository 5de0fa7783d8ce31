package backup

import (
	"context"
	"sync/atomic"
	"time"
)

const (
	// worthResuming is how long a backup must have run for its uploaded data to be kept for the next attempt.
	worthResuming = 5 * time.Second
	// resumeTime is how long that data is kept. No prune runs meanwhile, unless a user deletes a backup.
	resumeTime = 24 * time.Hour
)

// resumer lets a backup reuse the data that an interrupted one has uploaded. A source is a volume's or a snapshot's ID.
type resumer struct {
	restic repository
	ledger *ledger
	lock   repositoryLock
	// hasUnindexed is true if the repository may hold uploaded data that restic's index does not list.
	hasUnindexed atomic.Bool
}

func newResumer(repo repository, l *ledger, lock repositoryLock) *resumer {
	r := &resumer{restic: repo, ledger: l, lock: lock}
	r.hasUnindexed.Store(len(l.read().Unfinished) > 0)
	l.update(func(p *pending) {
		for source := range p.Unfinished {
			p.Unfinished[source] = time.Now() // The backup may have run until just before this start.
		}
	})
	return r
}

// track records a backup in the ledger once it has run for a while, so that it can be resumed even after a kill. The
// caller tells end whether the backup was interrupted, as opposed to finished or refused.
func (r *resumer) track(source string) (end func(isInterrupted bool)) {
	_, isResumed := r.ledger.read().Unfinished[source]
	recorded := make(chan struct{})
	timer := time.AfterFunc(worthResuming, func() {
		defer close(recorded)
		r.ledger.update(func(p *pending) { p.Unfinished[source] = time.Now() })
	})
	return func(isInterrupted bool) {
		if !timer.Stop() {
			<-recorded
		} else if !isResumed {
			return
		}
		if isInterrupted {
			r.hasUnindexed.Store(true)
			r.ledger.update(func(p *pending) { p.Unfinished[source] = time.Now() })
			return
		}
		r.ledger.update(func(p *pending) {
			delete(p.Unfinished, source)
			p.HasUnused = p.HasUnused || isResumed
		})
	}
}

// prepare adds an interrupted backup's data to restic's index. If that fails, the next backup only uploads more.
func (r *resumer) prepare(ctx context.Context, source string) error {
	if _, isUnfinished := r.ledger.read().Unfinished[source]; !isUnfinished || !r.hasUnindexed.Load() {
		return nil
	}
	return r.lock.exclusively(ctx, func() error {
		if !r.hasUnindexed.Load() {
			return nil
		}
		err := r.restic.Reindex(ctx, exclusiveLockTimeout)
		r.hasUnindexed.Store(err != nil)
		return err
	})
}
