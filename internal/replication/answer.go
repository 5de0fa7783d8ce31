package replication

import (
	"context"
	"encoding/json"
	"errors"
	"io"

	"github.com/hostpath-csi/hostpath-csi/internal/engine"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

// Confer answers a message from another node. body is the stream that follows it.
func (s *Service) Confer(ctx context.Context, message []byte, body io.Reader) ([]byte, error) {
	var m Message
	if err := json.Unmarshal(message, &m); err != nil {
		return nil, volume.ErrInvalid.Errorf("read the message: %w", err)
	}
	if err := m.check(m.ID); err != nil {
		return nil, err
	}
	if m.Record == nil && m.Request != askNothing && m.Request != askToAsk {
		return nil, volume.ErrPending.Errorf("the asking node's record of it cannot be counted on: %s", m.Fault)
	}
	if m.Record != nil {
		if err := s.store.Records.MeetOtherGeneration(ctx, m.ID, m.Record.Replica.View.Term); err != nil {
			return nil, err
		}
	}
	if f := s.homeOf(m.ID); f != nil && m.Record != nil {
		if err := f.hear(ctx, m.Statement); err != nil {
			return nil, err
		}
		f.sight(m.Record.Replica.Node, m.Statement)
		f.heardFrom(m)
	}
	var inUse string
	if err := s.serve(ctx, m, body); errors.Is(err, engine.ErrInUse) && m.Request == askHandover {
		inUse = err.Error()
	} else if err != nil {
		return nil, err
	}
	answer := s.answer(ctx, m)
	answer.InUse = inUse
	return json.Marshal(answer)
}

// answer returns what this node says of a volume, once it has done what a message asks for.
func (s *Service) answer(ctx context.Context, m Message) Answer {
	answer := Answer{Statement: s.statement(ctx, m.ID), Stopping: s.stopping.Load()}
	found := s.store.Records.Locate(m.ID, m.Request == askNothing)
	answer.Presence, answer.Tombstone = found.Presence, found.Tombstone
	if rec := answer.Record; rec != nil && rec.IsStandby() {
		answer.Contents, answer.HearsPrimary = s.store.Moments.Moments(rec), s.follower(m.ID).hearsPrimary()
	}
	if m.WantsFitness && answer.Record.IsStandby() {
		if err := s.follower(m.ID).checkFit(ctx); err != nil {
			answer.Unfit = err.Error()
		}
	}
	if m.WantsSnapshots {
		answer.Snapshots = s.store.Snapshots.ScheduledSnapshots(m.ID)
	}
	return answer
}

// homeOf returns the follower of a volume of which this node is one of several homes, or nil.
func (s *Service) homeOf(id string) *follower {
	if !s.store.Records.Record(id).IsHome() {
		return nil
	}
	return s.follower(id)
}

func (s *Service) serve(ctx context.Context, m Message, body io.Reader) error {
	arrival, f := engine.Arrival{Record: m.Record, Disk: m.Disk}, s.homeOf(m.ID)
	switch {
	case m.Request == askCheck && m.Content != nil:
		return s.store.Placement.CheckArrive(ctx, arrival, *m.Content)
	case m.Request == askCheck:
		return s.store.Placement.CheckJoin(ctx, arrival)
	case m.Request == askJoin:
		return s.store.Placement.Join(ctx, arrival)
	case m.Request == askReceive && m.Shipment != nil && m.Record.Replica.Whole:
		return s.store.Placement.Arrive(ctx, arrival, *m.Shipment, body)
	case f == nil:
		return nil // The answer says so.
	case m.Request == askReceive && m.Shipment != nil:
		return f.receive(ctx, m, body)
	case m.Request == askPrune:
		if rec, err := f.record(); err == nil && rec.IsStandby() && rec.Replica.View.Term == m.Record.Replica.View.Term {
			f.keepBases(append(m.Bases, m.Record.Replica.History.Last()))
			go f.prune()
		}
		return nil
	case m.Request == askFailover:
		_, _ = f.askPrimary(ctx, askNothing) // That notes since when the primary is silent.
		return f.failOver(ctx)
	case m.Request == askToAsk:
		f.wake()
		return nil
	case m.Request != askNothing && m.Request != askHandover:
		return volume.ErrUnavailable.Errorf("node %q does not know the request %.40q: upgrade its driver", s.node, m.Request)
	}
	// A failure shows in the answer, as a grant that has not been taken up.
	if err := f.takeOverIfGranted(ctx); m.Request != askHandover || err != nil {
		return nil //nolint:nilerr // See above.
	}
	if rec := s.store.Records.Record(m.ID); rec == nil || rec.IsStandby() || s.store.Health.Fault(ctx, m.ID) != nil {
		return nil //nolint:nilerr // The answer says so.
	}
	return f.handOver(ctx, m.Record.Replica.Node, nil)
}

func (f *follower) receive(ctx context.Context, m Message, body io.Reader) error {
	f.receiving.Add(1)
	defer f.receiving.Add(-1)
	f.keepBases(append(m.Bases, m.Shipment.Moment, m.Shipment.Base))
	if err := f.store.Receiver.Receive(ctx, f.id, m.Record, *m.Shipment, body); err != nil {
		if rec, gone := f.record(); gone == nil && f.store.Receiver.NeedsSettling(rec) {
			f.wake()
		}
		return err
	}
	f.keepBases(append(m.Bases, m.Shipment.Moment))
	f.heardPrimary(m.Shipment.Moment, m.Shipment.AsOf)
	go f.prune()
	return nil
}
