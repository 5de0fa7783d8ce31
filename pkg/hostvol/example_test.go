package hostvol_test

import (
	"context"
	"fmt"
	"net"
	"os"
	"path/filepath"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"

	"github.com/hostpath-csi/hostpath-csi/pkg/controller"
	"github.com/hostpath-csi/hostpath-csi/pkg/hostvol"
	"github.com/hostpath-csi/hostpath-csi/pkg/identity"
	"github.com/hostpath-csi/hostpath-csi/pkg/node"
)

// scratch is a plugin whose volumes are directories that are named after their IDs.
type scratch struct{}

func (scratch) Fingerprint(context.Context) (string, error) { return "1.0.0", nil }

func (scratch) Create(_ context.Context, req hostvol.Request) (hostvol.Answer, error) {
	answer := hostvol.Answer{Path: filepath.Join(req.VolumesDir, req.ID)}
	if !req.First {
		// This is a replay or an expansion. Data that has gone missing must not be replaced by an empty directory.
		_, err := os.Stat(answer.Path)
		return answer, err
	}
	return answer, os.MkdirAll(answer.Path, 0o700)
}

func (scratch) Delete(_ context.Context, req hostvol.Request) error {
	return os.RemoveAll(filepath.Join(req.VolumesDir, req.ID))
}

// A whole CSI driver with a plugin of its own, and a client that uses it.
func Example() {
	ctx := context.Background()
	dir := must(os.MkdirTemp("", "driver"))
	defer func() { _ = os.RemoveAll(dir) }()

	volumes := must(hostvol.Open(hostvol.Config{
		Layout:   hostvol.Layout{NodeID: "node-1", DataDir: dir},
		Builtins: map[string]hostvol.Plugin{"scratch": scratch{}},
	}))
	defer func() { _ = volumes.Close(ctx) }()
	volumes.Start()

	server := grpc.NewServer()
	csi.RegisterIdentityServer(server, identity.New("scratch.example.org", "1.0.0"))
	csi.RegisterControllerServer(server, controller.New(volumes))
	csi.RegisterNodeServer(server, node.New("node-1", volumes))
	socket := must(net.Listen("unix", filepath.Join(dir, "csi.sock")))
	go func() { _ = server.Serve(socket) }()
	defer server.Stop()

	conn := must(grpc.NewClient("unix://"+socket.Addr().String(), grpc.WithTransportCredentials(insecure.NewCredentials())))
	defer func() { _ = conn.Close() }()
	client := csi.NewControllerClient(conn)
	made := must(client.CreateVolume(ctx, &csi.CreateVolumeRequest{
		Name: "notes", Parameters: map[string]string{"plugin": "scratch"},
		VolumeCapabilities: []*csi.VolumeCapability{{
			AccessType: &csi.VolumeCapability_Mount{Mount: &csi.VolumeCapability_MountVolume{}},
			AccessMode: &csi.VolumeCapability_AccessMode{Mode: csi.VolumeCapability_AccessMode_SINGLE_NODE_WRITER},
		}},
	})).GetVolume()
	fmt.Println("made", made.GetCapacityBytes(), "bytes with", must(volumes.Get(made.GetVolumeId())).Plugin)

	must(client.DeleteVolume(ctx, &csi.DeleteVolumeRequest{VolumeId: made.GetVolumeId()}))
	_, err := client.ControllerGetVolume(ctx, &csi.ControllerGetVolumeRequest{VolumeId: made.GetVolumeId()})
	fmt.Println("after the delete:", status.Code(err))

	// Output:
	// made 1073741824 bytes with scratch
	// after the delete: NotFound
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}
