package admin

import (
	"context"
	"sync"
	"time"

	"github.com/hashicorp/go-hclog"

	"github.com/hostpath-csi/hostpath-csi/internal/api/admin/adminpb"
	"github.com/hostpath-csi/hostpath-csi/internal/api/operatorpb"
	"github.com/hostpath-csi/hostpath-csi/internal/engine/live"
	"github.com/hostpath-csi/hostpath-csi/internal/replication/fencing"
	"github.com/hostpath-csi/hostpath-csi/internal/replication/lease"
)

// Operated is the service that the operator calls.
type Operated struct {
	operatorpb.UnimplementedDriverServer
	local     local
	stopping  context.Context
	forgotten func() []string

	mu       sync.Mutex
	watches  map[*watch]bool
	findings []*adminpb.OperatorFinding
}

// ForOperator returns the service. Its watches end with ctx. forgotten lists the nodes that are gone for good.
func ForOperator(ctx context.Context, n Node, forgotten func() []string, log hclog.Logger) *Operated {
	o := &Operated{local: local{Node: n, log: log}, stopping: ctx, forgotten: forgotten, watches: map[*watch]bool{}}
	n.Engine.Handle().Volumes.Subscribe(func(v *live.Volume, _ live.Event) {
		o.mu.Lock()
		defer o.mu.Unlock()
		for w := range o.watches {
			w.looks.RunNow(v.WholeID())
		}
	})
	return o
}

// describe returns what the node knows of the operator, or nil if it expects none.
func (o *Operated) describe() *adminpb.Operator {
	leases := o.local.Replicas.Leases()
	silence, isHeard := leases.OperatorSilence()
	if isHeard && silence < lease.Length {
		o.mu.Lock()
		defer o.mu.Unlock()
		return &adminpb.Operator{Present: true, Findings: o.findings}
	}
	if leases.IsOperatorExpected() {
		return &adminpb.Operator{}
	}
	return nil
}

func decodeStamp(m *operatorpb.Stamp) fencing.Stamp {
	return fencing.Stamp{Run: m.GetRun(), At: time.Duration(m.GetNanoseconds())}
}

func (o *Operated) FailOver(ctx context.Context, req *operatorpb.FailOverRequest) (*operatorpb.Done, error) {
	return &operatorpb.Done{}, o.local.Replicas.FailOver(ctx, req.GetVolumeId(), req.GetPromotions(), req.GetEpoch(), decodeStamp(req.GetRevoked()))
}

func (o *Operated) TakeOver(ctx context.Context, req *operatorpb.TakeOverRequest) (*operatorpb.Done, error) {
	return &operatorpb.Done{}, o.local.Replicas.TakeOver(ctx, req.GetVolumeId())
}

func (o *Operated) SetClaim(ctx context.Context, req *operatorpb.SetClaimRequest) (*operatorpb.Done, error) {
	return &operatorpb.Done{}, o.local.Engine.Owners().Adopt(ctx, req.GetVolumeId(), "", req.GetClaim())
}
