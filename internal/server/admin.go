package server

import (
	"context"

	"google.golang.org/grpc"

	"github.com/hostpath-csi/hostpath-csi/internal/api/admin"
	"github.com/hostpath-csi/hostpath-csi/internal/api/admin/adminpb"
)

func (in *instance) registerPeerAdmin(peerPort *grpc.Server) {
	if in.engine != nil {
		adminpb.RegisterAdminServer(peerPort, admin.ForPeers(in.adminNode(), in.cfg.Log))
	}
}

func (in *instance) adminNode() admin.Node {
	return admin.Node{Engine: in.engine, Homes: in.homes, Replicas: in.replicas, Backups: in.backups, Mounts: in.mounts, Tenants: in.tenants, Registration: in.registration.Load, Reach: in.reach}
}

// reach looks the cluster up at each call, since the services of the peer port are registered while it is being made.
func (in *instance) reach(ctx context.Context, node string) (grpc.ClientConnInterface, error) {
	return in.cluster.Reach(ctx, node)
}
