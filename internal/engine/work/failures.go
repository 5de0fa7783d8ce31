package work

import (
	"context"
	"errors"
	"maps"
	"sync"
	"time"
)

// failureLifetime is how long a failure waits for a retry to fetch it.
const failureLifetime = 10 * time.Minute

// Attempt identifies a request that copies data, and so may outlast its caller.
type Attempt struct{ Noun, Name, Request string }

// failureCache holds the failures that happened after their callers had left.
type failureCache struct {
	mu       sync.Mutex
	failures map[Attempt]cachedFailure
}

type cachedFailure struct {
	err error
	at  time.Time
}

// WithCachedFailure runs fn, unless its last run failed after the caller had left: then this caller gets that error.
// Otherwise the retries of a slow copy would start it again for ever, and never learn why.
func WithCachedFailure[T any](caller context.Context, w *Worker, key Attempt, fn func() (T, error)) (none T, _ error) {
	if err := w.failures.fetch(key, caller.Err() == nil); err != nil {
		return none, err
	}
	value, err := fn()
	if err != nil && caller.Err() != nil && !errors.Is(err, context.Canceled) {
		w.log.Warn("failed after its caller had left", key.Noun, key.Name, "error", err)
		w.failures.put(key, err)
	}
	return value, err
}

// fetch returns a cached failure, and drops it if someone is there to hear it.
func (c *failureCache) fetch(key Attempt, heard bool) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	last := c.failures[key]
	if heard {
		delete(c.failures, key)
	}
	if time.Since(last.at) > failureLifetime {
		return nil
	}
	return last.err
}

func (c *failureCache) put(key Attempt, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.failures == nil {
		c.failures = map[Attempt]cachedFailure{}
	}
	maps.DeleteFunc(c.failures, func(_ Attempt, f cachedFailure) bool { return time.Since(f.at) > failureLifetime })
	c.failures[key] = cachedFailure{err, time.Now()}
}
