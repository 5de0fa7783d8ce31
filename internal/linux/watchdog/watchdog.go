// Package watchdog gives up on system calls that should return at once, and don't. A call into a filesystem that
// hangs cannot be interrupted, so it is left behind on a thread of its own.
package watchdog

import (
	"errors"
	"sync"
	"sync/atomic"
	"time"
)

// ErrHung means that a call has not returned in time.
var ErrHung = errors.New("does not answer")

// How long a call may have run before its callers give up.
const (
	// ShortWait is for callers that have other storage to attend to, such as a list.
	ShortWait = 2 * time.Second
	// LongWait is for callers that need this very storage. It lets a sleeping disk spin up.
	LongWait = 8 * time.Second
)

// Guard runs one call at a time, so storage that hangs costs one thread however often it is asked. Once that call
// is overdue, all others fail at once until it returns. The zero value is ready.
type Guard struct {
	running atomic.Pointer[call]
}

type call struct {
	began time.Time
	done  chan struct{}
}

func (c *call) endsWithin(wait time.Duration) bool {
	select {
	case <-c.done:
		return true
	case <-time.After(time.Until(c.began.Add(wait))):
		return false
	}
}

// Ask returns the result of fn, or ErrHung if fn or an earlier call of the guard has run for longer than wait.
// fn may go on after Ask has returned, so it must write to nothing that its caller reads.
func Ask[T any](g *Guard, wait time.Duration, fn func() T) (T, error) {
	var none, result T
	own := &call{done: make(chan struct{})}
	for own.began = time.Now(); !g.running.CompareAndSwap(nil, own); own.began = time.Now() {
		if earlier := g.running.Load(); earlier != nil && !earlier.endsWithin(wait) {
			return none, ErrHung
		}
	}
	go func() {
		result = fn()
		g.running.Store(nil)
		close(own.done)
	}()
	if !own.endsWithin(wait) {
		return none, ErrHung
	}
	return result, nil
}

// Try is Ask for a function that can fail by itself.
func Try[T any](g *Guard, wait time.Duration, fn func() (T, error)) (T, error) {
	var value T
	failure, hung := Ask(g, wait, func() (err error) {
		value, err = fn()
		return err
	})
	if hung != nil {
		var none T
		return none, hung
	}
	return value, failure
}

var guards sync.Map

// For returns the process's one guard for a directory of its configuration. All that look at the directory share
// the guard, so only the first of them waits to learn that it hangs.
func For(dir string) *Guard {
	guard, _ := guards.LoadOrStore(dir, new(Guard))
	return guard.(*Guard)
}
