package routing

import (
	"context"
	"errors"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/protobuf/proto"

	"github.com/hostpath-csi/hostpath-csi/internal/api/wire"
	"github.com/hostpath-csi/hostpath-csi/internal/cluster/membership"
	"github.com/hostpath-csi/hostpath-csi/internal/cluster/peerpb"
	"github.com/hostpath-csi/hostpath-csi/internal/cluster/transport"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

// roomTimeout is how long a node whose disk hangs can hold up a placement.
const roomTimeout = 15 * time.Second

// Nodes asks any node by its key, this one included. It implements placement.Nodes and volume.Remote.
type Nodes struct {
	directory *membership.Directory
	local     *Local
}

// NewNodes returns Nodes. The local part need not be filled in before the first call.
func NewNodes(directory *membership.Directory, local *Local) *Nodes { return &Nodes{directory, local} }

func (n *Nodes) Every(ctx context.Context) ([]string, error) { return n.directory.EveryNode(ctx) }

func (n *Nodes) Responsive(ctx context.Context) []string { return n.directory.ResponsiveNodes(ctx) }

func (n *Nodes) Create(ctx context.Context, key string, req *csi.CreateVolumeRequest) (*csi.CreateVolumeResponse, error) {
	return onNode(ctx, n, key, req, services.CreateVolume)
}

func (n *Nodes) Holds(ctx context.Context, key string, req *peerpb.HoldsRequest) (*peerpb.HoldsResponse, error) {
	conn, err := n.directory.Reach(ctx, key)
	switch {
	case err != nil:
		return nil, err
	case conn == nil:
		return n.local.Holds(req), nil
	}
	return peerpb.NewPeerClient(conn).Holds(ctx, req)
}

func (n *Nodes) Room(ctx context.Context, key string, req *csi.CreateVolumeRequest) error {
	if n.directory.IsLocal(key) {
		return n.local.Room(req)
	}
	encoded, err := proto.Marshal(&csi.CreateVolumeRequest{
		Name: req.GetName(), CapacityRange: req.GetCapacityRange(), VolumeCapabilities: req.GetVolumeCapabilities(),
		Parameters: req.GetParameters(), MutableParameters: req.GetMutableParameters(), VolumeContentSource: req.GetVolumeContentSource(),
	})
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, roomTimeout)
	defer cancel()
	resp, err := n.peer(ctx, key).Room(ctx, &peerpb.RoomRequest{Create: encoded})
	if errors.Is(err, membership.ErrForgotten) {
		return volume.ErrPrecondition.Errorf("%s", transport.Message(err))
	} else if err != nil {
		return transport.NoAnswer("%s", transport.Message(err))
	}
	return wire.DecodeError(resp.GetRefusal())
}

// peer returns a client for a node other than this one.
func (n *Nodes) peer(ctx context.Context, key string) peerpb.PeerClient {
	conn, _ := n.directory.Reach(ctx, key) // It fails only for this node.
	return peerpb.NewPeerClient(conn)
}
