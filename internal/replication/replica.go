package replication

import (
	"context"
	"hash/crc64"
	"sync"
	"time"

	"github.com/hashicorp/go-hclog"

	"github.com/hostpath-csi/hostpath-csi/internal/replication/protocol"
	"github.com/hostpath-csi/hostpath-csi/internal/schedule/queue"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// replica is this node's part in one replicated volume. It has what both roles need: the record, the exchange of
// statements, and the reconciler. The role changes at any time, so primary and standby both always exist, and each of
// their steps checks the record.
type replica struct {
	id, node string
	service  *Service
	store    *Store
	log      hclog.Logger

	primary  *primary
	standby  *standby
	tracker  *tracker
	failures *taskFailures

	// promised is the largest size that another node has told this node of while it was the primary.
	promised struct {
		sync.Mutex
		bytes int64
	}
	// last is the record as the previous reconcile found it. Only reconcile uses it.
	last *state.Volume
}

func newReplica(s *Service, id string) *replica {
	r := &replica{id: id, node: s.node, service: s, store: s.store, log: s.log}
	r.tracker = &tracker{id: id, node: s.node, store: s.store, contacts: map[string]*contact{}, others: map[string]sighting{}}
	r.failures = &taskFailures{id: id, log: s.log, lifetime: s.lifetime}
	r.primary = &primary{id: id, node: s.node, store: s.store, replica: r, tracker: r.tracker}
	r.standby = &standby{id: id, node: s.node, store: s.store, replica: r, tracker: r.tracker}
	return r
}

// wake has reconcile run soon.
func (r *replica) wake() { r.service.reconciles.Add(r.id) }

// record returns the volume's record, or an error if this node is no longer one of its homes.
func (r *replica) record() (*state.Volume, error) {
	rec := r.store.Records.Record(r.id)
	if !rec.IsHome() {
		return nil, volume.ErrUnavailable.Errorf("it is no longer on node %q: try again", r.node)
	}
	return rec, nil
}

// reconcile does what the volume's role calls for now, and returns the delay until its next run. A change of the record
// or an unmount has it run at once.
func (r *replica) reconcile(ctx context.Context) (time.Duration, error) {
	r.service.leases.Review(r.id)
	rec := r.store.Records.Record(r.id)
	if !rec.IsHome() {
		r.notifyDeleted(ctx)
		r.service.history.Queue(r.id)
		r.last = nil
		r.service.replicas.dropIfGone(r.id)
		return queue.Never, nil
	}
	r.last = rec
	if rec.IsStandby() {
		return r.standby.check(ctx, rec), nil
	}
	if wait := r.primary.firstSync.remaining(); wait > 0 {
		return wait, nil
	}
	if len(rec.Replica.View.Homes) == 1 {
		r.schedulePrune()
		return queue.Never, nil
	}
	r.primary.scheduleSyncs(rec)
	r.service.verifications.Add(r.id)
	return untilNextSync(rec.ID, volume.ReplicationOf(rec).SyncInterval), nil
}

// untilNextSync returns the rest of the present interval. Volumes are staggered by their IDs.
func untilNextSync(id string, interval time.Duration) time.Duration {
	offset := time.Duration(crc64.Checksum([]byte(id), staggerTable) % uint64(interval))
	return time.Until(time.Now().Add(-offset).Truncate(interval).Add(offset + interval))
}

var staggerTable = crc64.MakeTable(crc64.ISO)

// notifyDeleted has the other homes of a volume that was deleted here check now, and so find its tombstone. A home that
// is down checks by itself when it is back.
func (r *replica) notifyDeleted(ctx context.Context) {
	// A standby deletes a volume only if no home has a copy; see prepareDelete.
	if r.last == nil || r.last.IsStandby() && len(r.last.Replica.History) > 0 {
		return
	}
	protocol.Collect(ctx, r.last.Replica.View.Others(r.node), func(ctx context.Context, node string) (protocol.Reply, error) {
		return protocol.Call(ctx, r.service.peers, node, protocol.Statement{ID: r.id}, protocol.NotifyDeleted)
	})
}

func (r *replica) schedulePrune() { r.service.prunes.Add(r.id) }

// prune removes the moments that no home needs any more. After a failure, the next sync tries again.
func (r *replica) prune(ctx context.Context) (time.Duration, error) {
	rec := r.store.Records.Record(r.id)
	if !rec.IsHome() || rec.Replica.OneStream {
		return queue.Never, nil
	}
	var err error
	if len(rec.Replica.View.Homes) == 1 || r.store.Moments.CountBases(rec) > 1 {
		err = r.store.Moments.Prune(ctx, r.id)
	}
	r.failures.note(pruning, err)
	return queue.Never, nil
}
