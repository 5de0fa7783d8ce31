// Package keylock provides one lock for each key, whose waiters respect their deadlines.
package keylock

import (
	"context"
	"sync"
)

// Set is a set of locks. Its zero value is ready, and it keeps nothing for keys that are free.
type Set struct {
	mu   sync.Mutex
	held map[string]chan struct{}
}

// Lock waits for the key's lock. Any goroutine may call the returned function, once, to release it.
func (s *Set) Lock(ctx context.Context, key string) (unlock func(), err error) {
	for {
		s.mu.Lock()
		released, taken := s.held[key]
		if !taken {
			unlock = s.take(key)
			s.mu.Unlock()
			return unlock, nil
		}
		s.mu.Unlock()
		select {
		case <-released:
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
}

func (s *Set) take(key string) func() {
	if s.held == nil {
		s.held = map[string]chan struct{}{}
	}
	released := make(chan struct{})
	s.held[key] = released
	return func() {
		s.mu.Lock()
		delete(s.held, key)
		s.mu.Unlock()
		close(released)
	}
}
