package server

import (
	"github.com/hostpath-csi/hostpath-csi/internal/replication"
)

func (in *instance) newReplication() *replication.Service {
	h := in.homes
	return replication.New(in.engine.Lifetime(), replication.Config{
		Node: in.engine.NodeKey(), Peers: in.cluster, Log: in.engine.Log(), BytesPerSecond: in.cfg.SyncBandwidth,
		Store: replication.Store{
			Records: h.Records, Health: h.Health, Moments: h.Moments, Sender: h.Sender, Receiver: h.Receiver, Placement: h.Placement,
			Mounts: h.Mounts, Snapshots: h.Snapshots, Volumes: in.engine.Volumes(), Contents: in.engine.Exports(),
		},
	})
}
