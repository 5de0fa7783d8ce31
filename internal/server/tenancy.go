package server

import (
	"context"

	"github.com/container-storage-interface/spec/lib/go/csi"

	"github.com/hostpath-csi/hostpath-csi/internal/server/tenancy"
)

func (in *instance) newGuard() *tenancy.Guard {
	return tenancy.New(tenancy.Config{
		Engine: in.engine, Acquire: in.replicas.Acquire, Remote: in.cluster.Remote(), KeepDeleted: in.cfg.KeepDeleted, Log: in.cfg.Log,
		IsKubernetes: in.cfg.KubeletDir != "",
		VolumeOfSnapshot: func(ctx context.Context, id string) (string, error) {
			resp, err := in.cluster.Controller().GetSnapshot(ctx, &csi.GetSnapshotRequest{SnapshotId: id})
			return resp.GetSnapshot().GetSourceVolumeId(), err
		},
	})
}
