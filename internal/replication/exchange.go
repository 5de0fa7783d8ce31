package replication

import (
	"cmp"
	"context"
	"slices"

	"github.com/hostpath-csi/hostpath-csi/internal/replication/ownership"
	"github.com/hostpath-csi/hostpath-csi/internal/replication/protocol"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// statement returns what this node says of a volume now.
func (s *Service) statement(ctx context.Context, id string) protocol.Statement {
	rec, said := s.store.Records.Record(id), protocol.Statement{ID: id, Diverged: s.store.Snapshots.Divergences(id)}
	if !rec.IsHome() {
		return said
	}
	r := s.replicas.of(id)
	said.SnapshotDigest = protocol.DigestOf(s.store.Snapshots.Records(id))
	if err := s.store.Health.Fault(ctx, id); err != nil {
		said.Fault = err.Error()
	}
	if !s.store.Records.IsDurable(rec) {
		said.Fault = cmp.Or(said.Fault, "its record is not yet on its disk")
		return said
	}
	said.Record, said.AsOf, said.NoCopy = rec, r.tracker.lastAsOf(rec), s.store.Health.LacksData(rec)
	if err := r.failures.last(takingOver); err != nil && rec.Replica.IsGranted() {
		said.Fault = cmp.Or(said.Fault, "it has failed to take the volume over: "+err.Error())
	}
	return said
}

// reply returns this node's statement with the other fields of a reply. withTombstone is costly: it reads the record
// logs.
func (s *Service) reply(ctx context.Context, id string, withTombstone bool) protocol.Reply {
	answer := protocol.Reply{Statement: s.statement(ctx, id), Stopping: s.stopping.Load()}
	found := s.store.Records.Locate(id, withTombstone)
	answer.Presence, answer.Tombstone, answer.LeftIn = found.Presence, found.Tombstone, found.LeftIn
	if answer.Record.IsStandby() {
		answer.Contents, answer.HearsPrimary = s.store.Moments.Moments(answer.Record), s.replicas.of(id).tracker.hearsPrimary()
	}
	return answer
}

// ask sends a request with this node's present statement, and takes in the reply.
func (r *replica) ask(ctx context.Context, node string, req protocol.Request) (protocol.Reply, error) {
	return r.askAs(ctx, node, r.service.statement(ctx, r.id), req)
}

// askBriefly is ask with the time limit for a request that copies no data.
func (r *replica) askBriefly(ctx context.Context, node string, req protocol.Request) (protocol.Reply, error) {
	ctx, cancel := context.WithTimeout(ctx, protocol.ReplyWait)
	defer cancel()
	return r.ask(ctx, node, req)
}

// askAs is ask with a given statement.
func (r *replica) askAs(ctx context.Context, node string, from protocol.Statement, req protocol.Request) (protocol.Reply, error) {
	answer, err := protocol.Call(ctx, r.service.peers, node, from, req)
	if err != nil {
		r.tracker.forgetSighting(node)
		return answer, err
	}
	if err := r.learn(ctx, answer.Statement); err != nil {
		return answer, err
	}
	if answer.Tombstone != nil {
		if err := r.learnOfDelete(ctx, *answer.Tombstone); err != nil {
			return answer, err
		}
	}
	r.tracker.noteSighting(node, answer.Statement)
	return answer, nil
}

// askEach exchanges statements with nodes, and returns the replies that came in time and why the others did not.
func (r *replica) askEach(ctx context.Context, nodes ...string) (map[string]protocol.Reply, map[string]error) {
	return protocol.Collect(ctx, nodes, func(ctx context.Context, node string) (protocol.Reply, error) {
		return r.ask(ctx, node, protocol.Exchange)
	})
}

// askEveryNode is askEach for a volume that may have entirely different homes by now.
func (r *replica) askEveryNode(ctx context.Context) (map[string]protocol.Reply, map[string]error) {
	nodes := r.service.peers.Answering(ctx)
	if rec, err := r.record(); err == nil {
		nodes = append(nodes, rec.Replica.View.Others(r.node)...)
	}
	return r.askEach(ctx, nodes...)
}

// mayKnowMore returns the nodes that may know of a later term: the other homes, and those that have not been surveyed.
func (r *replica) mayKnowMore(ctx context.Context, rec *state.Volume) []string {
	return append(r.tracker.unsurveyed(rec, r.service.peers.Answering(ctx)), rec.Replica.View.Others(r.node)...)
}

// learn takes in another home's statement. It is no error if this node has just dropped its copy.
func (r *replica) learn(ctx context.Context, said protocol.Statement) error {
	if said.Record == nil {
		return nil
	}
	if err := r.store.Records.Learn(ctx, r.id, said.Record); err != nil {
		return volume.IgnoreNotFound(err)
	}
	r.noteSize(said.Record.Bytes)
	theirs := said.Record.Replica.Home
	if rec := r.store.Records.Record(r.id); !rec.IsStandby() || !said.Serves() || theirs.View.Term != rec.Replica.View.Term {
		return nil
	}
	r.tracker.heardPrimary(theirs.History.Last(), said.AsOf)
	return volume.IgnoreNotFound(r.store.Records.Leave(ctx, r.id, func(h ownership.Home) ownership.Home { return h.Leave(theirs) }))
}

// learnOfDelete takes in the tombstone of any node.
func (r *replica) learnOfDelete(ctx context.Context, tombstone ownership.Tombstone) error {
	return volume.IgnoreNotFound(r.store.Records.Leave(ctx, r.id, func(h ownership.Home) ownership.Home { return h.Deleted(tombstone) }))
}

// poll returns what each node that answers says of a volume, this one included. It sends no record, and acts on none.
// The nodes in also are asked even if they have been silent.
func (s *Service) poll(ctx context.Context, id string, req protocol.Request, also ...string) map[string]protocol.Reply {
	replies, _ := protocol.Collect(ctx, slices.Concat(s.peers.Answering(ctx), also), func(ctx context.Context, node string) (protocol.Reply, error) {
		return protocol.Call(ctx, s.peers, node, protocol.Statement{ID: id}, req)
	})
	replies[s.node] = s.reply(ctx, id, true)
	return replies
}

// haveAllAnswered reports whether a poll has reached every node that can hold volumes and has not been forgotten.
func (s *Service) haveAllAnswered(ctx context.Context, replies map[string]protocol.Reply) bool {
	nodes, silent := s.peers.Holders(ctx)
	return len(silent) == 0 && !slices.ContainsFunc(nodes, func(node string) bool {
		_, hasAnswered := replies[node]
		return !hasAnswered
	})
}
