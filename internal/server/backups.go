package server

import (
	"github.com/hostpath-csi/hostpath-csi/internal/api/admin"
	"github.com/hostpath-csi/hostpath-csi/internal/backup"
	"github.com/hostpath-csi/hostpath-csi/internal/backup/local"
)

// newBackups gives the node its repository. That comes before the engine's start, which may resume a restore.
func (in *instance) newBackups(volumes *local.Volumes) *backup.Service {
	key := in.engine.NodeKey()
	service := backup.New(in.engine.Lifetime(), backup.Config{
		Restic: in.cfg.Backups, DataDir: in.cfg.DataDir, Node: key, Installation: volumes.Installation(), Volumes: volumes, Disks: volumes,
		Storage: local.NewStorage(in.engine.Handle(), in.replicas.CheckLost), Peers: admin.BackupPeers(in.cluster, key), Log: in.engine.Log(),
	})
	volumes.Use(service)
	return service
}
