package backup

import (
	"context"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/hostpath-csi/hostpath-csi/internal/backup/restic"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

// exclusiveLockTimeout is how long a node holds back its own backups while it waits for an exclusive lock. Nodes that
// are waiting make no backups, so one of them gets the lock.
const exclusiveLockTimeout = 20 * time.Second

// exclusive is the whole weight of a repositoryLock. Each backup takes a weight of one.
const exclusive = 1 << 20

// repositoryLock is shared by this node's backups, and held exclusively for work that needs the repository to itself.
// restic's own locks do the same between nodes, but are not held between a backup's data and its seal.
type repositoryLock struct{ *semaphore.Weighted }

// exclusively runs work while none of this node's backups is under way, unless they take too long to end.
func (l repositoryLock) exclusively(ctx context.Context, work func() error) error {
	waiting, cancel := context.WithTimeout(ctx, exclusiveLockTimeout)
	defer cancel()
	if l.Acquire(waiting, exclusive) != nil {
		return volume.ErrUnavailable.Errorf("%w by this node's own backups", restic.ErrLocked)
	}
	defer l.Release(exclusive)
	return work()
}

// acquireSlot waits for a free slot. release may be called more than once.
func acquireSlot(ctx context.Context, slots *semaphore.Weighted) (release func(), _ error) {
	if err := slots.Acquire(ctx, 1); err != nil {
		return nil, err
	}
	return sync.OnceFunc(func() { slots.Release(1) }), nil
}
