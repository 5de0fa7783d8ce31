package cluster

import (
	"context"
	"encoding/json"
	"errors"
	"io"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/hostpath-csi/hostpath-csi/internal/api/wire"
	"github.com/hostpath-csi/hostpath-csi/internal/cluster/peerpb"
	"github.com/hostpath-csi/hostpath-csi/internal/cluster/routing"
	"github.com/hostpath-csi/hostpath-csi/internal/cluster/transport"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

// NewServer returns the server for the peer port, on which more services may be registered. A call that arrives
// there is never forwarded again.
func (c *Cluster) NewServer(opts ...grpc.ServerOption) (*grpc.Server, error) {
	if c.secrets == nil {
		return nil, errors.New("--peer-listen needs --peer-secret-file: make a secret with `hostpath-csi secret`")
	}
	server := transport.NewServer(c.self, c.secrets, opts...)
	peerpb.RegisterPeerServer(server, service{Cluster: c})
	if !c.self.GetGateway() {
		controller := c.local.Controller
		if c.nodes != nil {
			controller = routing.NewPeerController(c.nodes)
		}
		csi.RegisterControllerServer(server, controller)
		csi.RegisterGroupControllerServer(server, c.local.Groups)
	}
	return server, nil
}

// service answers the peer protocol from this node's own volumes.
type service struct {
	peerpb.UnimplementedPeerServer
	*Cluster
}

func (s service) Identify(context.Context, *peerpb.IdentifyRequest) (*peerpb.Identity, error) {
	return s.self, nil
}

func (s service) Status(context.Context, *peerpb.StatusRequest) (*peerpb.StatusResponse, error) {
	return s.status(), nil
}

func (s service) Holds(_ context.Context, req *peerpb.HoldsRequest) (*peerpb.HoldsResponse, error) {
	return s.local.Holds(req), nil
}

func (s service) Room(_ context.Context, req *peerpb.RoomRequest) (*peerpb.RoomResponse, error) {
	create := &csi.CreateVolumeRequest{}
	if err := proto.Unmarshal(req.GetCreate(), create); err != nil {
		return nil, volume.ErrInvalid.Errorf("decode the create request: %w", err)
	}
	return &peerpb.RoomResponse{Refusal: wire.EncodeError(s.local.Room(create))}, nil
}

func (s service) Describe(_ context.Context, source *peerpb.Source) (*peerpb.DescribeResponse, error) {
	content, err := s.local.Volumes.Describe(decodeSource(source))
	if failure := wire.EncodeError(err); failure != nil {
		return &peerpb.DescribeResponse{Failure: failure}, nil
	}
	text, err := json.Marshal(content)
	return &peerpb.DescribeResponse{Content: text}, err
}

func (s service) Send(source *peerpb.Source, stream peerpb.Peer_SendServer) error {
	return wire.WriteFrames(stream.Send, func(w io.Writer) error {
		return s.local.Volumes.Send(stream.Context(), decodeSource(source), w)
	})
}

func (s service) Locate(_ context.Context, req *peerpb.LocateRequest) (*peerpb.LocateResponse, error) {
	found := s.local.Locate(req.GetVolumeId(), req.GetTombstone())
	return &peerpb.LocateResponse{Presence: int32(found.Presence), Primary: found.Primary, Replicated: found.Replicated}, nil
}

func (s service) ExchangeRosters(_ context.Context, theirs *peerpb.Roster) (*peerpb.Roster, error) {
	if s.nodes == nil {
		return nil, status.Error(codes.Unimplemented, "this node has no --peers")
	}
	return s.Directory.ExchangeRosters(theirs), nil
}

func decodeSource(source *peerpb.Source) volume.Source {
	return volume.Source{Snapshot: source.GetSnapshot(), Volume: source.GetVolume()}
}

func (c *Cluster) status() *peerpb.StatusResponse {
	return &peerpb.StatusResponse{Plugins: wire.EncodePlugins(c.local.Volumes.Plugins()), Disks: wire.EncodeDisks(c.local.Volumes.Disks())}
}
