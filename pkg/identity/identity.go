// Package identity serves the CSI Identity service.
package identity

import (
	"context"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/protobuf/types/known/wrapperspb"
)

// Server implements csi.IdentityServer.
type Server struct {
	csi.UnimplementedIdentityServer
	name, version string
	ready         func() bool
	groups        bool
}

// New returns the service for a driver of the given name and version.
func New(name, version string) *Server { return &Server{name: name, version: version} }

// ReadyWhen has Probe ask a function whether the driver is ready. Call it before the service is used.
func (s *Server) ReadyWhen(ready func() bool) { s.ready = ready }

// OfferGroups says that the GroupController service is served too. Call it before the service is used.
func (s *Server) OfferGroups() { s.groups = true }

// GetPluginInfo returns the driver's name and version.
func (s *Server) GetPluginInfo(context.Context, *csi.GetPluginInfoRequest) (*csi.GetPluginInfoResponse, error) {
	return &csi.GetPluginInfoResponse{Name: s.name, VendorVersion: s.version}, nil
}

// GetPluginCapabilities returns what the driver as a whole can do.
func (s *Server) GetPluginCapabilities(context.Context, *csi.GetPluginCapabilitiesRequest) (*csi.GetPluginCapabilitiesResponse, error) {
	service := func(t csi.PluginCapability_Service_Type) *csi.PluginCapability {
		return &csi.PluginCapability{Type: &csi.PluginCapability_Service_{Service: &csi.PluginCapability_Service{Type: t}}}
	}
	all := []*csi.PluginCapability{
		service(csi.PluginCapability_Service_CONTROLLER_SERVICE),
		service(csi.PluginCapability_Service_VOLUME_ACCESSIBILITY_CONSTRAINTS),
		{Type: &csi.PluginCapability_VolumeExpansion_{VolumeExpansion: &csi.PluginCapability_VolumeExpansion{Type: csi.PluginCapability_VolumeExpansion_ONLINE}}},
	}
	if s.groups {
		all = append(all, service(csi.PluginCapability_Service_GROUP_CONTROLLER_SERVICE))
	}
	return &csi.GetPluginCapabilitiesResponse{Capabilities: all}, nil
}

// Probe waits for nothing, since the socket opens only when the state is loaded. A driver in trouble says that it is
// not ready, and gives no error: for an error CSI lets the orchestrator restart it, which would stop teardown.
func (s *Server) Probe(context.Context, *csi.ProbeRequest) (*csi.ProbeResponse, error) {
	return &csi.ProbeResponse{Ready: wrapperspb.Bool(s.ready == nil || s.ready())}, nil
}
