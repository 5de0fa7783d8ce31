package admin

import (
	"errors"
	"fmt"
	"time"

	"google.golang.org/grpc"

	"github.com/hostpath-csi/hostpath-csi/internal/api/admin/adminpb"
	"github.com/hostpath-csi/hostpath-csi/internal/cluster/transport"
	"github.com/hostpath-csi/hostpath-csi/internal/replication"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/internal/volume/ident"
)

type progressStream = grpc.ServerStreamingServer[adminpb.HomesProgress]

// addHomes tells where a volume is kept, if it has ever had another home.
func (l *local) addHomes(v *adminpb.Volume) *adminpb.Volume {
	homes := l.engine.Health().Homes(v.GetId())
	if homes.Role == "" {
		return v
	}
	v.Node, v.Role, v.Epoch, v.Promotions = l.engine.NodeKey(), homes.Role, homes.Epoch, homes.Promotions
	for _, home := range homes.All {
		v.Homes = append(v.Homes, &adminpb.Home{Node: home.Node, Role: string(home.Role), AsOf: milliseconds(home.AsOf), Error: errorText(home.Err)})
	}
	return v
}

func milliseconds(t time.Time) int64 {
	if t.IsZero() {
		return 0
	}
	return t.UnixMilli()
}

// ChangeHomes ends with a message that names the volume's primary in its place. The socket's service fills in the rest.
func (l *local) ChangeHomes(req *adminpb.ChangeHomesRequest, stream progressStream) (err error) {
	ctx := stream.Context()
	change := replication.Change{ID: req.GetVolumeId(), Node: req.GetNode(), Disk: req.GetDisk(), Replaces: req.GetReplaces(), Tell: func(p replication.Progress) {
		step := adminpb.HomesProgress_COPYING
		if p.Waiting {
			step = adminpb.HomesProgress_WAITING
		}
		_ = stream.Send(&adminpb.HomesProgress{Step: step, Node: p.Node, Bytes: p.Bytes, TotalBytes: p.TotalBytes}) // A caller who has left ends ctx.
	}}
	before, _ := l.engine.Volumes().Get(change.ID)
	done := &adminpb.HomesProgress{Step: adminpb.HomesProgress_DONE, Node: change.Node, Volume: &adminpb.Volume{Node: l.engine.NodeKey()}}
	switch req.GetAction() {
	case adminpb.ChangeHomesRequest_SYNC:
		err = l.replicas.Sync(ctx, change)
	case adminpb.ChangeHomesRequest_ADD_STANDBY:
		done.Node, err = l.replicas.AddStandby(ctx, change)
	case adminpb.ChangeHomesRequest_REMOVE_STANDBY:
		err = l.replicas.RemoveStandby(ctx, change)
	case adminpb.ChangeHomesRequest_MOVE:
		done.Node, err = l.replicas.Move(ctx, change)
		done.Volume.Node = done.GetNode()
	case adminpb.ChangeHomesRequest_PROMOTE:
		var asOf time.Time
		asOf, err = l.replicas.Promote(ctx, change.ID)
		done.PromotedAsOf = milliseconds(asOf)
	default:
		return volume.ErrInvalid.Errorf("this node does not know the action %s: upgrade its driver", req.GetAction())
	}
	if errors.Is(err, volume.ErrNotFound) {
		if before.Name != "" && l.engine.Replicas().Locate(change.ID, true).Presence.HasLeft() {
			err = volume.ErrUnavailable.Errorf("it has just left node %q: try again", l.engine.NodeKey())
		}
	}
	l.logChange("ChangeHomes", "", err, "name", before.Name, "id", change.ID, "action", req.GetAction().String(), "node", done.GetNode())
	if err != nil && before.Name != "" {
		return volume.About("volume", before.Name, err)
	} else if err != nil {
		return err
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

func (s *socket) ChangeHomes(req *adminpb.ChangeHomesRequest, stream progressStream) (err error) {
	ctx, key := stream.Context(), req.GetNode()
	if err := checkChange(req); err != nil {
		return err
	}
	if req.GetAction() != adminpb.ChangeHomesRequest_PROMOTE {
		if key, err = s.cluster.Locate(ctx, req.GetVolumeId()); err != nil {
			return err
		}
	}
	err = relay(s, key, req, progressStream(completing{stream, s, req.GetVolumeId()}), s.local.ChangeHomes, adminpb.AdminClient.ChangeHomes)
	return transport.ExplainUnimplemented(key, err)
}

// completing puts the volume into the last message of a change, as its primary tells it.
type completing struct {
	progressStream
	socket *socket
	id     string
}

func (c completing) Send(progress *adminpb.HomesProgress) error {
	if progress.GetStep() == adminpb.HomesProgress_DONE {
		req := &adminpb.ListRequest{Node: progress.GetVolume().GetNode(), Match: c.id, Status: true, Standbys: true}
		page, err := c.socket.ListVolumes(c.Context(), req)
		if req.Deleted = true; err == nil && len(page.GetVolumes()) == 0 {
			page, err = c.socket.ListVolumes(c.Context(), req)
		}
		if err != nil {
			return fmt.Errorf("that is done, but the volume could not be described afterwards: %w", err)
		}
		if progress.Volume.Id = c.id; len(page.GetVolumes()) > 0 {
			progress.Volume = page.GetVolumes()[0]
		}
	}
	return c.progressStream.Send(progress)
}
