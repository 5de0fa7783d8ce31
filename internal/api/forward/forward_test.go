package forward

import (
	"bytes"
	"context"
	"io"
	"net"
	"sync/atomic"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"
	"google.golang.org/grpc/test/bufconn"
	"google.golang.org/protobuf/proto"

	"github.com/hostpath-csi/hostpath-csi/internal/api/admin/adminpb"
	"github.com/hostpath-csi/hostpath-csi/internal/api/rpcerror"
	"github.com/hostpath-csi/hostpath-csi/internal/api/wire"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

var content = bytes.Repeat([]byte("several frames "), 100_000)

// node names itself in each answer.
type node struct {
	adminpb.UnimplementedAdminServer
	key string
}

func (n node) Undelete(_ context.Context, req *adminpb.UndeleteRequest) (*adminpb.Volume, error) {
	if req.GetVolumeId() == "absent" {
		return nil, rpcerror.Status(req, volume.NotFound("volume", "absent"))
	}
	return &adminpb.Volume{Node: n.key}, nil
}

func (n node) Export(req *adminpb.ExportRequest, stream grpc.ServerStreamingServer[wire.Frame]) error {
	if req.GetFuzzy() {
		return status.Error(codes.NotFound, n.key)
	}
	return wire.WriteFrames(stream.Send, func(w io.Writer) error {
		_, err := w.Write(append([]byte(n.key), content...))
		return err
	})
}

func (n node) Import(stream adminpb.Admin_ImportServer) error {
	first, err := stream.Recv()
	if err != nil {
		return err
	}
	size, err := io.Copy(io.Discard, wire.ReadFrames("", func() (*wire.Frame, error) {
		next, err := stream.Recv()
		return next.GetFrame(), err
	}))
	if err != nil {
		return err
	}
	return stream.SendAndClose(&adminpb.Volume{Node: n.key, Name: first.GetSpec().GetName(), Bytes: size})
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func start(t *testing.T, key string, opts ...grpc.ServerOption) *grpc.ClientConn {
	listener, server := bufconn.Listen(1<<20), grpc.NewServer(opts...)
	adminpb.RegisterAdminServer(server, node{key: key})
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(server.Stop)
	dial := func(ctx context.Context, _ string) (net.Conn, error) { return listener.DialContext(ctx) }
	conn, err := grpc.NewClient("passthrough:///"+key, grpc.WithContextDialer(dial), grpc.WithTransportCredentials(insecure.NewCredentials()))
	must(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	return conn
}

func TestEveryShapeOfCallIsAnsweredByItsTarget(t *testing.T) {
	for key, onward := range map[string]grpc.ClientConnInterface{"here": nil, "there": start(t, "there")} {
		t.Run(key, func(t *testing.T) {
			target := func(context.Context, proto.Message) (Route, error) { return Route{key, onward}, nil }
			client := adminpb.NewAdminClient(start(t, "here", Service(adminpb.Admin_ServiceDesc.ServiceName, target)...))

			if v, err := client.Undelete(t.Context(), &adminpb.UndeleteRequest{}); v.GetNode() != key {
				t.Errorf("a unary call gave %v: %v", v, err)
			}

			download, err := client.Export(t.Context(), &adminpb.ExportRequest{})
			must(t, err)
			if got, err := io.ReadAll(wire.ReadFrames("", download.Recv)); err != nil || !bytes.Equal(got, append([]byte(key), content...)) {
				t.Errorf("a download gave %d bytes: %v", len(got), err)
			}
			download, err = client.Export(t.Context(), &adminpb.ExportRequest{Fuzzy: true})
			must(t, err)
			if _, err := download.Recv(); status.Code(err) != codes.NotFound || status.Convert(err).Message() != key {
				t.Errorf("a refused download gave %v", err)
			}

			upload, err := client.Import(t.Context())
			must(t, err)
			must(t, upload.Send(&adminpb.ImportRequest{Spec: &adminpb.ImportSpec{Name: "v"}}))
			must(t, wire.WriteFrames(func(frame *wire.Frame) error { return upload.Send(&adminpb.ImportRequest{Frame: frame}) }, func(w io.Writer) error {
				_, err := w.Write(content)
				return err
			}))
			if v, err := upload.CloseAndRecv(); !proto.Equal(v, &adminpb.Volume{Node: key, Name: "v", Bytes: int64(len(content))}) {
				t.Errorf("an upload gave %v: %v", v, err)
			}
		})
	}
}

func TestNotFoundStandsOnlyIfTheVolumeHasNotMovedMeanwhile(t *testing.T) {
	for name, then := range map[string]struct {
		node string
		err  error
		want codes.Code
	}{
		"it has stayed":          {node: "old", want: codes.NotFound},
		"it has been deleted":    {err: volume.NotFound("volume", "absent"), want: codes.NotFound},
		"it has moved":           {node: "new", want: codes.Unavailable},
		"its new node is silent": {err: status.Error(codes.Unavailable, "no answer"), want: codes.Unavailable},
	} {
		for key, onward := range map[string]grpc.ClientConnInterface{"here": nil, "there": start(t, "there")} {
			t.Run(name+"/"+key, func(t *testing.T) {
				var asked atomic.Int32
				target := func(context.Context, proto.Message) (Route, error) {
					if asked.Add(1)%2 == 1 {
						return Route{"old", onward}, nil
					}
					return Route{Node: then.node}, then.err
				}
				client := adminpb.NewAdminClient(start(t, "here", Service(adminpb.Admin_ServiceDesc.ServiceName, target)...))

				if _, err := client.Undelete(t.Context(), &adminpb.UndeleteRequest{VolumeId: "absent"}); status.Code(err) != then.want {
					t.Errorf("a unary call gave %v", err)
				}
				download, err := client.Export(t.Context(), &adminpb.ExportRequest{Fuzzy: true})
				must(t, err)
				if _, err := download.Recv(); status.Code(err) != then.want {
					t.Errorf("a stream gave %v", err)
				}
			})
		}
	}
}

func TestEachRequestOfTheControllersNamesItsOwnMethod(t *testing.T) {
	for _, service := range []grpc.ServiceDesc{csi.Controller_ServiceDesc, csi.GroupController_ServiceDesc} {
		for _, method := range service.Methods {
			want := "/" + service.ServiceName + "/" + method.MethodName
			found, err := lookUp(want)
			must(t, err)
			if got := MethodOf(found.request.New().Interface()); got != want {
				t.Errorf("got %q, want %q", got, want)
			}
		}
	}
}
