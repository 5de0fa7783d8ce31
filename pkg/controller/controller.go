// Package controller serves the CSI Controller service for one node's volumes. Its errors have their gRPC codes.
package controller

import (
	"context"
	"slices"

	"github.com/container-storage-interface/spec/lib/go/csi"

	"github.com/hostpath-csi/hostpath-csi/internal/engine"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/internal/volume/ident"
	"github.com/hostpath-csi/hostpath-csi/pkg/hostvol"
	"github.com/hostpath-csi/hostpath-csi/pkg/internal/translate"
)

// Server implements csi.ControllerServer.
type Server struct {
	csi.UnimplementedControllerServer
	engine *engine.Engine
}

// New returns the service for a node's volumes.
func New(volumes *hostvol.Manager) *Server { return &Server{engine: (*engine.Engine)(volumes)} }

// Capabilities returns what the service can do.
func Capabilities() []*csi.ControllerServiceCapability {
	var all []*csi.ControllerServiceCapability
	for _, t := range []csi.ControllerServiceCapability_RPC_Type{
		csi.ControllerServiceCapability_RPC_CREATE_DELETE_VOLUME,
		csi.ControllerServiceCapability_RPC_LIST_VOLUMES,
		csi.ControllerServiceCapability_RPC_GET_VOLUME,
		csi.ControllerServiceCapability_RPC_GET_CAPACITY,
		csi.ControllerServiceCapability_RPC_EXPAND_VOLUME,
		csi.ControllerServiceCapability_RPC_CLONE_VOLUME,
		csi.ControllerServiceCapability_RPC_CREATE_DELETE_SNAPSHOT,
		csi.ControllerServiceCapability_RPC_LIST_SNAPSHOTS,
		csi.ControllerServiceCapability_RPC_GET_SNAPSHOT,
		csi.ControllerServiceCapability_RPC_SINGLE_NODE_MULTI_WRITER,
		csi.ControllerServiceCapability_RPC_GET_VOLUME_HEALTH,
		csi.ControllerServiceCapability_RPC_LIST_VOLUME_HEALTH,
		csi.ControllerServiceCapability_RPC_MODIFY_VOLUME,
	} {
		all = append(all, &csi.ControllerServiceCapability{Type: &csi.ControllerServiceCapability_Rpc{Rpc: &csi.ControllerServiceCapability_RPC{Type: t}}})
	}
	return all
}

// ControllerGetCapabilities returns Capabilities.
func (*Server) ControllerGetCapabilities(context.Context, *csi.ControllerGetCapabilitiesRequest) (*csi.ControllerGetCapabilitiesResponse, error) {
	return &csi.ControllerGetCapabilitiesResponse{Capabilities: Capabilities()}, nil
}

// covers reports whether this node lies in a topology. Segments that others have defined say nothing of it.
func (s *Server) covers(t *csi.Topology) bool {
	key, named := t.GetSegments()[ident.TopologyKey]
	return !named || key == s.engine.NodeKey()
}

func (s *Server) checkTopology(requirement *csi.TopologyRequirement) error {
	if requisite := requirement.GetRequisite(); len(requisite) > 0 && !slices.ContainsFunc(requisite, s.covers) {
		return volume.ErrNoRoom.Errorf("this is node %q, which the required topology leaves out: ask for %s=%s, or connect the nodes with --peers",
			s.engine.NodeKey(), ident.TopologyKey, s.engine.NodeKey())
	}
	return nil
}

func (s *Server) topology() []*csi.Topology {
	return []*csi.Topology{translate.Topology(s.engine.NodeKey())}
}
