package tenancy

import (
	"cmp"
	"context"
	"errors"
	"slices"

	"github.com/container-storage-interface/spec/lib/go/csi"

	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

// Node returns a Node service that mounts a volume only for its owner.
func (g *Guard) Node(inner csi.NodeServer) csi.NodeServer { return nodeServer{inner, g} }

type nodeServer struct {
	csi.NodeServer
	guard *Guard
}

func (n nodeServer) NodeStageVolume(ctx context.Context, req *csi.NodeStageVolumeRequest) (*csi.NodeStageVolumeResponse, error) {
	if dir := req.GetStagingTargetPath(); isNomadPath(dir) {
		staging, ok := parseStaging(dir)
		if !ok {
			return nil, errBadID
		}
		if err := n.guard.admit(ctx, req.GetVolumeId(), staging.registration); err != nil {
			return nil, err
		}
	}
	return n.NodeServer.NodeStageVolume(ctx, req)
}

// NodePublishVolume repeats the check, because Nomad skips the stage if the staging path is already a mount point.
func (n nodeServer) NodePublishVolume(ctx context.Context, req *csi.NodePublishVolumeRequest) (*csi.NodePublishVolumeResponse, error) {
	if dir, target := req.GetStagingTargetPath(), req.GetTargetPath(); isNomadPath(dir) {
		staging, ok := parseStaging(dir)
		if !ok || isNomadPath(target) && !staging.matchesTarget(target) {
			return nil, errBadID
		}
		if err := n.guard.admit(ctx, req.GetVolumeId(), staging.registration); err != nil {
			return nil, err
		}
	}
	return n.NodeServer.NodePublishVolume(ctx, req)
}

// admit refuses a namespace that may not mount a volume, and makes it the owner of one that has none.
func (g *Guard) admit(ctx context.Context, id string, caller registration) error {
	if caller.Namespace == "" {
		return nil
	}
	v, err := g.Engine.Volumes().Get(id)
	if errors.Is(err, volume.ErrNotFound) {
		v, err = g.undeleteFor(ctx, id, caller.Namespace)
	}
	if err != nil || !canBeOwned(v) {
		return nil //nolint:nilerr // The mount fails, and explains where the volume is.
	}
	// A stranger must be refused before a handover, which would take the volume from its primary.
	if _, err := g.checkMount(ctx, v, caller.Namespace); err != nil {
		return err
	}
	if err := g.Acquire(ctx, id); err != nil {
		return err
	}
	// A handover brings the primary's record, which may name an owner that the standby did not know.
	if v, err = g.Engine.Volumes().Get(id); err != nil {
		return err
	}
	owner, err := g.checkMount(ctx, v, caller.Namespace)
	if err != nil {
		return err
	}
	if v.Owner == volume.Everyone && v.Claim != "" {
		return nil // Each namespace has its own name for a shared volume, and the first one stays.
	}
	return volume.About("volume", v.Name, g.adopt(ctx, id, owner, caller.claim()))
}

// checkMount returns the owner that a volume has or is to get, unless the namespace may not mount it.
func (g *Guard) checkMount(ctx context.Context, v volume.Volume, namespace string) (owner string, _ error) {
	var registered registry
	if v.Owner == "" {
		registered, _ = g.list(ctx)
	}
	if owner = cmp.Or(g.ownerOf(v, registered), namespace); mayMount(owner, namespace) {
		return owner, nil
	}
	g.noteRefusal(v.ID)
	return "", volume.About("volume", v.Name, errNotOwner)
}

// undeleteFor brings a kept volume back for its owner. Nomad drops the registration of the namespace that deletes a
// volume, so an owner that still stages the volume has not asked for the delete.
func (g *Guard) undeleteFor(ctx context.Context, id, namespace string) (volume.Volume, error) {
	deleted := g.Engine.Deleted().List("")
	i := slices.IndexFunc(deleted, func(d volume.Deleted) bool { return d.ID == id && mayMount(d.Owner, namespace) })
	if i < 0 {
		return volume.Volume{}, volume.NotFound("volume", id)
	}
	return g.undelete(ctx, deleted[i].Volume)
}
