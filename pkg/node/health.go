package node

import (
	"context"
	"slices"

	"github.com/container-storage-interface/spec/lib/go/csi"

	"github.com/hostpath-csi/hostpath-csi/internal/api/rpcerror"
	"github.com/hostpath-csi/hostpath-csi/pkg/internal/translate"
)

// NodeGetVolumeStats returns a volume's own usage.
func (s *Server) NodeGetVolumeStats(_ context.Context, req *csi.NodeGetVolumeStatsRequest) (_ *csi.NodeGetVolumeStatsResponse, err error) {
	defer rpcerror.Convert(req, &err)
	if err := require(req.GetVolumeId(), "volume_path", req.GetVolumePath()); err != nil {
		return nil, err
	}
	id := s.engine.Inline().Resolve(req.GetVolumeId())
	if err := s.engine.Mounts().Check(id, req.GetVolumePath()); err != nil {
		return nil, err
	}
	u, err := s.engine.Health().Usage(id)
	usage := []*csi.VolumeUsage{{Unit: csi.VolumeUsage_BYTES, Total: u.TotalBytes, Used: u.UsedBytes, Available: u.AvailableBytes}}
	if u.TotalInodes > 0 || u.UsedInodes > 0 {
		usage = append(usage, &csi.VolumeUsage{Unit: csi.VolumeUsage_INODES, Total: u.TotalInodes, Used: u.UsedInodes, Available: u.AvailableInodes})
	}
	return &csi.NodeGetVolumeStatsResponse{Usage: usage}, err
}

// NodeGetVolumeHealth returns what is wrong with a volume.
func (s *Server) NodeGetVolumeHealth(_ context.Context, req *csi.NodeGetVolumeHealthRequest) (_ *csi.NodeGetVolumeHealthResponse, err error) {
	defer rpcerror.Convert(req, &err)
	if req.GetVolumeId() == "" {
		return nil, translate.Missing("volume_id")
	}
	problems, err := s.engine.Health().OfVolume(s.engine.Inline().Resolve(req.GetVolumeId()))
	return &csi.NodeGetVolumeHealthResponse{VolumeHealth: translate.Health(req.GetVolumeId(), problems)}, err
}

type backendHealth = csi.NodeGetStorageHealthResponse_StorageBackendHealth

// NodeGetStorageHealth returns what is wrong with the node's disks and its state.
func (s *Server) NodeGetStorageHealth(context.Context, *csi.NodeGetStorageHealthRequest) (*csi.NodeGetStorageHealthResponse, error) {
	var entries []*backendHealth
	for _, disk := range s.engine.Health().Disks() {
		for _, p := range disk.Problems {
			// CSI allows one entry for a reason.
			if i := slices.IndexFunc(entries, func(e *backendHealth) bool { return e.GetReason() == string(p.Reason) }); i >= 0 {
				entries[i].Message += "; " + p.Message
				continue
			}
			entry := &backendHealth{Status: csi.StorageHealthErrorType_STORAGE_DEGRADED, Reason: string(p.Reason), Message: p.Message}
			if p.Unusable {
				entry.Status = csi.StorageHealthErrorType_STORAGE_UNREACHABLE
			}
			entries = append(entries, entry)
		}
	}
	if p := s.engine.Health().OfState(); p != nil {
		entries = append(entries, &backendHealth{Status: csi.StorageHealthErrorType_STORAGE_UNREACHABLE, Reason: string(p.Reason), Message: p.Message})
	}
	return &csi.NodeGetStorageHealthResponse{BackendHealth: entries}, nil
}
