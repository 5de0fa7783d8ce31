package cluster

import (
	"context"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc"

	"github.com/hostpath-csi/hostpath-csi/internal/keylock"
)

// router is the controller service of the whole cluster.
type router struct {
	csi.UnimplementedControllerServer
	*Cluster
	volumeNames   keylock.Set
	snapshotNames keylock.Set
}

// method is one controller call, in its local and its remote form.
type method[Req, Resp any] struct {
	local  func(csi.ControllerServer, context.Context, Req) (Resp, error)
	remote func(csi.ControllerClient, context.Context, Req, ...grpc.CallOption) (Resp, error)
}

func call[Req, Resp any](
	local func(csi.ControllerServer, context.Context, Req) (Resp, error),
	remote func(csi.ControllerClient, context.Context, Req, ...grpc.CallOption) (Resp, error),
) method[Req, Resp] {
	return method[Req, Resp]{local, remote}
}

// onOwner makes the call on the node that an ID names.
func (m method[Req, Resp]) onOwner(ctx context.Context, r *router, id string, req Req) (resp Resp, err error) {
	conn, _, err := r.Conn(ctx, id)
	if err != nil {
		return resp, err
	}
	return m.over(ctx, r, conn, req)
}

// onNode makes the call on the node with a key.
func (m method[Req, Resp]) onNode(ctx context.Context, r *router, key string, req Req) (resp Resp, err error) {
	conn, _, err := r.reach(ctx, key)
	if err != nil {
		return resp, err
	}
	return m.over(ctx, r, conn, req)
}

func (m method[Req, Resp]) over(ctx context.Context, r *router, conn grpc.ClientConnInterface, req Req) (Resp, error) {
	if conn == nil {
		return m.local(r.local.Controller, ctx, req)
	}
	return m.remote(csi.NewControllerClient(conn), ctx, req)
}

type (
	here  = csi.ControllerServer
	there = csi.ControllerClient
)

func (r *router) ControllerGetCapabilities(context.Context, *csi.ControllerGetCapabilitiesRequest) (*csi.ControllerGetCapabilitiesResponse, error) {
	return &csi.ControllerGetCapabilitiesResponse{Capabilities: r.local.Capabilities}, nil
}

func (r *router) DeleteVolume(ctx context.Context, req *csi.DeleteVolumeRequest) (*csi.DeleteVolumeResponse, error) {
	return goneIsDone(call(here.DeleteVolume, there.DeleteVolume).onOwner(ctx, r, req.GetVolumeId(), req))
}

func (r *router) ValidateVolumeCapabilities(ctx context.Context, req *csi.ValidateVolumeCapabilitiesRequest) (*csi.ValidateVolumeCapabilitiesResponse, error) {
	return call(here.ValidateVolumeCapabilities, there.ValidateVolumeCapabilities).onOwner(ctx, r, req.GetVolumeId(), req)
}

func (r *router) ControllerExpandVolume(ctx context.Context, req *csi.ControllerExpandVolumeRequest) (*csi.ControllerExpandVolumeResponse, error) {
	return call(here.ControllerExpandVolume, there.ControllerExpandVolume).onOwner(ctx, r, req.GetVolumeId(), req)
}

func (r *router) ControllerGetVolume(ctx context.Context, req *csi.ControllerGetVolumeRequest) (*csi.ControllerGetVolumeResponse, error) {
	return call(here.ControllerGetVolume, there.ControllerGetVolume).onOwner(ctx, r, req.GetVolumeId(), req)
}

func (r *router) ControllerGetVolumeHealth(ctx context.Context, req *csi.ControllerGetVolumeHealthRequest) (*csi.ControllerGetVolumeHealthResponse, error) {
	return call(here.ControllerGetVolumeHealth, there.ControllerGetVolumeHealth).onOwner(ctx, r, req.GetVolumeId(), req)
}

func (r *router) DeleteSnapshot(ctx context.Context, req *csi.DeleteSnapshotRequest) (*csi.DeleteSnapshotResponse, error) {
	return goneIsDone(call(here.DeleteSnapshot, there.DeleteSnapshot).onOwner(ctx, r, req.GetSnapshotId(), req))
}

func (r *router) GetSnapshot(ctx context.Context, req *csi.GetSnapshotRequest) (*csi.GetSnapshotResponse, error) {
	return call(here.GetSnapshot, there.GetSnapshot).onOwner(ctx, r, req.GetSnapshotId(), req)
}
