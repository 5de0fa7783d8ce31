package replication

import (
	"context"
	"fmt"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/schedule/queue"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

// A standby that is promoted after it has missed an expansion is smaller than the volume's users were promised. It
// learns the promised size from any node that knows it, and then expands the volume.

// noteSize schedules an expansion if this node is the primary, and another node knows the volume to be larger.
func (r *replica) noteSize(theirs int64) {
	if r.missedSize(theirs) > 0 {
		r.service.expansions.Add(r.id)
	}
}

// missedSize takes in a size that another node has told of, and returns the size to expand to, or 0.
func (r *replica) missedSize(theirs int64) int64 {
	rec, err := r.primary.record()
	if err != nil || rec.Deleted != 0 {
		return 0
	}
	r.promised.Lock()
	defer r.promised.Unlock()
	r.promised.bytes = max(r.promised.bytes, theirs)
	if rec.Bytes >= r.promised.bytes {
		r.failures.note(expanding, nil)
		return 0
	}
	return r.promised.bytes
}

// expand is a run of the queue of expansions.
func (r *replica) expand(ctx context.Context) (time.Duration, error) {
	bytes := r.missedSize(0)
	if bytes == 0 {
		return queue.Never, nil
	}
	expand := r.store.Volumes.Expand // The next mount grows the filesystem.
	if r.store.Mounts.IsMounted(r.id) {
		expand = r.store.Volumes.ExpandFilesystem
	}
	_, err := expand(ctx, r.id, volume.Range{Min: bytes})
	if err != nil {
		err = fmt.Errorf("it is to have %s: %w", volume.Human(bytes), err)
	}
	r.failures.note(expanding, err)
	return queue.Never, err
}
