package tenancy

import (
	"context"

	"github.com/container-storage-interface/spec/lib/go/csi"

	"github.com/hostpath-csi/hostpath-csi/internal/cluster/transport"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

// Controller returns this node's controller service with the checks for Nomad's calls. Nomad has no call that modifies
// a volume or that concerns a group snapshot, and no CSI call removes a backup.
func (g *Guard) Controller(inner csi.ControllerServer) csi.ControllerServer {
	return controller{inner, g}
}

type controller struct {
	csi.ControllerServer
	guard *Guard
}

// mayBeTenant reports whether a call about something with this owner may come from a Nomad namespace.
func (g *Guard) mayBeTenant(ctx context.Context, owner string) bool {
	return (g.isNomadTask || owner != "" && !g.IsKubernetes) && !transport.IsAdministrator(ctx)
}

// CreateVolume refuses the name of a registered volume. Nomad sends no create for a registration that it already has,
// so the caller would get a volume that is in use under another.
func (c controller) CreateVolume(ctx context.Context, req *csi.CreateVolumeRequest) (*csi.CreateVolumeResponse, error) {
	g := c.guard
	existed := g.Engine.Volumes().Holds(req.GetName())
	resp, err := c.ControllerServer.CreateVolume(ctx, req)
	if err != nil || !g.isNomadTask {
		return resp, err
	}
	id := resp.GetVolume().GetVolumeId()
	if !transport.IsAdministrator(ctx) {
		if existed {
			registered, listErr := g.list(ctx)
			if len(registered[id]) > 0 {
				return nil, volume.ErrExists.Errorf("volume %q already exists, and Nomad has it in another namespace or under another ID: "+
					"choose another name, since all namespaces share them; the id can stay", req.GetName())
			}
			if v, err := g.Engine.Volumes().Get(id); listErr != nil && err == nil && v.NomadID() != "" {
				g.setEvidence(id, contested) // This is a second create of a volume that a job has used.
			}
		}
		g.noteRegistration(id, !existed)
	}
	return resp, g.inheritOwner(ctx, id)
}

// inheritOwner gives a copy the owner of its source's volume, if the source itself has recorded none. That is so for
// what was made before the volume had an owner.
func (g *Guard) inheritOwner(ctx context.Context, id string) error {
	v, err := g.Engine.Volumes().Get(id)
	if err != nil || v.Owner != "" || v.Source == (volume.Source{}) {
		return err
	}
	sourceID := v.Source.Volume
	if v.Source.Snapshot != "" {
		if sourceID, err = g.VolumeOfSnapshot(ctx, v.Source.Snapshot); err != nil {
			return nil //nolint:nilerr // A repeated create must succeed after its source has been deleted.
		}
	}
	source, err := g.Engine.Volumes().Get(sourceID)
	if err != nil && g.Remote != nil {
		content, _ := g.Remote.Describe(ctx, volume.Source{Volume: sourceID}) // Nomad's list stands in for a silent node.
		source.Owner = content.Owner
	}
	source.ID = sourceID
	registered, _ := g.list(ctx)
	if owner := g.ownerOf(source, registered); owner != "" && owner != volume.Everyone && canBeOwned(source) {
		return g.Engine.Owners().Adopt(ctx, id, owner, "")
	}
	return nil
}

// ValidateVolumeCapabilities is all that a registration sends. It cannot be refused, since the owner's looks the same.
func (c controller) ValidateVolumeCapabilities(ctx context.Context, req *csi.ValidateVolumeCapabilitiesRequest) (*csi.ValidateVolumeCapabilitiesResponse, error) {
	resp, err := c.ControllerServer.ValidateVolumeCapabilities(ctx, req)
	if err == nil && c.guard.isNomadTask {
		c.guard.noteRegistration(req.GetVolumeId(), false)
	}
	return resp, err
}

// check applies a rule to the namespaces that have registered a volume. Without Nomad's list, the call goes ahead.
func (g *Guard) check(ctx context.Context, id string, rule func(owner string, registrants []string) error) error {
	v, err := g.Engine.Volumes().Get(id)
	if err != nil || !canBeOwned(v) || !g.mayBeTenant(ctx, v.Owner) {
		return nil //nolint:nilerr // The call itself reports a missing volume.
	}
	registered, _ := g.list(ctx)
	return volume.About("volume", v.Name, rule(g.ownerOf(v, registered), registered.namespaces(id)))
}

func (c controller) ControllerExpandVolume(ctx context.Context, req *csi.ControllerExpandVolumeRequest) (*csi.ControllerExpandVolumeResponse, error) {
	if err := c.guard.check(ctx, req.GetVolumeId(), checkChange); err != nil {
		return nil, err
	}
	return c.ControllerServer.ControllerExpandVolume(ctx, req)
}

// CreateSnapshot goes ahead whenever the owner may be the caller, so that a stranger's registration cannot stop the
// owner's snapshots. The snapshot belongs to the owner in any case.
func (c controller) CreateSnapshot(ctx context.Context, req *csi.CreateSnapshotRequest) (*csi.CreateSnapshotResponse, error) {
	if err := c.guard.check(ctx, req.GetSourceVolumeId(), checkOwnerRegistered); err != nil {
		return nil, err
	}
	return c.ControllerServer.CreateSnapshot(ctx, req)
}
