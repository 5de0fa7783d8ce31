package hostvol

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"
)

// Orchestrators retry a failed snapshot or clone for ever. These bound what that costs the workload.
const (
	// costlyCopy is how long a copy must have run for its failure to be remembered.
	costlyCopy = time.Second

	firstRetryPause, longestRetryPause   = 5 * time.Second, 5 * time.Minute
	firstFreezePause, longestFreezePause = time.Minute, time.Hour
)

// backoff is a pause that doubles with each failure in a row.
type backoff struct {
	pause time.Duration
	until time.Time
}

func (b backoff) next(now time.Time, first, longest time.Duration) backoff {
	pause := min(max(2*b.pause, first), longest)
	return backoff{pause, now.Add(pause)}
}

// copyHistory is what recent copies of one volume have shown, whatever names they were asked for under.
type copyHistory struct {
	mu      sync.Mutex
	failure error
	retry   backoff // after a costly copy that failed
	freeze  backoff // after a freeze that ran out before its copy had ended
}

func (h *copyHistory) freezeOverran() {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.freeze = h.freeze.next(time.Now(), firstFreezePause, longestFreezePause)
}

func (h *copyHistory) mayFreeze() bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	return time.Now().After(h.freeze.until)
}

// copyEnded remembers a costly copy of a volume that has failed. A lack of room is found before the next one begins,
// and a size that is too small is the fault of one request.
func (s *source) copyEnded(err error, costly bool) {
	if s.live == nil || s.fuzzy {
		return
	}
	h := &s.live.copies
	h.mu.Lock()
	defer h.mu.Unlock()
	if err == nil {
		h.failure, h.retry = nil, backoff{}
	} else if costly && !errors.Is(asNoRoom(err), ErrNoRoom) && !errors.Is(err, ErrOutOfRange) && !errors.Is(err, context.Canceled) {
		h.failure, h.retry = err, h.retry.next(time.Now(), firstRetryPause, longestRetryPause)
	}
}

// recentFailure returns the error of the last copy of a source while it is too soon for another. Stopping the
// workload, or accepting a fuzzy copy, ends the pause.
func (m *Manager) recentFailure(src *source) error {
	if src == nil || src.live == nil || src.fuzzy {
		return nil
	}
	h := &src.live.copies
	h.mu.Lock()
	failure, left := h.failure, time.Until(h.retry.until)
	h.mu.Unlock()
	if left <= 0 || len(m.cfg.Attacher.Mounts(src.storage.ID)) == 0 {
		return nil
	}
	return fmt.Errorf("its last copy failed, and the next will not be tried for %s: %w", left.Truncate(time.Second)+time.Second, failure)
}
