// Package admin serves what the command line needs and CSI lacks: names and details, archives and backups.
package admin

import (
	"context"
	"strings"

	"github.com/hashicorp/go-hclog"

	"github.com/hostpath-csi/hostpath-csi/internal/admin/adminpb"
	"github.com/hostpath-csi/hostpath-csi/pkg/hostvol"
)

const pageSize = 400

// local answers for this node alone.
type local struct {
	adminpb.UnimplementedAdminServer
	volumes *hostvol.Manager // nil on a gateway
	log     hclog.Logger
}

// ForPeers returns the service for the peer port. It forwards nothing, unmounts nothing and gives no backup.
func ForPeers(volumes *hostvol.Manager, log hclog.Logger) adminpb.AdminServer {
	return &local{volumes: volumes, log: log}
}

// checkNode refuses a call for another node, which arrives here only if there are no peers.
func (l *local) checkNode(key string) error {
	if key != "" && key != l.volumes.NodeKey() {
		return hostvol.ErrUnavailable.Errorf("node %q cannot be reached: this is node %q, and it has no --peers", key, l.volumes.NodeKey())
	}
	return nil
}

func (l *local) GetInventory(_ context.Context, req *adminpb.GetInventoryRequest) (*adminpb.Inventory, error) {
	if l.volumes == nil {
		return &adminpb.Inventory{}, nil
	}
	if err := l.checkNode(req.GetNode()); err != nil {
		return nil, err
	}
	inventory := &adminpb.Inventory{Key: l.volumes.NodeKey(), Replaying: int64(l.volumes.Replaying())}
	if req.GetStrays() {
		inventory.Strays, inventory.Leftovers = wireTexts(l.volumes.Strays()), DescribeLeftovers(l.volumes.Leftovers())
		if problem := l.volumes.StateProblem(); problem != nil {
			inventory.StateProblem = describeProblems([]hostvol.Problem{*problem})[0]
		}
	}
	if req.GetCount() {
		inventory.Volumes = int64(len(l.volumes.List("", 0)))
	}
	return inventory, nil
}

func (l *local) Accept(ctx context.Context, req *adminpb.AcceptRequest) (*adminpb.AcceptResponse, error) {
	accept := l.volumes.Accept
	if req.GetBlock() {
		accept = l.volumes.AcceptAsBlock
	}
	err := accept(ctx, req.GetVolumeId())
	l.logChange("Accept", req.GetVolumeId(), err)
	return &adminpb.AcceptResponse{}, err
}

func (l *local) Forget(ctx context.Context, req *adminpb.ForgetRequest) (*adminpb.ForgetResponse, error) {
	volume, _ := l.volumes.Get(req.GetVolumeId()) // A leftover is no volume, and has no name.
	err := l.volumes.Forget(ctx, req.GetVolumeId())
	l.logChange("Forget", "", err, "name", volume.Name, "id", req.GetVolumeId())
	return &adminpb.ForgetResponse{}, err
}

func (l *local) logChange(method, id string, err error, fields ...any) {
	if volume, err := l.volumes.Get(id); err == nil {
		if volume.Claim != "" {
			fields = append([]any{"claim", volume.Claim}, fields...)
		}
		fields = append([]any{"name", volume.Name, "id", id}, fields...)
	}
	if err != nil {
		l.log.Warn(method+" failed", append(fields, "error", err)...)
	} else {
		l.log.Info(method, fields...)
	}
}

// wireText mends what protobuf would refuse to encode: paths and plugins' output are any bytes.
func wireText(text string) string { return strings.ToValidUTF8(text, "\uFFFD") }

func wireTexts(texts []string) []string {
	mended := make([]string, len(texts))
	for i, text := range texts {
		mended[i] = wireText(text)
	}
	return mended
}
