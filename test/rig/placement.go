package rig

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"

	"github.com/container-storage-interface/spec/lib/go/csi"

	"github.com/hostpath-csi/hostpath-csi/internal/api/admin/adminpb"
	"github.com/hostpath-csi/hostpath-csi/internal/volume/ident"
)

// Topologies returns the CSI topology of each of the nodes with these keys.
func Topologies(keys ...string) (all []*csi.Topology) {
	for _, key := range keys {
		all = append(all, &csi.Topology{Segments: map[string]string{ident.TopologyKey: key}})
	}
	return all
}

// TryPlace makes a volume through this driver, with a topology requirement, which may be nil.
// The volume's calls go to this driver, wherever the volume lies.
func (d *Driver) TryPlace(spec Spec, requirement *csi.TopologyRequirement) (Volume, error) {
	req := spec.Request()
	req.AccessibilityRequirements = requirement
	resp, err := d.Controller.CreateVolume(d.Context(), req)
	return Volume{Spec: spec, ID: resp.GetVolume().GetVolumeId(), Capacity: resp.GetVolume().GetCapacityBytes(), Driver: d}, err
}

// TryCreateAmong makes a volume on one of the nodes, and prefers none of them.
func (d *Driver) TryCreateAmong(spec Spec, keys ...string) (Volume, error) {
	return d.TryPlace(spec, &csi.TopologyRequirement{Requisite: Topologies(keys...)})
}

// TryCreateOn makes a volume on one of the nodes, and prefers the first.
func (d *Driver) TryCreateOn(spec Spec, keys ...string) (Volume, error) {
	return d.TryPlace(spec, &csi.TopologyRequirement{Requisite: Topologies(keys...), Preferred: Topologies(keys[0])})
}

// CreateOn is TryCreateOn, and ends the test at an error or if the volume was made on none of the nodes.
func (d *Driver) CreateOn(spec Spec, keys ...string) Volume {
	d.t.Helper()
	v, err := d.TryCreateOn(spec, keys...)
	Check(d.t, err)
	if !slices.Contains(keys, ident.Node(v.ID)) {
		d.t.Fatalf("volume %q is %s, want it on one of %q", v.Name, v.ID, keys)
	}
	return v
}

// On returns the volume with its calls sent to a node, and its paths on that node.
func (v Volume) On(n *Node) Volume {
	v.Driver = n.Driver
	return v
}

// ChangeHomes runs Admin.ChangeHomes to its end, and returns its last message.
func (d *Driver) ChangeHomes(ctx context.Context, req *adminpb.ChangeHomesRequest) (*adminpb.HomesProgress, error) {
	stream, err := d.Admin().ChangeHomes(ctx, req)
	if err != nil {
		return nil, err
	}
	var last *adminpb.HomesProgress
	for {
		progress, err := stream.Recv()
		switch {
		case err == nil:
			last = progress
		case !errors.Is(err, io.EOF):
			return last, err
		case last.GetStep() != adminpb.HomesProgress_DONE:
			return last, fmt.Errorf("%s ended without an error, but at step %s", req.GetAction(), last.GetStep())
		default:
			return last, nil
		}
	}
}

// BeginChange starts Admin.ChangeHomes. The function that it returns reads the progress up to a step.
func (d *Driver) BeginChange(req *adminpb.ChangeHomesRequest) (awaitStep func(adminpb.HomesProgress_Step)) {
	d.t.Helper()
	stream, err := d.Admin().ChangeHomes(d.Context(), req)
	Check(d.t, err)
	return func(step adminpb.HomesProgress_Step) {
		d.t.Helper()
		for progress := new(adminpb.HomesProgress); progress.GetStep() != step; {
			progress, err = stream.Recv()
			Check(d.t, err)
		}
	}
}

// ChangeHomes runs an action on the volume, for a node or for none, and returns the volume as its primary describes it.
func (v Volume) ChangeHomes(action adminpb.ChangeHomesRequest_Action, node string) (*adminpb.Volume, error) {
	last, err := v.Driver.ChangeHomes(v.Driver.Context(), &adminpb.ChangeHomesRequest{VolumeId: v.ID, Action: action, Node: node})
	return last.GetVolume(), err
}
