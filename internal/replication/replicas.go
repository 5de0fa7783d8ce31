package replication

import (
	"context"
	"sync"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/schedule/queue"
)

// replicas has a replica for each replicated volume of this node.
type replicas struct {
	store *Store
	make  func(id string) *replica

	mu   sync.Mutex
	byID map[string]*replica
}

// of returns a volume's replica, and makes one if need be.
func (rs *replicas) of(id string) *replica {
	rs.mu.Lock()
	defer rs.mu.Unlock()
	if rs.byID[id] == nil {
		rs.byID[id] = rs.make(id)
		rs.byID[id].wake()
	}
	return rs.byID[id]
}

// lookUp returns a volume's replica, or nil.
func (rs *replicas) lookUp(id string) *replica {
	rs.mu.Lock()
	defer rs.mu.Unlock()
	return rs.byID[id]
}

// homeOf returns the replica of a replicated volume of which this node is a home, or nil.
func (rs *replicas) homeOf(id string) *replica {
	if !rs.store.Records.Record(id).IsHome() {
		return nil
	}
	return rs.of(id)
}

// dropIfGone forgets the replica of a volume that has gone from this node.
func (rs *replicas) dropIfGone(id string) {
	rs.mu.Lock()
	defer rs.mu.Unlock()
	if rec := rs.store.Records.Record(id); rec == nil || rec.Replica == nil {
		delete(rs.byID, id)
	}
}

// perVolume adapts a method of replica to a queue that is keyed by the volume's ID.
func (rs *replicas) perVolume(run func(*replica, context.Context) (time.Duration, error)) func(context.Context, string) (time.Duration, error) {
	return func(ctx context.Context, id string) (time.Duration, error) {
		if r := rs.lookUp(id); r != nil {
			return run(r, ctx)
		}
		return queue.Never, nil
	}
}
