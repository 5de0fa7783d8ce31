package controller

import (
	"cmp"
	"context"
	"errors"
	"strings"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/hostpath-csi/hostpath-csi/internal/api/rpcerror"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/internal/translate"
)

// CreateVolume makes a volume on this node.
func (s *Server) CreateVolume(ctx context.Context, req *csi.CreateVolumeRequest) (_ *csi.CreateVolumeResponse, err error) {
	defer rpcerror.Convert(req, &err)
	spec, err := Spec(req)
	if err != nil {
		return nil, err
	}
	if err := s.checkTopology(req.GetAccessibilityRequirements()); err != nil {
		if s.engine.Volumes().Holds(spec.Name) {
			return nil, volume.ErrExists.Errorf("volume %q already exists on node %q, outside the required topology: choose another name", spec.Name, s.engine.NodeKey())
		}
		return nil, err
	}
	v, err := s.engine.Volumes().Create(ctx, spec)
	if err != nil {
		return nil, err
	}
	return &csi.CreateVolumeResponse{Volume: describe(v, s.topology())}, nil
}

func describe(v volume.Volume, topology []*csi.Topology) *csi.Volume {
	out := &csi.Volume{VolumeId: v.ID, CapacityBytes: v.Bytes, AccessibleTopology: topology}
	if v.Homes != nil {
		out.AccessibleTopology = nil
		for _, home := range v.Homes {
			out.AccessibleTopology = append(out.AccessibleTopology, translate.Topology(home))
		}
	}
	switch {
	case v.Source.Snapshot != "":
		out.ContentSource = &csi.VolumeContentSource{Type: &csi.VolumeContentSource_Snapshot{Snapshot: &csi.VolumeContentSource_SnapshotSource{SnapshotId: v.Source.Snapshot}}}
	case v.Source.Volume != "":
		out.ContentSource = &csi.VolumeContentSource{Type: &csi.VolumeContentSource_Volume{Volume: &csi.VolumeContentSource_VolumeSource{VolumeId: v.Source.Volume}}}
	}
	return out
}

// DeleteVolume removes a volume that is not in use.
func (s *Server) DeleteVolume(ctx context.Context, req *csi.DeleteVolumeRequest) (_ *csi.DeleteVolumeResponse, err error) {
	defer rpcerror.Convert(req, &err)
	if req.GetVolumeId() == "" {
		return nil, translate.Missing("volume_id")
	}
	return &csi.DeleteVolumeResponse{}, s.engine.Volumes().Delete(ctx, req.GetVolumeId())
}

func (s *Server) get(id string) (volume.Volume, error) {
	if id == "" {
		return volume.Volume{}, translate.Missing("volume_id")
	}
	return s.engine.Volumes().Get(id)
}

// ControllerGetVolume returns a volume.
func (s *Server) ControllerGetVolume(_ context.Context, req *csi.ControllerGetVolumeRequest) (_ *csi.ControllerGetVolumeResponse, err error) {
	defer rpcerror.Convert(req, &err)
	v, err := s.get(req.GetVolumeId())
	if err != nil {
		return nil, err
	}
	return &csi.ControllerGetVolumeResponse{Volume: describe(v, s.topology()), Status: &csi.ControllerGetVolumeResponse_VolumeStatus{}}, nil
}

// ValidateVolumeCapabilities confirms the capabilities and the parameters if the volume has them all. The driver
// gives its volumes no context, so it confirms none.
func (s *Server) ValidateVolumeCapabilities(_ context.Context, req *csi.ValidateVolumeCapabilitiesRequest) (_ *csi.ValidateVolumeCapabilitiesResponse, err error) {
	defer rpcerror.Convert(req, &err)
	if len(req.GetVolumeCapabilities()) == 0 {
		return nil, translate.Missing("volume_capabilities")
	}
	if _, err := s.get(req.GetVolumeId()); err != nil {
		return nil, err
	}
	for _, capability := range req.GetVolumeCapabilities() {
		access, err := translate.Access(capability)
		if err != nil {
			return nil, err
		}
		spec := volume.Spec{
			Access: access, MountFlags: capability.GetMount().GetMountFlags(),
			Parameters: translate.OwnParameters(req.GetParameters()), Mutable: translate.OwnParameters(req.GetMutableParameters()),
		}
		if err := s.engine.Volumes().Validate(req.GetVolumeId(), spec); errors.Is(err, volume.ErrInvalid) {
			return &csi.ValidateVolumeCapabilitiesResponse{Message: err.Error()}, nil // CSI's way to say no.
		} else if err != nil {
			return nil, err
		}
	}
	return &csi.ValidateVolumeCapabilitiesResponse{Confirmed: &csi.ValidateVolumeCapabilitiesResponse_Confirmed{
		VolumeCapabilities: req.GetVolumeCapabilities(), Parameters: req.GetParameters(), MutableParameters: req.GetMutableParameters(),
	}}, nil
}

// ControllerExpandVolume enlarges a volume's storage.
func (s *Server) ControllerExpandVolume(ctx context.Context, req *csi.ControllerExpandVolumeRequest) (_ *csi.ControllerExpandVolumeResponse, err error) {
	defer rpcerror.Convert(req, &err)
	size := translate.Range(req.GetCapacityRange())
	switch {
	case req.GetVolumeId() == "":
		return nil, translate.Missing("volume_id")
	case size == volume.Range{}:
		return nil, translate.Missing("capacity_range")
	}
	v, err := s.engine.Volumes().Expand(ctx, req.GetVolumeId(), size)
	if err != nil {
		return nil, err
	}
	return &csi.ControllerExpandVolumeResponse{CapacityBytes: v.Bytes, NodeExpansionRequired: v.Ungrown}, nil
}

// ControllerModifyVolume changes a volume's mutable parameters.
func (s *Server) ControllerModifyVolume(ctx context.Context, req *csi.ControllerModifyVolumeRequest) (_ *csi.ControllerModifyVolumeResponse, err error) {
	defer rpcerror.Convert(req, &err)
	if req.GetVolumeId() == "" {
		return nil, translate.Missing("volume_id")
	}
	return &csi.ControllerModifyVolumeResponse{}, s.engine.Volumes().Modify(ctx, req.GetVolumeId(), translate.OwnParameters(req.GetMutableParameters()))
}

// GetCapacity returns the room for new volumes on this node.
func (s *Server) GetCapacity(_ context.Context, req *csi.GetCapacityRequest) (_ *csi.GetCapacityResponse, err error) {
	defer rpcerror.Convert(req, &err)
	// Kubernetes asks with a capability that has no access mode, so these are not validated.
	var access volume.Access
	for _, capability := range req.GetVolumeCapabilities() {
		access.Block = access.Block || capability.GetBlock() != nil
		access.Filesystem = cmp.Or(access.Filesystem, capability.GetMount().GetFsType())
	}
	access.Filesystem = strings.ToLower(cmp.Or(access.Filesystem, req.GetParameters()[translate.KubernetesPrefix+"fstype"]))
	var room volume.Capacity
	if s.covers(req.GetAccessibleTopology()) {
		room, err = s.engine.Volumes().Capacity(translate.OwnParameters(req.GetParameters()), access)
	}
	return &csi.GetCapacityResponse{AvailableCapacity: room.AvailableBytes, MaximumVolumeSize: wrapperspb.Int64(room.LargestBytes)}, err
}

// ControllerGetVolumeHealth returns what is wrong with a volume.
func (s *Server) ControllerGetVolumeHealth(_ context.Context, req *csi.ControllerGetVolumeHealthRequest) (_ *csi.ControllerGetVolumeHealthResponse, err error) {
	defer rpcerror.Convert(req, &err)
	if req.GetVolumeId() == "" {
		return nil, translate.Missing("volume_id")
	}
	problems, err := s.engine.Health().OfVolume(req.GetVolumeId())
	return &csi.ControllerGetVolumeHealthResponse{VolumeHealth: translate.Health(req.GetVolumeId(), problems)}, err
}
