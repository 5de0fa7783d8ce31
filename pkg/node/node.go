// Package node serves the CSI Node service. Its errors have their gRPC codes.
package node

import (
	"context"

	"github.com/container-storage-interface/spec/lib/go/csi"

	"github.com/hostpath-csi/hostpath-csi/internal/api/rpcerror"
	"github.com/hostpath-csi/hostpath-csi/internal/engine"
	"github.com/hostpath-csi/hostpath-csi/pkg/hostvol"
	"github.com/hostpath-csi/hostpath-csi/pkg/internal/translate"
)

// Server implements csi.NodeServer.
type Server struct {
	csi.UnimplementedNodeServer
	nodeID string
	engine *engine.Engine
}

// New returns the service for a node's volumes.
func New(nodeID string, volumes *hostvol.Manager) *Server {
	return &Server{nodeID: nodeID, engine: (*engine.Engine)(volumes)}
}

// NodeGetInfo returns the node's ID and topology.
func (s *Server) NodeGetInfo(context.Context, *csi.NodeGetInfoRequest) (*csi.NodeGetInfoResponse, error) {
	return &csi.NodeGetInfoResponse{NodeId: s.nodeID, AccessibleTopology: translate.Topology(s.engine.NodeKey())}, nil
}

// NodeGetCapabilities returns what the service can do.
func (*Server) NodeGetCapabilities(context.Context, *csi.NodeGetCapabilitiesRequest) (*csi.NodeGetCapabilitiesResponse, error) {
	resp := &csi.NodeGetCapabilitiesResponse{}
	for _, t := range []csi.NodeServiceCapability_RPC_Type{
		csi.NodeServiceCapability_RPC_STAGE_UNSTAGE_VOLUME,
		csi.NodeServiceCapability_RPC_GET_VOLUME_STATS,
		csi.NodeServiceCapability_RPC_EXPAND_VOLUME,
		csi.NodeServiceCapability_RPC_SINGLE_NODE_MULTI_WRITER,
		csi.NodeServiceCapability_RPC_GET_VOLUME_HEALTH,
		csi.NodeServiceCapability_RPC_GET_STORAGE_HEALTH,
	} {
		resp.Capabilities = append(resp.Capabilities, &csi.NodeServiceCapability{Type: &csi.NodeServiceCapability_Rpc{Rpc: &csi.NodeServiceCapability_RPC{Type: t}}})
	}
	return resp, nil
}

func require(volumeID, pathField, path string) error {
	switch {
	case volumeID == "":
		return translate.Missing("volume_id")
	case path == "":
		return translate.Missing(pathField)
	}
	return nil
}

// NodeExpandVolume grows a volume, and its filesystem with it.
func (s *Server) NodeExpandVolume(ctx context.Context, req *csi.NodeExpandVolumeRequest) (_ *csi.NodeExpandVolumeResponse, err error) {
	defer rpcerror.Convert(req, &err)
	if err := require(req.GetVolumeId(), "volume_path", req.GetVolumePath()); err != nil {
		return nil, err
	}
	v, err := s.engine.Volumes().ExpandFilesystem(ctx, req.GetVolumeId(), translate.Range(req.GetCapacityRange()))
	return &csi.NodeExpandVolumeResponse{CapacityBytes: v.Bytes}, err
}
