package restic

import (
	"context"
	"errors"
	"strings"
	"sync"
	"time"

	"github.com/cenkalti/backoff/v5"
)

// restic removes no lock by itself. Its command "unlock" removes those that are 30 minutes old, and those that have
// this host's name and the ID of a process which is gone. To find that out, it sends the process SIGHUP.
//
// A container's name and process IDs say nothing of another's, and after a restart the ID may be anyone's. So each
// installation of the driver gives restic a host name of its own, and unlocks under that name only while none of its runs
// is under way, in a PID namespace where every other process seems gone.

// agedUnlockInterval is how often others' locks are checked for their age while they are in the way.
const agedUnlockInterval = time.Minute

// locks is what is known of the locks that this installation's runs hold.
type locks struct {
	mu      sync.Mutex
	running int
	// clean is true if no finished run has left a lock. It is false after a start, when that is unknown.
	clean bool
}

// DropOwnLocks removes the locks of this installation's runs that were killed, unless another run is under way.
func (r *Repository) DropOwnLocks(ctx context.Context) error {
	l := &r.locks
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.clean || l.running > 0 {
		return nil
	}
	err := r.execute(ctx, invocation{args: []string{"unlock"}, hostName: r.hostName, ownPIDNamespace: true, lockIsOptional: true})
	l.clean = err == nil
	return err
}

// locked runs a command that takes a lock, and waits up to timeout for others' locks to go.
func (r *Repository) locked(ctx context.Context, timeout time.Duration, in invocation) error {
	in.hostName = r.hostName
	// The pauses are random, because two nodes that try at the same instant both fail.
	pauses := backoff.ExponentialBackOff{InitialInterval: 750 * time.Millisecond, MaxInterval: 22500 * time.Millisecond, Multiplier: 2, RandomizationFactor: 1.0 / 3}
	for began := time.Now(); ; {
		// An old lock that cannot be removed is in the way only of runs that need the repository to themselves.
		if err := r.DropOwnLocks(ctx); err != nil && !errors.Is(err, errCannotLock) {
			return err
		}
		err := r.executeCounted(ctx, in)
		if !errors.Is(err, ErrLocked) {
			return err
		}
		r.dropAgedLocks(ctx)
		if time.Since(began) >= timeout {
			return err
		}
		select {
		case <-ctx.Done():
			return context.Cause(ctx)
		case <-time.After(pauses.NextBackOff()):
		}
	}
}

// executeCounted keeps DropOwnLocks from removing the lock of this run.
func (r *Repository) executeCounted(ctx context.Context, in invocation) error {
	l := &r.locks
	l.mu.Lock()
	l.running++
	l.mu.Unlock()
	err := r.execute(ctx, in)
	l.mu.Lock()
	defer l.mu.Unlock()
	l.running--
	// A failed run may have been killed, or have lost the repository. A killed run's lock can also reach a server after the unlock.
	l.clean = l.clean && (err == nil || errors.Is(err, ErrLocked) && !strings.Contains(err.Error(), r.hostName))
	return err
}

// dropAgedLocks removes the locks of dead nodes. It uses a host name that no lock has, so restic goes only by their age.
func (r *Repository) dropAgedLocks(ctx context.Context) {
	if r.agedUnlocks.Allow() {
		_ = r.execute(ctx, invocation{args: []string{"unlock"}, hostName: "hostpath-csi-unlock", lockIsOptional: true}) // The next attempt reports a failure.
	}
}
