package hostvol

import (
	"context"
	"errors"
	"fmt"
	"runtime/debug"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/keylock"
)

var errClosing = ErrUnavailable.Errorf("the driver is stopping: try again when it is back")

// exclusive runs fn under a name's lock. The caller waits only until ctx ends, but fn, once begun, runs
// to its end: a retry queues behind it and finds the work done.
func exclusive[T any](ctx context.Context, m *Manager, locks *keylock.Set, name string, fn func(context.Context) (T, error)) (T, error) {
	type result struct {
		value T
		err   error
	}
	var none T
	unlock, err := locks.Lock(ctx, name)
	if err != nil {
		return none, fmt.Errorf("an earlier call is still at work, try again: %w", err)
	}
	done := make(chan result, 1)
	begun := m.spawn(func() {
		var r result
		defer func() { done <- r }()
		defer unlock()
		defer m.contain(&r.err)
		r.value, r.err = fn(m.ctx)
	})
	if !begun {
		unlock()
		return none, errClosing
	}
	select {
	case r := <-done:
		return r.value, r.err
	case <-ctx.Done():
		return none, fmt.Errorf("the work goes on, ask again: %w", ctx.Err())
	}
}

// spawn starts work that Close waits for, unless Close has begun.
func (m *Manager) spawn(fn func()) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	select {
	case <-m.closing:
		return false
	default:
		m.work.Go(fn)
		return true
	}
}

// contain, when deferred, turns a panic into an error.
func (m *Manager) contain(err *error) {
	if r := recover(); r != nil {
		m.log.Error("panic", "cause", r, "stack", string(debug.Stack()))
		*err = fmt.Errorf("the driver panicked (%v): please report this with its log", r)
	}
}

// change runs fn on an existing volume under its lock.
func (m *Manager) change(ctx context.Context, v *volume, fn func(context.Context) error) error {
	rec := v.record()
	_, err := exclusive(ctx, m, &m.volumeLocks, rec.Name, func(ctx context.Context) (struct{}, error) {
		if v.gone.Load() {
			return struct{}{}, errGone
		}
		return struct{}{}, fn(ctx)
	})
	return about("volume", rec.Name, err)
}

var errGone = ErrNotFound.Errorf("it has been deleted")

// attempt identifies a request that copies data, and so may outlast its caller.
type attempt struct {
	noun, name, request string
}

type failure struct {
	err error
	at  time.Time
}

const failureLifetime = 10 * time.Minute

// retell runs fn, unless its last run failed after the caller had left: then this caller gets that
// error. Otherwise the retries of a slow copy would start it again for ever, and never learn why.
func retell[T any](caller context.Context, m *Manager, key attempt, fn func() (T, error)) (T, error) {
	m.mu.Lock()
	last, found := m.unheard[key]
	if caller.Err() == nil {
		delete(m.unheard, key)
	}
	m.mu.Unlock()
	if found && time.Since(last.at) < failureLifetime {
		var none T
		return none, last.err
	}
	value, err := fn()
	if err != nil && caller.Err() != nil && !errors.Is(err, context.Canceled) {
		m.log.Warn("failed after its caller had left", key.noun, key.name, "error", err)
		m.mu.Lock()
		m.unheard[key] = failure{err, time.Now()}
		m.mu.Unlock()
	}
	return value, err
}
