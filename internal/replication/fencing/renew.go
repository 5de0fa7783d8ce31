package fencing

import (
	"context"
	"maps"
	"slices"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/cluster/transport"
	"github.com/hostpath-csi/hostpath-csi/internal/replication/homespb"
	"github.com/hostpath-csi/hostpath-csi/internal/replication/lease"
	"github.com/hostpath-csi/hostpath-csi/internal/replication/ownership"
	"github.com/hostpath-csi/hostpath-csi/internal/replication/protocol"
	"github.com/hostpath-csi/hostpath-csi/internal/support/pause"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// A mount waits for a lease for leaseWait, and asks for one every pollInterval.
const leaseWait, pollInterval = 10 * time.Second, 100 * time.Millisecond

// question is what one round asks about one volume.
type question struct {
	term      ownership.Term
	nodes     []string // that must all agree
	isPrimary bool
}

// renew asks the other homes of some volumes, with one call for each node. A primary asks all of its standbys for a
// promise. A standby asks only its primary, and only to end a doubt.
func (l *Leases) renew(ctx context.Context, ids []string) {
	asked := l.cfg.Memory.Now()
	questions, requests := map[string]question{}, map[string]*homespb.RenewRequest{}
	for _, id := range ids {
		l.with(id, func(e *leaseEntry, rec *state.Volume) {
			switch {
			case l.token == "" || !FailsOver(rec):
			case rec.Replica.Role == ownership.Primary:
				view := rec.Replica.View
				questions[id] = question{e.term, slices.DeleteFunc(view.Others(l.cfg.Node), func(node string) bool { return node == view.Arriving }), true}
			case e.Doubted && e.term.Primary != l.cfg.Node:
				questions[id] = question{e.term, []string{e.term.Primary}, false}
			}
		})
		for _, node := range questions[id].nodes {
			if requests[node] == nil {
				requests[node] = &homespb.RenewRequest{Node: l.cfg.Node, Terms: map[string]*homespb.Term{}}
			}
			requests[node].Terms[id] = protocol.EncodeTerm(questions[id].term)
		}
	}

	ctx, cancel := context.WithTimeout(ctx, lease.Interval)
	defer cancel()
	agreed := map[string]int{} // guarded by l.mu
	transport.Each(slices.Collect(maps.Keys(requests)), func(node string) (struct{}, error) {
		conn, err := l.cfg.Peers.ReachOnce(node)
		if err != nil {
			return struct{}{}, err
		}
		answer, err := homespb.NewHomesClient(conn).Renew(ctx, requests[node])
		if err != nil {
			return struct{}{}, err
		}
		for _, id := range answer.GetAgreed() {
			delete(requests[node].GetTerms(), id)
			l.with(id, func(e *leaseEntry, _ *state.Volume) {
				agreed[id]++
				switch q := questions[id]; {
				case agreed[id] != len(q.nodes) || q.term != e.term:
				case q.isPrimary:
					e.Lease = e.Promised(asked)
				default:
					e.Lease = e.Confirmed(asked)
				}
			})
		}
		for id := range requests[node].GetTerms() {
			l.cfg.Replicas.Confirm(id) // One of the two has news for the other.
		}
		return struct{}{}, nil
	})
}

// Agree answers another home's renew.
func (l *Leases) Agree(m *homespb.RenewRequest) *homespb.RenewResponse {
	answer := new(homespb.RenewResponse)
	for id, term := range m.GetTerms() {
		// A primary that has said that it cannot serve the volume is to be replaced.
		if !l.cfg.Replicas.MayPromise(id) {
			continue
		}
		l.with(id, func(e *leaseEntry, _ *state.Volume) {
			if e.term != protocol.DecodeTerm(term) || e.promoting > 0 {
				return
			}
			if m.GetNode() == e.term.Primary {
				e.promise = lease.Promise(l.cfg.Memory.Now())
			}
			answer.Agreed = append(answer.Agreed, id)
		})
	}
	return answer
}

// Await returns once a primary that needs a lease has one, so that no workload starts on a volume that cannot be written.
func (l *Leases) Await(ctx context.Context, id string) error {
	for began := time.Now(); l.verdict(id) == hold; {
		l.renew(ctx, []string{id})
		if l.verdict(id) == hold && (time.Since(began) > leaseWait || !pause.For(ctx, pollInterval)) {
			return volume.ErrUnavailable.Errorf("%s", whyHeld(id))
		}
	}
	return nil
}
