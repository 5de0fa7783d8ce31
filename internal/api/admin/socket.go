package admin

import (
	"context"
	"errors"
	"io"

	"github.com/hashicorp/go-hclog"
	"google.golang.org/grpc"

	"github.com/hostpath-csi/hostpath-csi/internal/api/admin/adminpb"
	"github.com/hostpath-csi/hostpath-csi/internal/api/wire"
	"github.com/hostpath-csi/hostpath-csi/internal/cluster"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/internal/volume/ident"
)

var errGateway = volume.ErrInvalid.Errorf("this instance is a gateway, and has no storage: name a node, or run this on one")

// socket sends each call to the node that it names.
type socket struct {
	local
	cluster   *cluster.Cluster
	pluginDir string
}

// ForSocket returns the service for the driver's socket. A gateway has no volumes.
func ForSocket(n Node, peers *cluster.Cluster, pluginDir string, log hclog.Logger) adminpb.AdminServer {
	return &socket{local: newLocal(n, log), cluster: peers, pluginDir: pluginDir}
}

// peer returns a client for another node, or nil if this one is to answer.
func (s *socket) peer(ctx context.Context, key string) (adminpb.AdminClient, error) {
	if key == "" {
		return nil, s.needStorage()
	}
	if ident.NodeKey(key) != key {
		return nil, volume.ErrInvalid.Errorf("%.80q is not the key of a node", key)
	}
	conn, err := s.cluster.Reach(ctx, key)
	if err != nil || conn == nil {
		return nil, err
	}
	return adminpb.NewAdminClient(conn), nil
}

func (s *socket) needStorage() error {
	if s.engine == nil {
		return errGateway
	}
	return nil
}

func route[Req, Reply any](ctx context.Context, s *socket, key string, req Req,
	here func(context.Context, Req) (*Reply, error),
	there func(adminpb.AdminClient, context.Context, Req, ...grpc.CallOption) (*Reply, error),
) (*Reply, error) {
	peer, err := s.peer(ctx, key)
	switch {
	case err != nil:
		return nil, err
	case peer != nil:
		return there(peer, ctx, req)
	default:
		return here(ctx, req)
	}
}

// routeToVolume is route for the node that answers for a volume.
func routeToVolume[Req interface{ GetVolumeId() string }, Reply any](ctx context.Context, s *socket, req Req,
	here func(context.Context, Req) (*Reply, error),
	there func(adminpb.AdminClient, context.Context, Req, ...grpc.CallOption) (*Reply, error),
) (*Reply, error) {
	key, err := s.cluster.Locate(ctx, req.GetVolumeId())
	if err != nil {
		return nil, err
	}
	return route(ctx, s, key, req, here, there)
}

func (s *socket) GetInventory(ctx context.Context, req *adminpb.GetInventoryRequest) (*adminpb.Inventory, error) {
	if req.GetNode() == "" {
		inventory, err := s.local.GetInventory(ctx, req)
		if err == nil {
			inventory.PluginDir = wire.Text(s.pluginDir)
		}
		return inventory, err
	}
	return route(ctx, s, req.GetNode(), req, s.local.GetInventory, adminpb.AdminClient.GetInventory)
}

func (s *socket) ListVolumes(ctx context.Context, req *adminpb.ListRequest) (*adminpb.ListVolumesResponse, error) {
	return route(ctx, s, req.GetNode(), req, s.local.ListVolumes, adminpb.AdminClient.ListVolumes)
}

func (s *socket) ListSnapshots(ctx context.Context, req *adminpb.ListRequest) (*adminpb.ListSnapshotsResponse, error) {
	return route(ctx, s, req.GetNode(), req, s.local.ListSnapshots, adminpb.AdminClient.ListSnapshots)
}

func (s *socket) Accept(ctx context.Context, req *adminpb.AcceptRequest) (*adminpb.AcceptResponse, error) {
	return routeToVolume(ctx, s, req, s.local.Accept, adminpb.AdminClient.Accept)
}

func (s *socket) Forget(ctx context.Context, req *adminpb.ForgetRequest) (*adminpb.ForgetResponse, error) {
	return routeToVolume(ctx, s, req, s.local.Forget, adminpb.AdminClient.Forget)
}

func (s *socket) Export(req *adminpb.ExportRequest, stream chunkStream) error {
	key, err := s.cluster.Locate(stream.Context(), req.GetVolumeId())
	if err != nil {
		return err
	}
	return relay(s, key, req, stream, s.local.Export, adminpb.AdminClient.Export)
}

func (s *socket) ExportSnapshot(req *adminpb.ExportSnapshotRequest, stream chunkStream) error {
	return relay(s, ident.Node(req.GetSnapshotId()), req, stream, s.local.ExportSnapshot, adminpb.AdminClient.ExportSnapshot)
}

// relay is route for a call that answers with a stream.
func relay[Req, Reply any](s *socket, key string, req Req, stream grpc.ServerStreamingServer[Reply],
	here func(Req, grpc.ServerStreamingServer[Reply]) error,
	there func(adminpb.AdminClient, context.Context, Req, ...grpc.CallOption) (grpc.ServerStreamingClient[Reply], error),
) error {
	peer, err := s.peer(stream.Context(), key)
	if err != nil {
		return err
	}
	if peer == nil {
		return here(req, stream)
	}
	source, err := there(peer, stream.Context(), req)
	if err != nil {
		return err
	}
	for {
		chunk, err := source.Recv()
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		if err := stream.Send(chunk); err != nil {
			return err
		}
	}
}

func (s *socket) Import(stream adminpb.Admin_ImportServer) error {
	next, err := stream.Recv()
	if err != nil {
		return err
	}
	peer, err := s.peer(stream.Context(), next.GetSpec().GetNode())
	if err != nil {
		return err
	}
	if peer == nil {
		return s.importAs(next.GetSpec(), stream)
	}
	onward, err := peer.Import(stream.Context())
	if err != nil {
		return err
	}
	// When a send fails, the peer's answer has the cause.
	for onward.Send(next) == nil {
		if next, err = stream.Recv(); errors.Is(err, io.EOF) {
			break
		} else if err != nil {
			return err
		}
	}
	volume, err := onward.CloseAndRecv()
	if err != nil {
		return err
	}
	return stream.SendAndClose(volume)
}

func (s *socket) Backup(_ *adminpb.BackupRequest, stream chunkStream) error {
	if err := s.needStorage(); err != nil {
		return err
	}
	return sendChunks(stream, s.engine.Backup)
}
