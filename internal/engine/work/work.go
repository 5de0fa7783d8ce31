// Package work runs changes apart from their callers, so that no deadline cuts one short, and ends them at a stop.
package work

import (
	"context"
	"errors"
	"fmt"
	"runtime/debug"
	"sync"
	"time"

	"github.com/hashicorp/go-hclog"

	"github.com/hostpath-csi/hostpath-csi/internal/records"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

// ErrClosing is the answer to a request that comes, or is interrupted, while the driver stops.
var ErrClosing = volume.ErrUnavailable.Errorf("the driver is stopping: try again when it is back")

// Worker runs changes apart from their callers, and stops them when the engine closes.
type Worker struct {
	log hclog.Logger
	// ctx is that of all work, which outlives its callers.
	ctx       context.Context
	interrupt context.CancelFunc
	// accepting ends earlier, when the stop begins.
	accepting     context.Context
	stopAccepting context.CancelFunc

	mu         sync.Mutex
	changes    sync.WaitGroup
	background sync.WaitGroup

	failures failureCache
}

// New returns a worker that takes work until Stop.
func New(log hclog.Logger) *Worker {
	w := &Worker{log: log}
	w.ctx, w.interrupt = context.WithCancel(context.Background())
	w.accepting, w.stopAccepting = context.WithCancel(w.ctx)
	return w
}

// Context is that of all work. It ends when Stop interrupts what is left.
func (w *Worker) Context() context.Context { return w.ctx }

// Lifetime ends as soon as Stop is called.
func (w *Worker) Lifetime() context.Context { return w.accepting }

// Lock waits for a lock and returns its release.
type Lock func(context.Context) (unlock func(), err error)

// lockPatience is how long work that nobody has asked for waits for a lock.
const lockPatience = 2 * time.Second

// Promptly returns a lock that gives up soon. It is for work that will be tried again.
func Promptly(lock Lock) Lock {
	return func(ctx context.Context) (func(), error) {
		ctx, cancel := context.WithTimeout(ctx, lockPatience)
		defer cancel()
		return lock(ctx)
	}
}

// Run runs fn under a lock. The caller waits only until its context ends, but fn, once begun, runs to its end:
// a retry queues behind it and finds the work done.
func Run[T any](caller context.Context, w *Worker, lock Lock, fn func(context.Context) (T, error)) (none T, _ error) {
	unlock, err := lock(caller)
	if errors.Is(err, records.ErrRemoved) {
		return none, err
	} else if err != nil {
		return none, fmt.Errorf("an earlier call is still at work, try again: %w", err)
	}
	var value T
	done := make(chan error, 1)
	if !w.spawn(&w.changes, func() {
		var err error
		defer func() { done <- err }()
		defer unlock()
		defer w.containPanic(&err)
		value, err = fn(w.ctx)
	}) {
		unlock()
		return none, ErrClosing
	}
	select {
	case err := <-done:
		return value, err
	case <-caller.Done():
		return none, fmt.Errorf("the work goes on, ask again: %w", caller.Err())
	}
}

// Do is Run for work without a result.
func (w *Worker) Do(caller context.Context, lock Lock, fn func(context.Context) error) error {
	_, err := Run(caller, w, lock, func(ctx context.Context) (struct{}, error) { return struct{}{}, fn(ctx) })
	return err
}

// ForCaller runs fn under a lock that is held already, or under none if unlock is nil. Unlike Do, it interrupts fn when
// the caller's context ends, and returns only when fn has. So fn may use the caller's stream.
func (w *Worker) ForCaller(caller context.Context, unlock func(), fn func(context.Context) error) error {
	if unlock == nil {
		unlock = func() {}
	}
	return w.Do(context.Background(), func(context.Context) (func(), error) { return unlock, nil }, func(ctx context.Context) error {
		ctx, cancel := context.WithCancel(ctx)
		defer cancel()
		defer context.AfterFunc(caller, cancel)()
		return fn(ctx)
	})
}

// Go starts a task that ends with the worker's context, unless the worker is stopping.
func (w *Worker) Go(task func()) { w.spawn(&w.background, task) }

func (w *Worker) spawn(group *sync.WaitGroup, fn func()) bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.accepting.Err() != nil {
		return false
	}
	group.Go(fn)
	return true
}

// containPanic, when deferred, turns a panic into an error.
func (w *Worker) containPanic(err *error) {
	if r := recover(); r != nil {
		w.log.Error("panic", "cause", r, "stack", string(debug.Stack()))
		*err = fmt.Errorf("the driver panicked (%v): please report this with its log", r)
	}
}

// interruptTime is how long work may take to end once it has been interrupted. What is still running then is stuck
// in a system call. It is left behind as a kill would leave it, and the next start finishes it.
const interruptTime = 4 * time.Second

// Stop lets changes run until ctx ends, and then interrupts them.
func (w *Worker) Stop(ctx context.Context) {
	w.mu.Lock()
	w.stopAccepting()
	w.mu.Unlock()
	defer context.AfterFunc(ctx, w.interrupt)()
	ended := make(chan struct{})
	go func() {
		w.changes.Wait()
		w.interrupt()
		w.background.Wait()
		close(ended)
	}()
	<-w.ctx.Done()
	select {
	case <-ended:
	case <-time.After(interruptTime):
		w.log.Warn("stopping without the work that waits for storage that does not answer")
	}
}

// IsStop reports whether an error only comes from the engine's closing, and so is not worth a line of the log.
func (w *Worker) IsStop(err error) bool { return errors.Is(err, ErrClosing) || w.ctx.Err() != nil }
