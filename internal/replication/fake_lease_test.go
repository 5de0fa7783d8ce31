package replication

import (
	"context"
	"sync"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/replication/lease"
)

// fakeLeases is a LeaseStore on the bubble's clock.
type fakeLeases struct {
	mu    sync.Mutex
	boot  time.Time
	saved lease.Saved
}

func (f *fakeLeases) Now() lease.Instant {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.boot.IsZero() {
		f.boot = time.Now().Add(-time.Hour)
	}
	return time.Since(f.boot)
}

func (f *fakeLeases) Load() lease.Saved {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.saved
}

func (f *fakeLeases) Save(saved lease.Saved) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.saved = saved
	return nil
}

func (s *fakeStore) setFence(verdict writeState) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.fence = verdict
	return nil
}

func (s *fakeStore) writes() writeState { return read(s, func() writeState { return s.fence }) }

func (s *fakeStore) HoldWrites(context.Context, string) error   { return s.setFence(hold) }
func (s *fakeStore) RefuseWrites(context.Context, string) error { return s.setFence(refuse) }
func (s *fakeStore) AllowWrites(context.Context, string) error  { return s.setFence(allow) }
func (s *fakeStore) IsHeld(string) bool                         { return s.writes() != allow }

// writeState is what the service has last asked for a volume's writes.
type writeState int

const (
	allow writeState = iota
	hold
	refuse
)
