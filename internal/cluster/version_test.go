package cluster

import (
	"context"
	"errors"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/google/uuid"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/hostpath-csi/hostpath-csi/internal/cluster/peerpb"
	"github.com/hostpath-csi/hostpath-csi/internal/cluster/roster"
	"github.com/hostpath-csi/hostpath-csi/internal/cluster/routing"
	"github.com/hostpath-csi/hostpath-csi/internal/cluster/secret"
	"github.com/hostpath-csi/hostpath-csi/internal/cluster/transport"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/internal/volume/ident"
)

// otherRelease is the node "b", with the version of the protocol that a test sets.
type otherRelease struct {
	peerpb.UnimplementedPeerServer
	protocol atomic.Uint32
	calls    atomic.Int32 // all but Identify
}

func (o *otherRelease) Identify(context.Context, *peerpb.IdentifyRequest) (*peerpb.Identity, error) {
	return &peerpb.Identity{NodeId: "b", NodeKey: "b", Instance: "b", Protocol: o.protocol.Load()}, nil
}

func (o *otherRelease) Holds(context.Context, *peerpb.HoldsRequest) (*peerpb.HoldsResponse, error) {
	return &peerpb.HoldsResponse{}, nil
}

func (o *otherRelease) count(ctx context.Context, req any, info *grpc.UnaryServerInfo, next grpc.UnaryHandler) (any, error) {
	if info.FullMethod != peerpb.Peer_Identify_FullMethodName {
		o.calls.Add(1)
	}
	return next(ctx, req)
}

func serveOn(t *testing.T, server *grpc.Server) (address string) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	t.Cleanup(server.Stop)
	go func() { _ = server.Serve(listener) }()
	return listener.Addr().String()
}

// beside returns the node "a", whose one peer is another release.
func beside(t *testing.T, other *otherRelease) *Cluster {
	secretFile := filepath.Join(t.TempDir(), "secret")
	must(t, os.WriteFile(secretFile, []byte(secret.Generate()), 0o600))
	alone, err := New(Config{NodeID: "b", SecretFile: secretFile})
	must(t, err)
	server := grpc.NewServer(grpc.Creds(credentials.NewTLS(alone.secrets.ServerConfig())), grpc.UnaryInterceptor(other.count))
	peerpb.RegisterPeerServer(server, other)
	c, err := New(Config{NodeID: "a", Peers: serveOn(t, server), SecretFile: secretFile})
	must(t, err)
	t.Cleanup(c.Close)
	node := &fakeNode{key: "a", ids: map[string]string{}}
	c.Bind(routing.Local{
		Volumes: node, Controller: node,
		Locate: func(string, bool) volume.Whereabouts { return volume.Whereabouts{} },
		Spec:   func(req *csi.CreateVolumeRequest) (volume.Spec, error) { return volume.Spec{Name: req.GetName()}, nil },
	})
	return c
}

func TestANodeOfAnotherVersionIsNeitherCalledNorTakenForLost(t *testing.T) {
	for says, protocol := range map[string]uint32{"until it is upgraded": 0, "until this node is upgraded": transport.ProtocolVersion + 1} {
		t.Run(says, func(t *testing.T) {
			t.Parallel()
			ctx, other := t.Context(), &otherRelease{}
			other.protocol.Store(protocol)
			c := beside(t, other)
			// An operator has forgotten it, and now it is back.
			c.ExchangeRosters(&peerpb.Roster{Entries: []*peerpb.RosterEntry{{Key: "b", Standing: int32(roster.Forgotten), Revision: 7}}})

			holds := func() error {
				_, err := peerpb.NewPeerClient(c.Directory.ReachOnce("b")).Holds(ctx, &peerpb.HoldsRequest{})
				return err
			}
			if err := holds(); !transport.IsOtherVersion(err) || !transport.IsUnanswered(err) {
				t.Errorf("a call gave %v", err)
			}
			failures := map[string]error{}
			_, failures["delete there"] = c.Controller().DeleteVolume(ctx, &csi.DeleteVolumeRequest{VolumeId: ident.Join(uuid.NewString(), "b")})
			_, failures["delete of what may have moved there"] = c.Controller().DeleteVolume(ctx, &csi.DeleteVolumeRequest{VolumeId: ident.Join(uuid.NewString(), "a")})
			_, failures["delete of a snapshot"] = c.Controller().DeleteSnapshot(ctx, &csi.DeleteSnapshotRequest{SnapshotId: ident.Join(uuid.NewString(), "b")})
			_, failures["create"] = c.Controller().CreateVolume(ctx, &csi.CreateVolumeRequest{Name: "v"})
			for call, err := range failures {
				if !errors.Is(err, volume.ErrUnavailable) || !strings.Contains(err.Error(), says) {
					t.Errorf("%s gave %v", call, err)
				}
			}
			if _, err := c.Forget(ctx, "b"); !errors.Is(err, volume.ErrPrecondition) {
				t.Errorf("forget gave %v", err)
			}
			if _, silent := c.Holders(ctx); !slices.Equal(silent, []string{"b"}) || c.IsForgotten("b") || other.calls.Load() > 0 {
				t.Errorf("the silent nodes are %q, after %d calls", silent, other.calls.Load())
			}

			other.protocol.Store(transport.ProtocolVersion)
			must(t, holds())
		})
	}
}

func TestACallerOfAnotherVersionGetsARefusalThatIsMarkedAsAnAnswer(t *testing.T) {
	c := beside(t, &otherRelease{})
	server, err := c.NewServer()
	must(t, err)
	conn, err := grpc.NewClient(serveOn(t, server), grpc.WithTransportCredentials(credentials.NewTLS(c.secrets.ClientConfig())), grpc.WithNoProxy())
	must(t, err)
	defer func() { _ = conn.Close() }()
	peer := peerpb.NewPeerClient(conn)
	for _, headers := range [][]string{{"hostpath-csi-node", "a"}, {"hostpath-csi-to", "a", "hostpath-csi-protocol", "999"}} {
		ctx := metadata.AppendToOutgoingContext(t.Context(), headers...)
		if self, err := peer.Identify(ctx, &peerpb.IdentifyRequest{}); err != nil || self.GetProtocol() != transport.ProtocolVersion {
			t.Errorf("%q: it is %v: %v", headers, self, err)
		}
		wantRefusal := func(err error, trailer metadata.MD) {
			if status.Code(err) != codes.Unavailable || !strings.Contains(err.Error(), "is upgraded") || len(trailer.Get("hostpath-csi-answered")) == 0 {
				t.Errorf("%q: got %v with %v", headers, err, trailer)
			}
		}
		var trailer metadata.MD
		_, err := csi.NewControllerClient(conn).CreateVolume(ctx, &csi.CreateVolumeRequest{Name: "v"}, grpc.Trailer(&trailer))
		wantRefusal(err, trailer)
		stream, err := peer.Send(ctx, &peerpb.Source{})
		must(t, err)
		_, err = stream.Recv()
		wantRefusal(err, stream.Trailer())
	}
}
