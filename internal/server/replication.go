package server

import "github.com/hostpath-csi/hostpath-csi/internal/replication"

func (in *instance) newReplication() *replication.Service {
	homes := in.engine.Replicas()
	return replication.New(in.engine.Lifetime(), replication.Config{
		Node: in.engine.NodeKey(), Peers: in.cluster, Log: in.engine.Log(), BytesPerSecond: in.cfg.SyncBandwidth,
		Store: replication.Store{
			Records: homes, Health: homes, Moments: homes, Sender: homes, Receiver: homes, Placement: homes, Mounts: homes, Snapshots: homes,
			Volumes: in.engine.Volumes(), Contents: in.engine.Exports(),
		},
	})
}
