package replication

import (
	"context"
	"hash/crc64"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/cluster/transport"
	"github.com/hostpath-csi/hostpath-csi/internal/engine"
	"github.com/hostpath-csi/hostpath-csi/internal/replication/ownership"
	"github.com/hostpath-csi/hostpath-csi/internal/support/keylock"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

const (
	// shortWait is how long a node that may not be needed is waited for.
	shortWait = 2 * time.Second
	// answerWait is how long any node may take to answer a message without a copy.
	answerWait = 30 * time.Second
	// A standby asks after its primary at the first of these, or with failover=auto or work to finish at the second.
	usualAsking, keenAsking = 30 * time.Second, 5 * time.Second
	// startingTime is about how long a workload takes to start.
	startingTime = 2 * time.Second
	// The pause after a failed sync doubles between these.
	firstRetry, longestRetry = time.Second, 16 * time.Second
)

// follower looks after one volume's other homes.
type follower struct {
	*Service
	id    string
	woken chan struct{}

	// locks has one lock for each standby, which is held for a sync with it, and those named below.
	locks keylock.Set
	// urgent counts the handovers and unpublishes that wait for a sync, which is then not throttled.
	urgent, receiving, moving atomic.Int32

	state    sync.Mutex // guards the rest
	contacts map[string]*contact
	term     ownership.Term // that contacts and taken are of
	taken    engine.Taken   // the primary's last capture
	tookOver time.Time      // when this node last set out to take it over
	// confirmed is when the primary last asked all of its standbys for a later term.
	confirmed time.Time
	// bases are the moments that a standby keeps beside its own; nil for all, until the primary has said.
	bases []ownership.Moment
	// current says that a standby's moment has every write up to a later time than when it was taken.
	current ownership.Moment
	asOf    time.Time
	// A standby has last heard from a primary that serves at heard, and has failed to since silentSince.
	heard, silentSince time.Time
	silence            error
	// others is what each node has last said of the volume, since the last promotion.
	others map[string]sighting
	// failures has the last error of each task that has not succeeded since.
	failures [taskCount]error
	// promised is the largest size that another node has told the primary of, and growing says that grow is at work.
	promised int64
	growing  bool
}

// These name locks, and are no keys of nodes.
const (
	captureLock  = "/capture"
	handoverLock = "/handover"
	homesLock    = "/homes" // held for a user's change to the homes
)

func (f *follower) wake() {
	select {
	case f.woken <- struct{}{}:
	default:
	}
}

// record returns the volume's record, or an error if this node is no longer one of its homes.
func (f *follower) record() (*state.Volume, error) {
	rec := f.store.Records.Record(f.id)
	if !rec.IsHome() {
		return nil, volume.ErrUnavailable.Errorf("it is no longer on node %q: try again", f.node)
	}
	return rec, nil
}

// primaryRecord is record for work that only the primary does.
func (f *follower) primaryRecord() (*state.Volume, error) {
	rec, err := f.record()
	if err != nil {
		return nil, err
	}
	return rec, volume.RefuseStandby(rec)
}

func (f *follower) follow() {
	var last *state.Volume
	for due := time.Now(); f.lifetime.Err() == nil; {
		var next <-chan time.Time
		switch rec, err := f.record(); {
		case err != nil:
			f.tellOfDelete(last)
			if last = nil; f.leave(f) {
				return
			}
		case rec.IsStandby():
			last, next = rec, time.After(f.lookAfterPrimary(rec))
		case f.untilFirstSync(rec) > 0:
			last, next = rec, time.After(f.untilFirstSync(rec))
		default:
			last = rec
			f.syncAll(rec, due)
			if len(rec.Replica.View.Homes) > 1 {
				next = time.After(time.Until(f.nextSync(rec)))
			}
		}
		select {
		case <-f.lifetime.Done():
		case <-f.woken:
		case <-next:
		}
		due = time.Now()
	}
}

// untilFirstSync returns how long a volume that has just been taken over is left alone, so that its workload's start
// does not compete with a snapshot. The old primary has all that it holds.
func (f *follower) untilFirstSync(rec *state.Volume) time.Duration {
	f.state.Lock()
	defer f.state.Unlock()
	return time.Until(f.tookOver.Add(min(volume.ReplicationOf(rec).SyncInterval, startingTime)))
}

// nextSync returns the end of the present interval. Volumes are staggered by their IDs.
func (f *follower) nextSync(rec *state.Volume) time.Time {
	interval := volume.ReplicationOf(rec).SyncInterval
	offset := time.Duration(crc64.Checksum([]byte(rec.ID), staggerTable) % uint64(interval))
	return time.Now().Add(-offset).Truncate(interval).Add(offset + interval)
}

var staggerTable = crc64.MakeTable(crc64.ISO)

// tellOfDelete has the standbys of a volume that was deleted here ask now, and so find its tombstone.
func (f *follower) tellOfDelete(last *state.Volume) {
	if last == nil || last.IsStandby() && len(last.Replica.History) > 0 { // One without a copy may have deleted it; see prepareDelete.
		return
	}
	ctx, cancel := context.WithTimeout(f.lifetime, shortWait)
	defer cancel()
	transport.Each(last.Replica.View.Others(f.node), func(node string) (Answer, error) { // One that is down asks by itself later.
		return f.confer(ctx, node, Message{ID: f.id, Request: askToAsk}, nil)
	})
}

// prune removes the moments that no home needs any more.
func (f *follower) prune() {
	rec, err := f.record()
	if err != nil || rec.Replica.Whole {
		return
	}
	if found := f.store.Moments.Moments(rec).Moments; len(found) == 0 || len(found) == 1 && len(rec.Replica.View.Homes) > 1 {
		f.noteFailure(pruning, nil)
		return
	}
	f.noteFailure(pruning, f.store.Moments.Prune(f.lifetime, f.id, f.neededBases))
}
