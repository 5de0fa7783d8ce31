package controller

import (
	"context"
	"errors"

	"github.com/container-storage-interface/spec/lib/go/csi"

	"github.com/hostpath-csi/hostpath-csi/internal/api/rpcerror"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/internal/volume/ident"
	"github.com/hostpath-csi/hostpath-csi/pkg/internal/translate"
)

type pageRequest interface {
	GetStartingToken() string
	GetMaxEntries() int32
}

// page returns one page of a list that is sorted by ID, and the token of the next if there is one.
func page[T any](req pageRequest, list func(afterID string, limit int) []T, id func(T) string) ([]T, string, error) {
	most := int(req.GetMaxEntries())
	if most < 0 {
		return nil, "", volume.ErrInvalid.Errorf("max_entries is %d: give a positive number, or 0 for all", most)
	}
	after, ok := ident.ParseToken(req.GetStartingToken())
	if !ok {
		// CSI gives this the code of an operation that is pending.
		return nil, "", volume.ErrPending.Errorf("starting_token %q is not one that this driver gave out: list again without it", req.GetStartingToken())
	}
	if most == 0 {
		return list(after, 0), "", nil
	}
	items := list(after, most+1)
	if len(items) <= most {
		return items, "", nil
	}
	return items[:most], ident.Token(id(items[most-1])), nil
}

// ListVolumes returns this node's volumes, and those of which it is a standby.
func (s *Server) ListVolumes(_ context.Context, req *csi.ListVolumesRequest) (_ *csi.ListVolumesResponse, err error) {
	defer rpcerror.Convert(req, &err)
	topology := s.topology() // The entries share it, since a list may be long.
	list := func(afterID string, limit int) (found []*csi.ListVolumesResponse_Entry) {
		for v := range s.engine.Volumes().AfterWithStandbys(afterID) {
			if found = append(found, &csi.ListVolumesResponse_Entry{Volume: describe(v, topology)}); len(found) == limit {
				break
			}
		}
		return found
	}
	entries, next, err := page(req, list, func(e *csi.ListVolumesResponse_Entry) string { return e.GetVolume().GetVolumeId() })
	return &csi.ListVolumesResponse{Entries: entries, NextToken: next}, err
}

// ControllerListVolumeHealth returns this node's volumes that have a problem.
func (s *Server) ControllerListVolumeHealth(_ context.Context, req *csi.ControllerListVolumeHealthRequest) (_ *csi.ControllerListVolumeHealthResponse, err error) {
	defer rpcerror.Convert(req, &err)
	unhealthy := func(afterID string, limit int) (found []*csi.VolumeHealth) {
		for v := range s.engine.Volumes().AfterWithStandbys(afterID) {
			// An error means that it has just been deleted.
			if problems, _ := s.engine.Health().OfVolume(v.ID); len(problems) > 0 {
				if found = append(found, translate.Health(v.ID, problems)); len(found) == limit {
					break
				}
			}
		}
		return found
	}
	entries, next, err := page(req, unhealthy, (*csi.VolumeHealth).GetVolumeId)
	return &csi.ControllerListVolumeHealthResponse{Entries: entries, NextToken: next}, err
}

// ListSnapshots returns this node's snapshots.
func (s *Server) ListSnapshots(ctx context.Context, req *csi.ListSnapshotsRequest) (_ *csi.ListSnapshotsResponse, err error) {
	defer rpcerror.Convert(req, &err)
	one, missing := s.findSnapshot(ctx, req.GetSnapshotId())
	if ident.IsBackupID(req.GetSnapshotId()) && missing != nil && !errors.Is(missing, volume.ErrNotFound) {
		return nil, missing
	}
	list := func(afterID string, limit int) []volume.Snapshot {
		source := req.GetSourceVolumeId()
		if req.GetSnapshotId() == "" {
			return s.engine.Snapshots().List(source, afterID, limit)
		}
		if missing == nil && one.ID > afterID && (source == "" || source == one.VolumeID) {
			return []volume.Snapshot{one}
		}
		return nil
	}
	snapshots, next, err := page(req, list, func(s volume.Snapshot) string { return s.ID })
	resp := &csi.ListSnapshotsResponse{NextToken: next}
	for _, one := range snapshots {
		resp.Entries = append(resp.Entries, &csi.ListSnapshotsResponse_Entry{Snapshot: snapshot(one)})
	}
	return resp, err
}
