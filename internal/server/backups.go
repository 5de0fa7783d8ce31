package server

import (
	"context"

	"github.com/hostpath-csi/hostpath-csi/internal/api/admin"
	"github.com/hostpath-csi/hostpath-csi/internal/backup"
	"github.com/hostpath-csi/hostpath-csi/internal/engine"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

// newBackups gives the engine its repository. That comes before the engine's start, which may resume a restore.
func (in *instance) newBackups() *backup.Service {
	node, key := in.engine.Backups(), in.engine.NodeKey()
	service := backup.New(in.engine.Lifetime(), backup.Config{
		Restic: in.cfg.Backups, DataDir: in.cfg.DataDir, Node: key, Installation: node.Installation(),
		Volumes: node, Storage: backupStorage{node}, Disks: node, Peers: admin.BackupPeers(in.cluster, key), Log: in.engine.Log(),
	})
	node.Use(service)
	return service
}

// backupStorage adapts the engine's Read, whose callback has an unexported type, to backup.Storage.
type backupStorage struct{ *engine.Backups }

func (b backupStorage) Read(ctx context.Context, from volume.Source, read func(context.Context, engine.Still) error) error {
	return b.Backups.Read(ctx, from, read)
}
