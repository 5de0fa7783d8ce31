package replication

import (
	"context"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/hostpath-csi/hostpath-csi/internal/schedule/queue"
)

// A node that was down or cut off may know none of a volume's present homes, and they need not know of it. So each
// primary surveys the other nodes: it asks each once after a start or a promotion, and again when one has been away.
// Whichever of the two has the earlier term then learns of the later one, or finds its tombstone. A standby does the
// same whenever its primary does not serve.

const (
	// surveyedAtOnce bounds the volumes that are surveyed side by side.
	surveyedAtOnce = 8
	// confirmedFor is how long after a confirmation a primary goes on without another.
	confirmedFor = 5 * time.Second
)

// survey has each primary ask the nodes that it has not surveyed yet. A node that fails is asked in the next round.
func (s *Service) survey(ctx context.Context) {
	ids := s.store.Records.IDs()
	if len(ids) == 0 {
		return
	}
	answering := s.peers.Answering(ctx)
	var all errgroup.Group
	all.SetLimit(surveyedAtOnce)
	for _, id := range ids {
		if rec := s.store.Records.Record(id); rec.IsHome() && !rec.IsStandby() {
			all.Go(func() error {
				r := s.replicas.of(id)
				r.askEach(ctx, r.tracker.unsurveyed(rec, answering)...)
				return nil
			})
		}
	}
	_ = all.Wait()
}

// Confirm has a primary ask its standbys, and the nodes that it has not surveyed yet, whether it has been replaced.
func (s *Service) Confirm(ctx context.Context, id string) {
	if r := s.replicas.homeOf(id); r != nil {
		r.primary.confirm(ctx)
	}
}

func (p *primary) confirm(ctx context.Context) {
	rec, err := p.record()
	if err != nil || p.confirmedUntil.remaining() > 0 {
		return
	}
	replies, _ := p.replica.askEach(ctx, p.replica.mayKnowMore(ctx, rec)...)
	if slices.ContainsFunc(rec.Replica.View.Homes, func(node string) bool { return replies[node].Presence.HasLeft() }) {
		p.replica.askEveryNode(ctx)
	}
	if ctx.Err() == nil {
		p.confirmedUntil.setIn(confirmedFor)
	}
}

// askOtherHomes follows when a home has not agreed to a lease.
func (r *replica) askOtherHomes(ctx context.Context) (time.Duration, error) {
	if rec, gone := r.record(); gone == nil {
		r.askEach(ctx, r.mayKnowMore(ctx, rec)...)
	}
	return queue.Never, nil
}
