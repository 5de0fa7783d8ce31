package admin

import (
	"context"
	"fmt"
	"time"

	"google.golang.org/grpc"

	"github.com/hostpath-csi/hostpath-csi/internal/api/admin/adminpb"
	"github.com/hostpath-csi/hostpath-csi/internal/api/forward"
	"github.com/hostpath-csi/hostpath-csi/internal/api/wire"
	"github.com/hostpath-csi/hostpath-csi/internal/replication"
	"github.com/hostpath-csi/hostpath-csi/internal/replication/protocol"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/internal/volume/ident"
)

type progressStream = grpc.ServerStreamingServer[adminpb.HomesProgress]

// addHomes adds the nodes that keep a volume, if it has ever had another home.
func (l *local) addHomes(v *adminpb.Volume) *adminpb.Volume {
	homes := l.Homes.Health.Homes(v.GetId())
	if homes.Role == "" {
		return v
	}
	v.Node, v.Role, v.Epoch, v.Promotions = l.Engine.NodeKey(), homes.Role, homes.Epoch, homes.Promotions
	v.Leaving = homes.Leaving
	for _, home := range homes.All {
		v.Homes = append(v.Homes, &adminpb.Home{Node: home.Node, Role: string(home.Role), AsOf: milliseconds(home.AsOf), Error: wire.ErrorText(home.Err)})
	}
	return v
}

func milliseconds(t time.Time) int64 {
	if t.IsZero() {
		return 0
	}
	return t.UnixMilli()
}

func tell(stream progressStream, p replication.Progress) {
	progress := &adminpb.HomesProgress{Step: adminpb.HomesProgress_COPYING, Node: p.Node, Bytes: p.Bytes, TotalBytes: p.TotalBytes}
	if p.InUse != nil {
		progress.Step, progress.Finding = adminpb.HomesProgress_WAITING, &adminpb.Finding{What: wire.Text(p.InUse.Error())}
	}
	_ = stream.Send(progress) // A caller who has left ends the context.
}

func (l *local) ChangeHomes(req *adminpb.ChangeHomesRequest, stream progressStream) (err error) {
	ctx := stream.Context()
	change := replication.Change{ID: req.GetVolumeId(), Node: req.GetNode(), Disk: req.GetDisk(), Replaces: req.GetReplaces(), Tell: func(p replication.Progress) { tell(stream, p) }}
	before, _ := l.Engine.Volumes().Get(change.ID)
	done := &adminpb.HomesProgress{Step: adminpb.HomesProgress_DONE, Node: change.Node}
	primary := l.Engine.NodeKey()
	switch req.GetAction() {
	case adminpb.ChangeHomesRequest_SYNC:
		err = l.Replicas.Sync(ctx, change)
	case adminpb.ChangeHomesRequest_ADD_STANDBY:
		done.Node, err = l.Replicas.AddStandby(ctx, change)
	case adminpb.ChangeHomesRequest_REMOVE_STANDBY:
		err = l.Replicas.RemoveStandby(ctx, change)
	case adminpb.ChangeHomesRequest_MOVE:
		done.Node, err = l.Replicas.Move(ctx, change)
		primary = done.GetNode()
	case adminpb.ChangeHomesRequest_VERIFY:
		var found []protocol.Finding
		found, err = l.Replicas.Verify(ctx, change.ID)
		for _, f := range found {
			finding := &adminpb.Finding{Node: f.Node, What: wire.Text(f.What), Repaired: f.IsRepaired}
			_ = stream.Send(&adminpb.HomesProgress{Step: adminpb.HomesProgress_FOUND, Finding: finding}) // As above.
		}
	case adminpb.ChangeHomesRequest_PROMOTE:
		var asOf time.Time
		asOf, err = l.Replicas.Promote(ctx, change.ID)
		done.PromotedAsOf = milliseconds(asOf)
	default:
		return volume.ErrInvalid.Errorf("there is no action %s", req.GetAction())
	}
	l.logChange("ChangeHomes", "", err, "name", before.Name, "id", change.ID, "action", req.GetAction().String(), "node", done.GetNode())
	if err != nil && before.Name != "" {
		return volume.About("volume", before.Name, err)
	} else if err != nil {
		return err
	}
	if done.Volume, err = l.describeOn(ctx, primary, change.ID); err != nil {
		return fmt.Errorf("that is done, but the volume could not be described afterwards: %w", err)
	}
	return stream.Send(done)
}

func checkChange(req *adminpb.ChangeHomesRequest) error {
	needsNode := req.GetAction() == adminpb.ChangeHomesRequest_PROMOTE || req.GetAction() == adminpb.ChangeHomesRequest_REMOVE_STANDBY
	if node := req.GetNode(); (needsNode || node != "") && ident.NodeKey(node) != node {
		return volume.ErrInvalid.Errorf("%.80q is not the key of a node: see \"hostpath-csi node list\"", node)
	}
	if ident.Node(req.GetVolumeId()) == "" {
		return volume.NotFound("volume", req.GetVolumeId())
	}
	return nil
}

// describeOn returns a volume, which may be deleted, as a node lists it. If the node no longer has the volume, the
// result has only the ID and the node.
func (l *local) describeOn(ctx context.Context, node, id string) (*adminpb.Volume, error) {
	conn, err := l.Reach(ctx, node)
	if err != nil {
		return nil, err
	}
	for _, deleted := range []bool{false, true} {
		req := &adminpb.ListRequest{Node: node, Match: id, Status: true, Standbys: true, Deleted: deleted}
		page, err := forward.Call(ctx, conn, adminpb.Admin_ListVolumes_FullMethodName, req, l.ListVolumes)
		if err != nil {
			return nil, err
		}
		if len(page.GetVolumes()) > 0 {
			return page.GetVolumes()[0], nil
		}
	}
	return &adminpb.Volume{Id: id, Node: node}, nil
}
