package replication

import (
	"context"
	"slices"

	"github.com/container-storage-interface/spec/lib/go/csi"

	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/internal/volume/ident"
)

// Controller returns a node's controller service with what standbys add to it.
func (s *Service) Controller(inner csi.ControllerServer) csi.ControllerServer {
	return controller{inner, s}
}

// Node returns a node's Node service, in which a mount on a standby is a handover, and the last unpublish waits for a sync.
func (s *Service) Node(inner csi.NodeServer) csi.NodeServer { return nodeServer{inner, s} }

type controller struct {
	csi.ControllerServer
	service *Service
}

func (c controller) CreateVolume(ctx context.Context, req *csi.CreateVolumeRequest) (resp *csi.CreateVolumeResponse, err error) {
	added, err := c.service.Create(ctx, req.GetName(), requisiteNodes(req.GetAccessibilityRequirements()), func() (_ string, err error) {
		resp, err = c.ControllerServer.CreateVolume(ctx, req)
		return resp.GetVolume().GetVolumeId(), err
	})
	if err != nil {
		return nil, err
	}
	if !added {
		return resp, nil
	}
	return c.ControllerServer.CreateVolume(ctx, req) // It finds the volume, now with all of its homes.
}

// requisiteNodes returns the key of each requisite node once, the preferred ones first.
func requisiteNodes(topology *csi.TopologyRequirement) (keys []string) {
	unlisted := map[string]bool{}
	for _, t := range topology.GetRequisite() {
		unlisted[t.GetSegments()[ident.TopologyKey]] = true
	}
	for _, t := range slices.Concat(topology.GetPreferred(), topology.GetRequisite()) {
		if key := t.GetSegments()[ident.TopologyKey]; unlisted[key] && ident.NodeKey(key) == key {
			keys, unlisted[key] = append(keys, key), false
		}
	}
	return keys
}

func (c controller) DeleteVolume(ctx context.Context, req *csi.DeleteVolumeRequest) (*csi.DeleteVolumeResponse, error) {
	id, records := req.GetVolumeId(), c.service.store.Records
	before := records.Locate(id, false)
	if isDone, err := c.service.prepareDelete(ctx, id); err != nil {
		return nil, err
	} else if isDone {
		return &csi.DeleteVolumeResponse{}, nil
	}
	resp, err := c.ControllerServer.DeleteVolume(ctx, req)
	// A move may have ended while the delete waited, and left it nothing to do.
	if err == nil && before.Replicated && before.Presence >= volume.AsStandby && records.Locate(id, true).Presence.HasLeft() {
		return nil, volume.ErrUnavailable.Errorf("volume %s has just moved to another node: try again", id)
	}
	return resp, err
}

func (c controller) ControllerExpandVolume(ctx context.Context, req *csi.ControllerExpandVolumeRequest) (*csi.ControllerExpandVolumeResponse, error) {
	defer c.service.tellStandbys(ctx, req.GetVolumeId())
	return c.ControllerServer.ControllerExpandVolume(ctx, req)
}

func (c controller) ControllerModifyVolume(ctx context.Context, req *csi.ControllerModifyVolumeRequest) (*csi.ControllerModifyVolumeResponse, error) {
	defer c.service.tellStandbys(ctx, req.GetVolumeId())
	if err := c.service.followCount(ctx, req.GetVolumeId(), req.GetMutableParameters()); err != nil {
		return nil, err
	}
	return c.ControllerServer.ControllerModifyVolume(ctx, req)
}

// tellStandbys gives the standbys that answer a volume's new size or settings before the caller hears of them, so that
// a promotion does not undo those.
func (s *Service) tellStandbys(ctx context.Context, id string) {
	if rec := s.store.Records.Record(id); rec.IsHome() && !rec.IsStandby() {
		ctx, cancel := withMargin(ctx)
		defer cancel()
		s.replicas.of(id).askEach(ctx, rec.Replica.View.Others(s.node)...)
	}
}

type nodeServer struct {
	csi.NodeServer
	service *Service
}

func (n nodeServer) NodeStageVolume(ctx context.Context, req *csi.NodeStageVolumeRequest) (*csi.NodeStageVolumeResponse, error) {
	if req.GetStagingTargetPath() != "" && req.GetVolumeCapability() != nil {
		if err := n.service.acquireToMount(ctx, req.GetVolumeId()); err != nil {
			return nil, err
		}
	}
	return n.NodeServer.NodeStageVolume(ctx, req)
}

func (n nodeServer) NodePublishVolume(ctx context.Context, req *csi.NodePublishVolumeRequest) (*csi.NodePublishVolumeResponse, error) {
	if req.GetTargetPath() != "" && req.GetVolumeCapability() != nil {
		if err := n.service.acquireToMount(ctx, req.GetVolumeId()); err != nil {
			return nil, err
		}
	}
	return n.NodeServer.NodePublishVolume(ctx, req)
}

func (n nodeServer) NodeUnpublishVolume(ctx context.Context, req *csi.NodeUnpublishVolumeRequest) (*csi.NodeUnpublishVolumeResponse, error) {
	resp, err := n.NodeServer.NodeUnpublishVolume(ctx, req)
	if err == nil {
		n.service.AwaitFinalSync(ctx, req.GetVolumeId())
	}
	return resp, err
}
