package node

import (
	"context"

	"github.com/container-storage-interface/spec/lib/go/csi"

	"github.com/hostpath-csi/hostpath-csi/internal/api/rpcerror"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/internal/translate"
)

// NodeStageVolume mounts a volume at its staging path.
func (s *Server) NodeStageVolume(ctx context.Context, req *csi.NodeStageVolumeRequest) (_ *csi.NodeStageVolumeResponse, err error) {
	defer rpcerror.Convert(req, &err)
	if err := require(req.GetVolumeId(), "staging_target_path", req.GetStagingTargetPath()); err != nil {
		return nil, err
	}
	access, err := translate.Access(req.GetVolumeCapability())
	if err != nil {
		return nil, err
	}
	target := volume.Target{Path: req.GetStagingTargetPath(), Staging: true, Flags: req.GetVolumeCapability().GetMount().GetMountFlags()}
	return &csi.NodeStageVolumeResponse{}, s.engine.Mounts().Mount(ctx, req.GetVolumeId(), access, target)
}

// NodeUnstageVolume undoes NodeStageVolume.
func (s *Server) NodeUnstageVolume(ctx context.Context, req *csi.NodeUnstageVolumeRequest) (_ *csi.NodeUnstageVolumeResponse, err error) {
	defer rpcerror.Convert(req, &err)
	if err := require(req.GetVolumeId(), "staging_target_path", req.GetStagingTargetPath()); err != nil {
		return nil, err
	}
	return &csi.NodeUnstageVolumeResponse{}, s.engine.Mounts().Unmount(ctx, req.GetVolumeId(), volume.Target{Path: req.GetStagingTargetPath(), Staging: true})
}

// NodePublishVolume mounts a volume for a workload.
func (s *Server) NodePublishVolume(ctx context.Context, req *csi.NodePublishVolumeRequest) (_ *csi.NodePublishVolumeResponse, err error) {
	defer rpcerror.Convert(req, &err)
	if err := require(req.GetVolumeId(), "target_path", req.GetTargetPath()); err != nil {
		return nil, err
	}
	access, err := translate.Access(req.GetVolumeCapability())
	if err != nil {
		return nil, err
	}
	attributes, isInline := inlineAttributes(req.GetVolumeContext())
	if req.GetStagingTargetPath() == "" && !isInline {
		return nil, volume.ErrPrecondition.Errorf("the request has no staging_target_path: stage the volume, and give that path")
	}
	mode := req.GetVolumeCapability().GetAccessMode().GetMode()
	target := volume.Target{
		Path:  req.GetTargetPath(),
		Flags: req.GetVolumeCapability().GetMount().GetMountFlags(),
		ReadOnly: req.GetReadonly() || mode == csi.VolumeCapability_AccessMode_SINGLE_NODE_READER_ONLY ||
			mode == csi.VolumeCapability_AccessMode_MULTI_NODE_READER_ONLY,
		Exclusive: mode == csi.VolumeCapability_AccessMode_SINGLE_NODE_SINGLE_WRITER,
	}
	if isInline {
		return &csi.NodePublishVolumeResponse{}, s.engine.Inline().Publish(ctx, req.GetVolumeId(), attributes, access, target)
	}
	return &csi.NodePublishVolumeResponse{}, s.engine.Mounts().Mount(ctx, req.GetVolumeId(), access, target)
}

// inlineAttributes returns what a pod's author has written, if the kubelet says that the volume is an inline one.
func inlineAttributes(volumeContext map[string]string) (attributes map[string]string, isInline bool) {
	if volumeContext[translate.KubernetesPrefix+"ephemeral"] != "true" {
		return nil, false
	}
	return translate.OwnParameters(volumeContext), true
}

// NodeUnpublishVolume undoes NodePublishVolume.
func (s *Server) NodeUnpublishVolume(ctx context.Context, req *csi.NodeUnpublishVolumeRequest) (_ *csi.NodeUnpublishVolumeResponse, err error) {
	defer rpcerror.Convert(req, &err)
	if err := require(req.GetVolumeId(), "target_path", req.GetTargetPath()); err != nil {
		return nil, err
	}
	if err := s.engine.Mounts().Unmount(ctx, s.engine.Inline().Resolve(req.GetVolumeId()), volume.Target{Path: req.GetTargetPath()}); err != nil {
		return nil, err
	}
	s.engine.Inline().Unpublished(ctx, req.GetVolumeId())
	return &csi.NodeUnpublishVolumeResponse{}, nil
}
