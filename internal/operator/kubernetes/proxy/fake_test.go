package proxy

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"path"
	"path/filepath"
	"sync"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/hashicorp/go-hclog"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes/fake"
	"k8s.io/client-go/tools/record"

	"github.com/hostpath-csi/hostpath-csi/internal/api/admin/adminpb"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/homes"
	"github.com/hostpath-csi/hostpath-csi/internal/operator/kubernetes/restorable"
	"github.com/hostpath-csi/hostpath-csi/internal/volume/ident"
)

const gib = 1 << 30

// world is a gateway of the nodes n1 and n2, an API server, and a proxy between them.
type world struct {
	*testing.T
	api    *fake.Clientset
	events *record.FakeRecorder
	dir    string
	conn   *grpc.ClientConn
	stop   func()

	mu         sync.Mutex
	volumes    []*adminpb.Volume
	backups    []*adminpb.VolumeBackup
	repository error
	isDamaged  bool
	silent     string
	modified   map[string]string
	calls      int
	// after may replace the answer to a call that has had its effect.
	after func(method string) error
}

func newWorld(t *testing.T) *world {
	dir, err := os.MkdirTemp("", "proxy") // A test's own directory may be too long for a socket.
	if err != nil {
		t.Fatal(err)
	}
	w := &world{T: t, api: fake.NewSimpleClientset(), events: record.NewFakeRecorder(100), dir: dir, stop: func() {}}
	server := grpc.NewServer(grpc.UnaryInterceptor(func(ctx context.Context, req any, info *grpc.UnaryServerInfo, next grpc.UnaryHandler) (any, error) {
		w.mu.Lock()
		defer w.mu.Unlock()
		resp, err := next(ctx, req)
		if w.calls++; w.after != nil {
			if err := w.after(path.Base(info.FullMethod)); err != nil {
				return nil, err
			}
		}
		return resp, err
	}))
	csi.RegisterControllerServer(server, controller{w: w})
	adminpb.RegisterAdminServer(server, admin{w: w})
	listener, err := net.Listen("unix", filepath.Join(dir, "gateway"))
	w.check(err)
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(func() {
		w.stop()
		server.Stop()
		w.check(os.RemoveAll(dir))
	})
	w.restart()
	return w
}

func (w *world) check(err error) {
	w.Helper()
	if err != nil {
		w.Fatal(err)
	}
}

// restart starts a proxy that remembers nothing.
func (w *world) restart() {
	w.stop()
	p := &proxy{namespace: "system", release: "r", driverName: "d", client: w.api, events: w.events, log: hclog.NewNullLogger()}
	listener, err := net.Listen("unix", filepath.Join(w.dir, "proxy"))
	w.check(err)
	server := p.newServer(w.dial("gateway"))
	go func() { _ = server.Serve(listener) }()
	w.conn = w.dial("proxy")
	w.stop = func() {
		server.Stop()
		_ = listener.Close() // The server has closed it, unless it had not begun to serve.
	}
}

func (w *world) dial(socket string) *grpc.ClientConn {
	conn, err := grpc.NewClient("unix:"+filepath.Join(w.dir, socket), grpc.WithTransportCredentials(insecure.NewCredentials()))
	w.check(err)
	w.Cleanup(func() { _ = conn.Close() })
	return conn
}

// claim makes the claim a/data, and returns the provisioner's request for it on n1.
func (w *world) claim(restore string) *csi.CreateVolumeRequest {
	claim := &corev1.PersistentVolumeClaim{ObjectMeta: metav1.ObjectMeta{Namespace: "a", Name: "data", UID: "uid"}}
	if restore != "" {
		claim.Annotations = map[string]string{restorable.Annotation: restore}
	}
	w.check(w.api.Tracker().Add(claim))
	return &csi.CreateVolumeRequest{
		Name: "pvc-uid", CapacityRange: &csi.CapacityRange{RequiredBytes: 2 * gib},
		Parameters:                map[string]string{claimNamespaceKey: "a", claimNameKey: "data"},
		VolumeCapabilities:        []*csi.VolumeCapability{{AccessType: &csi.VolumeCapability_Mount{Mount: &csi.VolumeCapability_MountVolume{}}}},
		AccessibilityRequirements: on("n1"),
	}
}

func on(node string) *csi.TopologyRequirement {
	return &csi.TopologyRequirement{Requisite: []*csi.Topology{{Segments: map[string]string{ident.TopologyKey: node}}}}
}

func (w *world) create(req *csi.CreateVolumeRequest) (*csi.Volume, error) {
	resp, err := csi.NewControllerClient(w.conn).CreateVolume(w.Context(), req)
	return resp.GetVolume(), err
}

func (w *world) keep(id, claim string) *adminpb.Volume {
	v := &adminpb.Volume{Id: id, Name: "pvc-earlier", Claim: claim, Plugin: "image", Bytes: gib, Created: 1000, Deleted: 2000}
	w.volumes = append(w.volumes, v)
	return v
}

func (w *world) backUp(id, claim string) {
	w.backups = append(w.backups, &adminpb.VolumeBackup{Id: id, VolumeId: "old@n2", VolumeClaim: claim, Bytes: gib, Created: 1500e3})
}

func (w *world) find(id string) *adminpb.Volume {
	for _, v := range w.volumes {
		if v.GetId() == id {
			return v
		}
	}
	return nil
}

func (w *world) live() (all []*adminpb.Volume) {
	for _, v := range w.volumes {
		if v.GetDeleted() == 0 {
			all = append(all, v)
		}
	}
	return all
}

func describe(v *adminpb.Volume) *csi.Volume {
	described := &csi.Volume{VolumeId: v.GetId(), CapacityBytes: v.GetBytes()}
	for _, home := range homes.Of(v) {
		described.AccessibleTopology = append(described.AccessibleTopology, on(home.GetNode()).GetRequisite()...)
	}
	return described
}

type controller struct {
	csi.UnimplementedControllerServer
	w *world
}

// CreateVolume looks for the name only on the requisite node, as the driver does.
func (c controller) CreateVolume(_ context.Context, req *csi.CreateVolumeRequest) (*csi.CreateVolumeResponse, error) {
	node, source := req.GetAccessibilityRequirements().GetRequisite()[0].GetSegments()[ident.TopologyKey], req.GetVolumeContentSource().GetSnapshot().GetSnapshotId()
	for _, v := range c.w.live() {
		if v.GetName() == req.GetName() && homes.Primary(v) == node {
			if v.GetSource() != source || v.GetBytes() < req.GetCapacityRange().GetRequiredBytes() {
				return nil, status.Error(codes.AlreadyExists, "it differs")
			}
			return &csi.CreateVolumeResponse{Volume: describe(v)}, nil
		}
	}
	v := &adminpb.Volume{Id: fmt.Sprintf("new%d@%s", len(c.w.volumes), node), Name: req.GetName(), Claim: "a/data", Source: source, Bytes: req.GetCapacityRange().GetRequiredBytes()}
	if req.GetParameters()["standbys"] != "" {
		v.Homes = []*adminpb.Home{{Node: "n1"}, {Node: "n2"}}
	}
	c.w.volumes = append(c.w.volumes, v)
	return &csi.CreateVolumeResponse{Volume: describe(v)}, nil
}

func (c controller) ControllerExpandVolume(_ context.Context, req *csi.ControllerExpandVolumeRequest) (*csi.ControllerExpandVolumeResponse, error) {
	c.w.find(req.GetVolumeId()).Bytes = req.GetCapacityRange().GetRequiredBytes()
	return &csi.ControllerExpandVolumeResponse{}, nil
}

func (c controller) ControllerModifyVolume(_ context.Context, req *csi.ControllerModifyVolumeRequest) (*csi.ControllerModifyVolumeResponse, error) {
	c.w.modified = req.GetMutableParameters()
	return &csi.ControllerModifyVolumeResponse{}, nil
}

func (c controller) ControllerGetVolume(_ context.Context, req *csi.ControllerGetVolumeRequest) (*csi.ControllerGetVolumeResponse, error) {
	return &csi.ControllerGetVolumeResponse{Volume: describe(c.w.find(req.GetVolumeId()))}, nil
}

type admin struct {
	adminpb.UnimplementedAdminServer
	w *world
}

func (a admin) ListNodes(context.Context, *adminpb.ListNodesRequest) (*adminpb.ListNodesResponse, error) {
	return &adminpb.ListNodesResponse{Nodes: []*adminpb.Node{{Key: "n1"}, {Key: "n2", Error: a.w.silent}}}, nil
}

// ListVolumes gives pages of one volume.
func (a admin) ListVolumes(_ context.Context, req *adminpb.ListRequest) (*adminpb.ListVolumesResponse, error) {
	page := new(adminpb.ListVolumesResponse)
	for _, v := range a.w.volumes {
		if homes.Reporter(v) == req.GetNode() && (v.GetDeleted() != 0) == req.GetDeleted() && v.GetId() > req.GetAfter() && (page.Next == "" || v.GetId() < page.Next) {
			page.Volumes, page.Next = []*adminpb.Volume{v}, v.GetId()
		}
	}
	return page, nil
}

func (a admin) Undelete(_ context.Context, req *adminpb.UndeleteRequest) (*adminpb.Volume, error) {
	v := a.w.find(req.GetVolumeId())
	v.Name, v.Deleted = req.GetName(), 0
	return v, nil
}

func (a admin) ListBackups(req *adminpb.ListBackupsRequest, stream grpc.ServerStreamingServer[adminpb.VolumeBackup]) error {
	if a.w.isDamaged && req.GetWhole() {
		return errors.New("a secret snapshot is damaged")
	}
	for _, b := range a.w.backups {
		if err := stream.Send(b); err != nil {
			return err
		}
	}
	return a.w.repository
}
