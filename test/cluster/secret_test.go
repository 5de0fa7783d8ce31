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
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/hostpath-csi/hostpath-csi/internal/cluster/peerpb"
	"github.com/hostpath-csi/hostpath-csi/internal/cluster/secret"
	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

func (in *instance) ring() *secret.Ring {
	ring, err := secret.Load(in.secretFile, hclog.NewNullLogger())
	rig.Check(in.t, err)
	return ring
}

func (in *instance) dial(creds credentials.TransportCredentials) *grpc.ClientConn {
	conn, err := grpc.NewClient(in.address, grpc.WithTransportCredentials(creds), grpc.WithNoProxy())
	rig.Check(in.t, err)
	in.t.Cleanup(func() { _ = conn.Close() })
	return conn
}

func identify(t *testing.T, conn *grpc.ClientConn) error {
	return second(peerpb.NewPeerClient(conn).Identify(t.Context(), &peerpb.IdentifyRequest{}))
}

func TestACallerWithoutTheSecretGetsNothing(t *testing.T) {
	f := newFleet(t)
	node, stranger := f.nodes(1)[0], f.prepareGateway()
	v := node.Create(named("v"))
	replace(t, stranger.secretFile, secret.Generate())
	noCertificate := node.ring().ClientConfig()
	noCertificate.Certificates = nil
	for _, creds := range []credentials.TransportCredentials{
		insecure.NewCredentials(),
		credentials.NewTLS(&tls.Config{InsecureSkipVerify: true}),
		credentials.NewTLS(noCertificate),
		credentials.NewTLS(stranger.ring().ClientConfig()),
	} {
		rig.WantError(t, identify(t, node.dial(creds)), codes.Unavailable)
	}
	rig.WantError(t, stranger.start().via(v).Delete(), codes.Unavailable, node.address, "secret")
	rig.Check(t, node.get(v))
}

func TestThePeerPortNeitherMountsNorForwardsTwice(t *testing.T) {
	nodes := newFleet(t).nodes(2)
	v := nodes[0].createOn("n2", named("v"))
	conn := nodes[0].dial(credentials.NewTLS(nodes[0].ring().ClientConfig()))
	for _, meantFor := range []string{"n1", "n2", ""} {
		ctx := metadata.AppendToOutgoingContext(t.Context(), "hostpath-csi-node", meantFor, "hostpath-csi-routed", "1")
		rig.WantError(t, second(csi.NewControllerClient(conn).DeleteVolume(ctx, &csi.DeleteVolumeRequest{VolumeId: v.ID})), codes.Unavailable)
	}
	rig.Check(t, nodes[0].get(v))
	ctx := metadata.AppendToOutgoingContext(t.Context(), "hostpath-csi-node", "n1")
	rig.WantError(t, second(csi.NewNodeClient(conn).NodeGetInfo(ctx, &csi.NodeGetInfoRequest{})), codes.Unimplemented)
}

func TestTheSecretRotatesWithoutARestartOrAFailedCall(t *testing.T) {
	f := newFleet(t)
	nodes := f.nodes(2)
	a, b := nodes[0].createOn("n2", named("a")), nodes[1].createOn("n1", named("b"))
	oldMember := nodes[0].dial(credentials.NewTLS(nodes[0].ring().ClientConfig()))
	rig.Check(t, identify(t, oldMember))
	out, err := nodes[0].Command("secret").Output()
	rig.Check(t, err)
	fresh, changes := strings.TrimSpace(string(out)), 0

	for _, lines := range [][]string{{f.secret + "\r", fresh + "\r\n"}, {fresh}} {
		changes++
		for _, node := range nodes {
			replace(t, node.secretFile, lines...)
			sandbox.Await(t, "the change is noticed", func() bool {
				noticed := strings.Count(node.Log(), "peer secrets changed") == changes
				rig.Check(t, nodes[0].get(a))
				rig.Check(t, nodes[1].get(b))
				return noticed
			})
		}
	}
	if err := identify(t, oldMember); status.Code(err) != codes.Unauthenticated {
		t.Fatalf("an open connection with the old secret got %v", err)
	}
}
