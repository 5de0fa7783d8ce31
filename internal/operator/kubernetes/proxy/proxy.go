// Package proxy stands between Kubernetes' sidecars and the gateway. It adds to their CSI calls what takes a look at the
// API server, for which the driver has no token:
//
//   - A claim can ask to start from a kept volume or a backup.
//   - A VolumeAttributesClass resets the mutable parameters that it leaves out, but only when the claim changes to it.
//   - While the operator runs, a new volume with standbys is tied to a node label and not to the names of nodes.
//
// Every other call passes unchanged.
package proxy

import (
	"context"
	"sync"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/hashicorp/go-hclog"
	"google.golang.org/grpc"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/record"
	"k8s.io/utils/ptr"

	"github.com/hostpath-csi/hostpath-csi/internal/api/admin/adminpb"
	"github.com/hostpath-csi/hostpath-csi/internal/api/forward"
	"github.com/hostpath-csi/hostpath-csi/internal/operator/kubernetes/names"
)

// leaseAge is how recently the operator must have renewed its Lease to count as running.
const leaseAge = 30 * time.Second

type proxy struct {
	namespace, release, driverName string

	client     kubernetes.Interface
	events     record.EventRecorder
	log        hclog.Logger
	controller csi.ControllerClient
	admin      adminpb.AdminClient

	// restoring has the backup's ID for each volume name whose restore may be under way. No list shows such a volume yet.
	restoring sync.Map
}

// newServer returns a server of the CSI services that the sidecars use. It does not offer the gateway's Admin service.
func (p *proxy) newServer(gateway grpc.ClientConnInterface) *grpc.Server {
	p.controller, p.admin = csi.NewControllerClient(gateway), adminpb.NewAdminClient(gateway)
	server := grpc.NewServer(grpc.UnaryInterceptor(func(ctx context.Context, req any, info *grpc.UnaryServerInfo, _ grpc.UnaryHandler) (any, error) {
		switch req := req.(type) {
		case *csi.CreateVolumeRequest:
			resp, err := p.create(ctx, req)
			if v := resp.GetVolume(); len(v.GetAccessibleTopology()) > 1 && p.operatorRuns(ctx) {
				v.AccessibleTopology = []*csi.Topology{{Segments: map[string]string{names.HomeLabel(v.GetVolumeId()): names.HomeValue}}}
			}
			return resp, err
		case *csi.ControllerModifyVolumeRequest:
			return p.modify(ctx, req)
		}
		return forward.Call[any, any](ctx, gateway, info.FullMethod, req, nil)
	}))
	// These only tell gRPC how to decode the requests. The interceptor answers all of them.
	csi.RegisterIdentityServer(server, csi.UnimplementedIdentityServer{})
	csi.RegisterControllerServer(server, csi.UnimplementedControllerServer{})
	csi.RegisterGroupControllerServer(server, csi.UnimplementedGroupControllerServer{})
	return server
}

// operatorRuns reports whether someone is there to label a volume's nodes. In doubt it is false, which is always safe.
func (p *proxy) operatorRuns(ctx context.Context) bool {
	ctx, cancel := context.WithTimeout(ctx, 5*time.Second)
	defer cancel()
	lease, err := p.client.CoordinationV1().Leases(p.namespace).Get(ctx, names.Lease(p.release), metav1.GetOptions{})
	return err == nil && ptr.Deref(lease.Spec.HolderIdentity, "") != "" && lease.Spec.RenewTime != nil && time.Since(lease.Spec.RenewTime.Time).Abs() < leaseAge
}
