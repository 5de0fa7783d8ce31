package server

import (
	"context"
	"fmt"
	"path"
	"runtime/debug"
	"slices"
	"strings"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/hostpath-csi/hostpath-csi/internal/api/admin/adminpb"
	"github.com/hostpath-csi/hostpath-csi/internal/api/rpcerror"
	"github.com/hostpath-csi/hostpath-csi/internal/replication/homespb"
	"github.com/hostpath-csi/hostpath-csi/internal/support/fault"
	"github.com/hostpath-csi/hostpath-csi/pkg/controller"
)

// streamWorkers keep their grown stacks from one call to the next. More calls than this get goroutines
// of their own.
const streamWorkers = 16

func (in *instance) serverOptions() []grpc.ServerOption {
	return []grpc.ServerOption{
		grpc.ChainUnaryInterceptor(in.metrics.Unary, in.logCall, in.guardCall),
		grpc.ChainStreamInterceptor(in.metrics.Stream, in.guardStream),
		grpc.NumStreamWorkers(streamWorkers),
		grpc.MaxRecvMsgSize(mostRequestBytes),
	}
}

func isCSI(method string) bool { return strings.HasPrefix(method, "/csi.") }

// guardCall refuses oversized requests, contains panics and gives errors their codes.
func (in *instance) guardCall(ctx context.Context, req any, info *grpc.UnaryServerInfo, next grpc.UnaryHandler) (reply any, err error) {
	defer in.conclude(info.FullMethod, req, &err)
	if message, ok := req.(proto.Message); ok && isCSI(info.FullMethod) {
		if err := checkSizes(message.ProtoReflect()); err != nil {
			return nil, err
		}
	}
	fault.Point("call")
	reply, err = next(ctx, req)
	// A create, or joining as a standby, may have brought this node its first volume.
	if _, creates := req.(*csi.CreateVolumeRequest); (creates || info.FullMethod == homespb.Homes_Join_FullMethodName) && err == nil {
		in.cluster.AfterCreate(ctx)
	}
	return reply, err
}

func (in *instance) guardStream(server any, stream grpc.ServerStream, info *grpc.StreamServerInfo, next grpc.StreamHandler) (err error) {
	defer in.conclude(info.FullMethod, nil, &err)
	// A move may have brought this node its first volume, as an import or a restore may.
	brings := slices.Contains([]string{adminpb.Admin_Import_FullMethodName, adminpb.Admin_RestoreBackup_FullMethodName, homespb.Homes_Receive_FullMethodName}, info.FullMethod)
	if err = next(server, stream); err == nil && brings {
		in.cluster.AfterCreate(stream.Context())
	}
	return err
}

func (in *instance) conclude(method string, req any, err *error) {
	if r := recover(); r != nil {
		in.cfg.Log.Error("panic", "method", method, "cause", r, "stack", string(debug.Stack()))
		*err = fmt.Errorf("the driver panicked (%v): please report this with its log", r)
	}
	*err = rpcerror.Status(req, *err)
}

func isChange(method string) bool {
	verbs := []string{"Create", "Delete", "Expand", "Modify", "Stage", "Unstage", "Publish", "Unpublish"}
	return slices.ContainsFunc(verbs, func(verb string) bool { return strings.Contains(method, verb) })
}

// logCall writes one line for each CSI call that changes something. It picks its fields, so that
// secrets, parameters and mount flags never reach the log.
func (in *instance) logCall(ctx context.Context, req any, info *grpc.UnaryServerInfo, next grpc.UnaryHandler) (any, error) {
	method, log := path.Base(info.FullMethod), in.cfg.Log
	if !isCSI(info.FullMethod) || !isChange(method) {
		reply, err := next(ctx, req)
		log.Debug(method, "code", status.Code(err))
		return reply, err
	}
	began := time.Now()
	about := in.subjectOf(req) // First, since a delete takes the name away.
	reply, err := next(ctx, req)
	switch r := reply.(type) {
	case *csi.CreateVolumeResponse:
		about.id = r.GetVolume().GetVolumeId()
	case *csi.CreateSnapshotResponse:
		about.id = r.GetSnapshot().GetSnapshotId()
	case *csi.CreateVolumeGroupSnapshotResponse:
		about.id = r.GetGroupSnapshot().GetGroupSnapshotId()
	}
	fields := []any{"name", about.name, "id", about.id, "took", time.Since(began).Round(time.Microsecond).String()}
	if about.claim != "" {
		fields = append(fields, "claim", about.claim)
	}
	if about.target != "" {
		fields = append(fields, "target", about.target)
	}
	if err != nil {
		log.Warn(method+" failed", append(fields, "code", status.Code(err).String(), "error", status.Convert(err).Message())...)
	} else {
		log.Info(method, fields...)
	}
	return reply, err
}

type subject struct{ name, id, claim, target string }

func (in *instance) subjectOf(req any) (s subject) {
	if r, ok := req.(interface{ GetName() string }); ok {
		s.name = r.GetName()
	}
	if r, ok := req.(interface{ GetStagingTargetPath() string }); ok {
		s.target = r.GetStagingTargetPath()
	}
	if r, ok := req.(interface{ GetTargetPath() string }); ok {
		s.target = r.GetTargetPath()
	}
	switch r := req.(type) {
	case *csi.CreateVolumeRequest:
		spec, _ := controller.Spec(r) // The call reports a bad request.
		s.claim = spec.Claim
	case *csi.CreateSnapshotRequest:
		if in.engine != nil {
			v, _ := in.engine.Volumes().Get(r.GetSourceVolumeId())
			s.claim = v.Claim
		}
	case interface{ GetVolumeId() string }:
		if s.id = r.GetVolumeId(); in.engine != nil {
			v, _ := in.engine.Volumes().Get(s.id)
			s.name, s.claim = v.Name, v.Claim
		}
	case *csi.DeleteVolumeGroupSnapshotRequest:
		s.id = r.GetGroupSnapshotId()
	case interface{ GetSnapshotId() string }:
		if s.id = r.GetSnapshotId(); in.engine != nil {
			snapshot, _ := in.engine.Snapshots().Get(s.id)
			s.name = snapshot.Name
		}
	}
	return s
}
