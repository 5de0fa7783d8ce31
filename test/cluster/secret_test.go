package cluster_test

import (
	"crypto/tls"
	"strings"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/hashicorp/go-hclog"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"

	"github.com/hostpath-csi/hostpath-csi/internal/cluster/peerpb"
	"github.com/hostpath-csi/hostpath-csi/internal/cluster/secret"
	"github.com/hostpath-csi/hostpath-csi/internal/cluster/transport"
	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

func ringOf(t *testing.T, in *rig.Node) *secret.Ring {
	ring, err := secret.Load(in.SecretFile, hclog.NewNullLogger())
	rig.Check(t, err)
	return ring
}

func dial(t *testing.T, in *rig.Node, creds credentials.TransportCredentials) *grpc.ClientConn {
	conn, err := grpc.NewClient(in.Address, grpc.WithTransportCredentials(creds), grpc.WithNoProxy())
	rig.Check(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	return conn
}

func identify(t *testing.T, conn *grpc.ClientConn) error {
	return second(peerpb.NewPeerClient(conn).Identify(t.Context(), &peerpb.IdentifyRequest{}))
}

func TestACallerWithoutTheSecretGetsNothing(t *testing.T) {
	f := newFleet(t)
	node, stranger := f.StartIdle(1)[0], f.PrepareGateway()
	v := node.Create(named("v"))
	rig.Replace(t, stranger.SecretFile, secret.Generate())
	noCertificate := ringOf(t, node).ClientConfig()
	noCertificate.Certificates = nil
	for _, creds := range []credentials.TransportCredentials{
		insecure.NewCredentials(),
		credentials.NewTLS(&tls.Config{InsecureSkipVerify: true}),
		credentials.NewTLS(noCertificate),
		credentials.NewTLS(ringOf(t, stranger).ClientConfig()),
	} {
		rig.WantError(t, identify(t, dial(t, node, creds)), codes.Unavailable)
	}
	rig.WantError(t, v.On(stranger.Start()).Delete(), codes.Unavailable, node.Address, "secret")
	rig.Check(t, get(node, v))
}

func TestThePeerPortNeitherMountsNorForwardsTwice(t *testing.T) {
	nodes := newFleet(t).StartIdle(2)
	v := nodes[0].CreateOn(named("v"), "n2")
	conn := dial(t, nodes[0], credentials.NewTLS(ringOf(t, nodes[0]).ClientConfig()))
	for _, meantFor := range []string{"n1", "n2", ""} {
		ctx := transport.AddressTo(t.Context(), meantFor)
		rig.WantError(t, second(csi.NewControllerClient(conn).DeleteVolume(ctx, &csi.DeleteVolumeRequest{VolumeId: v.ID})), codes.Unavailable)
	}
	rig.Check(t, get(nodes[0], v))
	ctx := transport.AddressTo(t.Context(), "n1")
	rig.WantError(t, second(csi.NewNodeClient(conn).NodeGetInfo(ctx, &csi.NodeGetInfoRequest{})), codes.Unimplemented)
}

func TestTheSecretRotatesWithoutARestartOrAFailedCall(t *testing.T) {
	f := newFleet(t)
	nodes := f.StartIdle(2)
	a, b := nodes[0].CreateOn(named("a"), "n2"), nodes[1].CreateOn(named("b"), "n1")
	oldMember := dial(t, nodes[0], credentials.NewTLS(ringOf(t, nodes[0]).ClientConfig()))
	rig.Check(t, identify(t, oldMember))
	out, err := nodes[0].Command("secret").Output()
	rig.Check(t, err)
	fresh, changes := strings.TrimSpace(string(out)), 0

	for _, lines := range [][]string{{f.Secret + "\r", fresh + "\r\n"}, {fresh}} {
		changes++
		for _, node := range nodes {
			rig.Replace(t, node.SecretFile, lines...)
			sandbox.Await(t, "the change is noticed", func() bool {
				noticed := strings.Count(node.Log(), "peer secrets changed") == changes
				rig.Check(t, get(nodes[0], a))
				rig.Check(t, get(nodes[1], b))
				return noticed
			})
		}
	}
	if err := identify(t, oldMember); status.Code(err) != codes.Unauthenticated {
		t.Fatalf("an open connection with the old secret got %v", err)
	}
}
