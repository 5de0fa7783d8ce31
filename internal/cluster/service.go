package cluster

import (
	"context"
	"encoding/json"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/protobuf/proto"

	"github.com/hostpath-csi/hostpath-csi/internal/cluster/peerpb"
	"github.com/hostpath-csi/hostpath-csi/pkg/hostvol"
)

// service answers the peer protocol from this node's own volumes.
type service struct {
	peerpb.UnimplementedPeerServer
	*Cluster
}

func (s service) Identify(context.Context, *peerpb.IdentifyRequest) (*peerpb.Identity, error) {
	return s.self, nil
}

func (s service) Status(context.Context, *peerpb.StatusRequest) (*peerpb.StatusResponse, error) {
	return encodeStatus(s.local.Volumes.Plugins(), s.local.Volumes.Disks()), nil
}

func (s service) Holds(_ context.Context, req *peerpb.HoldsRequest) (*peerpb.HoldsResponse, error) {
	return s.holdsHere(req), nil
}

func (s service) Room(_ context.Context, req *peerpb.RoomRequest) (*peerpb.RoomResponse, error) {
	create := &csi.CreateVolumeRequest{}
	if err := proto.Unmarshal(req.GetCreate(), create); err != nil {
		return nil, hostvol.ErrInvalid.Errorf("decode the create request: %w", err)
	}
	return &peerpb.RoomResponse{Refusal: encodeError(s.roomHere(create))}, nil
}

func (s service) Describe(_ context.Context, source *peerpb.Source) (*peerpb.DescribeResponse, error) {
	content, err := s.local.Volumes.Describe(decodeSource(source))
	if failure := encodeError(err); failure != nil {
		return &peerpb.DescribeResponse{Failure: failure}, nil
	}
	text, err := json.Marshal(content)
	return &peerpb.DescribeResponse{Content: text}, err
}

func (s service) Send(source *peerpb.Source, stream peerpb.Peer_SendServer) error {
	w := &frameWriter{send: stream.Send}
	return w.finish(s.local.Volumes.Send(stream.Context(), decodeSource(source), w))
}

func (c *Cluster) holdsHere(req *peerpb.HoldsRequest) *peerpb.HoldsResponse {
	if req.GetSnapshot() {
		return &peerpb.HoldsResponse{Held: c.local.Volumes.HoldsSnapshot(req.GetName())}
	}
	resp := &peerpb.HoldsResponse{Held: c.local.Volumes.Holds(req.GetName())}
	for _, name := range req.GetSiblings() {
		if c.local.Volumes.Holds(name) {
			resp.Siblings++
		}
	}
	return resp
}

func (c *Cluster) roomHere(req *csi.CreateVolumeRequest) error {
	spec, err := c.local.Spec(req)
	if err != nil {
		return err
	}
	// The room may just have gone to this very volume, by way of another instance.
	if err = c.local.Volumes.Room(spec); err != nil && c.local.Volumes.Holds(spec.Name) {
		return nil
	}
	return err
}
