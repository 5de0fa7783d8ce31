package replication

import (
	"context"
	"errors"

	"google.golang.org/grpc"

	"github.com/hostpath-csi/hostpath-csi/internal/api/wire"
	"github.com/hostpath-csi/hostpath-csi/internal/replication/fencing"
	"github.com/hostpath-csi/hostpath-csi/internal/replication/home"
	"github.com/hostpath-csi/hostpath-csi/internal/replication/homespb"
	"github.com/hostpath-csi/hostpath-csi/internal/replication/protocol"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

// Register adds the protocol between homes to the server of the peer port.
func (s *Service) Register(peerPort grpc.ServiceRegistrar) {
	homespb.RegisterHomesServer(peerPort, server{service: s, store: s.store})
}

// server answers the other nodes. A request for a home does nothing on a node that is none, and the reply shows that.
type server struct {
	homespb.UnimplementedHomesServer
	service *Service
	store   *Store
}

// handle takes in the caller's statement, and then runs a request's own work. An error goes into the reply, where it
// keeps its kind.
func (s server) handle(ctx context.Context, m *homespb.Statement, work func(from protocol.Statement) (protocol.Reply, error)) (*homespb.Reply, error) {
	var answer protocol.Reply
	from, err := s.takeIn(ctx, m)
	if err == nil {
		answer, err = work(from)
	}
	if err != nil {
		return &homespb.Reply{Failure: wire.EncodeError(err)}, nil
	}
	return protocol.EncodeReply(answer), nil
}

// handleFromHome is handle for the requests that only a home with a durable record may make.
func (s server) handleFromHome(ctx context.Context, m *homespb.Statement, work func(from protocol.Statement) error) (*homespb.Reply, error) {
	return s.handle(ctx, m, func(from protocol.Statement) (protocol.Reply, error) {
		if from.Record == nil {
			return protocol.Reply{}, volume.ErrPending.Errorf("the asking node's record of it cannot be counted on: %s", from.Fault)
		}
		if err := work(from); err != nil {
			return protocol.Reply{}, err
		}
		return s.service.reply(ctx, from.ID, false), nil
	})
}

func (s server) takeIn(ctx context.Context, m *homespb.Statement) (protocol.Statement, error) {
	from, err := protocol.DecodeStatement(m.GetVolumeId(), m)
	if err != nil || from.Record == nil {
		return from, err
	}
	if err := s.store.Records.MeetOtherGeneration(ctx, from.ID, from.Record.Replica.View.Term); err != nil {
		return from, err
	}
	if r := s.service.replicas.homeOf(from.ID); r != nil {
		if err := r.learn(ctx, from); err != nil {
			return from, err
		}
		r.tracker.noteSighting(from.Record.Replica.Node, from)
		r.primary.heardFromStandby(from)
	}
	return from, nil
}

func (s server) exchange(ctx context.Context, id string) protocol.Reply {
	if r := s.service.replicas.homeOf(id); r != nil {
		_ = r.standby.takeOverIfGranted(ctx) // A failure shows in the reply, as a grant that has not been taken up.
	}
	return s.service.reply(ctx, id, true)
}

func (s server) Exchange(ctx context.Context, m *homespb.Statement) (*homespb.Reply, error) {
	return s.handle(ctx, m, func(from protocol.Statement) (protocol.Reply, error) { return s.exchange(ctx, from.ID), nil })
}

func (s server) CheckFit(ctx context.Context, m *homespb.Statement) (*homespb.Reply, error) {
	return s.handle(ctx, m, func(from protocol.Statement) (protocol.Reply, error) {
		answer := s.exchange(ctx, from.ID)
		if answer.Record.IsStandby() {
			if err := s.service.replicas.of(from.ID).standby.checkFit(ctx); err != nil {
				answer.Unfit = err.Error()
			}
		}
		return answer, nil
	})
}

func (s server) NotifyDeleted(ctx context.Context, m *homespb.Statement) (*homespb.Reply, error) {
	return s.handle(ctx, m, func(from protocol.Statement) (protocol.Reply, error) {
		if r := s.service.replicas.homeOf(from.ID); r != nil {
			r.wake()
		}
		return s.service.reply(ctx, from.ID, false), nil
	})
}

func (s server) CheckJoin(ctx context.Context, m *homespb.JoinRequest) (*homespb.Reply, error) {
	return s.handleFromHome(ctx, m.GetFrom(), func(from protocol.Statement) error {
		return s.store.Placement.CheckJoin(ctx, home.Arrival{Record: from.Record, Disk: m.GetDisk()})
	})
}

func (s server) Join(ctx context.Context, m *homespb.JoinRequest) (*homespb.Reply, error) {
	return s.handleFromHome(ctx, m.GetFrom(), func(from protocol.Statement) error {
		return s.store.Placement.Join(ctx, home.Arrival{Record: from.Record, Disk: m.GetDisk()})
	})
}

func (s server) CheckArrive(ctx context.Context, m *homespb.CheckArriveRequest) (*homespb.Reply, error) {
	return s.handleFromHome(ctx, m.GetFrom(), func(from protocol.Statement) error {
		return s.store.Placement.CheckArrive(ctx, home.Arrival{Record: from.Record, Disk: m.GetDisk()}, protocol.DecodeContent(m.GetContent()))
	})
}

func (s server) Receive(stream homespb.Homes_ReceiveServer) error {
	first, err := stream.Recv()
	if err != nil {
		return err
	}
	ctx, m := stream.Context(), first.GetHeader()
	data := wire.ReadFrames("its primary", func() (*wire.Frame, error) {
		next, err := stream.Recv()
		return next.GetFrame(), err
	})
	answer, err := s.handleFromHome(ctx, m.GetFrom(), func(from protocol.Statement) error {
		delta := home.Delta{Base: protocol.DecodeMoment(m.GetBase()), Moment: protocol.DecodeMoment(m.GetMoment()), Position: m.GetPosition()}
		shipment := home.Shipment{Delta: delta, AsOf: from.AsOf, Content: protocol.DecodeContent(m.GetContent())}
		if from.Record.Replica.OneStream {
			return s.store.Placement.Arrive(ctx, home.Arrival{Record: from.Record, Disk: m.GetDisk()}, shipment, data)
		}
		if r := s.service.replicas.homeOf(from.ID); r != nil {
			return r.standby.receive(ctx, from.Record, shipment, protocol.DecodeMoments(m.GetBases()), data)
		}
		return nil
	})
	if err != nil {
		return err
	}
	return stream.SendAndClose(answer)
}

func (s server) Prune(ctx context.Context, m *homespb.PruneRequest) (*homespb.Reply, error) {
	return s.handleFromHome(ctx, m.GetFrom(), func(from protocol.Statement) error {
		if rec := s.store.Records.Record(from.ID); rec.IsStandby() && rec.Replica.View.Term == from.Record.Replica.View.Term {
			r := s.service.replicas.of(from.ID)
			r.standby.keepBases(append(protocol.DecodeMoments(m.GetBases()), from.Record.Replica.History.Last()))
			r.schedulePrune()
		}
		return nil
	})
}

func (s server) HandOver(ctx context.Context, m *homespb.Statement) (*homespb.Reply, error) {
	var inUse string
	answer, err := s.handleFromHome(ctx, m, func(from protocol.Statement) error {
		r := s.service.replicas.homeOf(from.ID)
		if r == nil || !r.primary.isReadyToHandOver(ctx) {
			return nil
		}
		err := r.primary.handOver(ctx, from.Record.Replica.Node, nil)
		if errors.Is(err, volume.ErrInUse) {
			inUse, err = err.Error(), nil
		}
		return err
	})
	answer.InUse = wire.Text(inUse)
	return answer, err
}

func (s server) FailOver(ctx context.Context, m *homespb.Statement) (*homespb.Reply, error) {
	return s.handleFromHome(ctx, m, func(from protocol.Statement) error {
		r := s.service.replicas.homeOf(from.ID)
		if r == nil {
			return nil
		}
		_, _ = r.standby.askPrimary(ctx) // That notes since when the primary is silent.
		return r.standby.failOver(ctx, fencing.Stamp{})
	})
}

func (s server) Renew(_ context.Context, m *homespb.RenewRequest) (*homespb.RenewResponse, error) {
	return s.service.leases.Agree(m), nil
}
