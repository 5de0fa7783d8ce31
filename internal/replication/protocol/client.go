// Package protocol has the calls between a volume's homes as typed values: the statement that each request and reply
// carries, and the client's side of each call. The package homespb has their form on the wire. It decides nothing.
package protocol

import (
	"context"
	"fmt"
	"io"
	"slices"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/hostpath-csi/hostpath-csi/internal/api/wire"
	"github.com/hostpath-csi/hostpath-csi/internal/cluster/transport"
	"github.com/hostpath-csi/hostpath-csi/internal/replication/homespb"
	"github.com/hostpath-csi/hostpath-csi/internal/replication/ownership"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

const (
	// shortWait is how long a node that may not be needed is waited for.
	shortWait = 2 * time.Second
	// ReplyWait is how long any node may take to reply to a request that copies no data.
	ReplyWait = 30 * time.Second
)

// Dialer is the way to the other nodes.
type Dialer interface {
	// ReachOnce returns a connection to a node's peer port, on which each call makes one attempt.
	ReachOnce(node string) (grpc.ClientConnInterface, error)
}

// Request makes one call of the protocol, with the caller's statement.
type Request func(ctx context.Context, c homespb.HomesClient, from *homespb.Statement) (*homespb.Reply, error)

// The requests that have no arguments.
var (
	Exchange      = plain(homespb.HomesClient.Exchange)
	CheckFit      = plain(homespb.HomesClient.CheckFit)
	KeepCopy      = plain(homespb.HomesClient.KeepCopy)
	NotifyDeleted = plain(homespb.HomesClient.NotifyDeleted)
	HandOver      = plain(homespb.HomesClient.HandOver)
	FailOver      = plain(homespb.HomesClient.FailOver)
)

func plain(method func(homespb.HomesClient, context.Context, *homespb.Statement, ...grpc.CallOption) (*homespb.Reply, error)) Request {
	return func(ctx context.Context, c homespb.HomesClient, from *homespb.Statement) (*homespb.Reply, error) {
		return method(c, ctx, from)
	}
}

// CheckJoin asks whether Join would succeed.
func CheckJoin(disk string) Request {
	return func(ctx context.Context, c homespb.HomesClient, from *homespb.Statement) (*homespb.Reply, error) {
		return c.CheckJoin(ctx, &homespb.JoinRequest{From: from, Disk: disk})
	}
}

// Join has a node become a standby, on a disk or on any.
func Join(disk string) Request {
	return func(ctx context.Context, c homespb.HomesClient, from *homespb.Statement) (*homespb.Reply, error) {
		return c.Join(ctx, &homespb.JoinRequest{From: from, Disk: disk})
	}
}

// CheckArrive asks whether a node could take a volume in one stream.
func CheckArrive(disk string, content volume.Content) Request {
	return func(ctx context.Context, c homespb.HomesClient, from *homespb.Statement) (*homespb.Reply, error) {
		return c.CheckArrive(ctx, &homespb.CheckArriveRequest{From: from, Disk: disk, Content: EncodeContent(content)})
	}
}

// Prune tells a standby which moments the other homes still build on.
func Prune(bases []ownership.Moment) Request {
	return func(ctx context.Context, c homespb.HomesClient, from *homespb.Statement) (*homespb.Reply, error) {
		return c.Prune(ctx, &homespb.PruneRequest{From: from, Bases: EncodeMoments(bases)})
	}
}

// Receive sends a header, and then what write writes. The transport gives such a stream a connection of its own.
func Receive(header *homespb.Shipment, write func(io.Writer) error) Request {
	return func(ctx context.Context, c homespb.HomesClient, from *homespb.Statement) (*homespb.Reply, error) {
		ctx, cancel := context.WithCancel(ctx)
		defer cancel()
		stream, err := c.Receive(ctx)
		if err != nil {
			return nil, err
		}
		header.From = from
		var writeErr error
		sendErr := stream.Send(&homespb.ReceiveRequest{Part: &homespb.ReceiveRequest_Header{Header: header}})
		if sendErr == nil {
			writeErr = wire.WriteFrames(func(frame *wire.Frame) error {
				err := stream.Send(&homespb.ReceiveRequest{Part: &homespb.ReceiveRequest_Frame{Frame: frame}})
				if frame.GetFailure() == nil { // Otherwise write has failed first.
					sendErr = err
				}
				return sendErr
			}, write)
		}
		// If a send has failed, the reply has the cause. If write has, the standby has cleaned up by the time it replies.
		answer, err := stream.CloseAndRecv()
		if writeErr != nil && sendErr == nil {
			return nil, writeErr
		}
		return answer, err
	}
}

type frames = grpc.ServerStreamingClient[wire.Frame]

// Download runs read on a stream from another node.
func Download[Req any](ctx context.Context, peers Dialer, node string, method func(homespb.HomesClient, context.Context, Req, ...grpc.CallOption) (frames, error), req Req, read func(io.Reader) error) error {
	conn, err := peers.ReachOnce(node)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	stream, err := method(homespb.NewHomesClient(conn), ctx, req, grpc.MaxCallRecvMsgSize(wire.MaxFrameBytes))
	if err != nil {
		return err
	}
	return read(wire.ReadFrames(fmt.Sprintf("node %q", node), stream.Recv))
}

// Call sends a statement with a request, and returns the reply without acting on it. It makes one attempt.
func Call(ctx context.Context, peers Dialer, node string, from Statement, req Request) (Reply, error) {
	conn, err := peers.ReachOnce(node)
	if err != nil {
		return Reply{}, err
	}
	m, err := req(ctx, homespb.NewHomesClient(conn), encodeStatement(from))
	if code := status.Code(err); code == codes.DeadlineExceeded || code == codes.Canceled {
		// Any other kind of error would count as the node's refusal, and callers would not try again.
		return Reply{}, transport.NoAnswerForLong("node %q has not answered in time: try again", node)
	}
	if err != nil {
		return Reply{}, err
	}
	if m.GetFailure() != nil {
		return Reply{}, wire.DecodeError(m.GetFailure())
	}
	if home := m.GetStatement().GetHome(); home != nil && home.GetNode() != node {
		return Reply{}, fmt.Errorf("node %q has answered with the record of node %q: give each node its own data directory", node, home.GetNode())
	}
	return decodeReply(from.ID, m)
}

// Collect runs ask for nodes side by side, for a short while. Each node ends up in one of the two results.
func Collect(ctx context.Context, nodes []string, ask func(ctx context.Context, node string) (Reply, error)) (map[string]Reply, map[string]error) {
	ctx, cancel := context.WithTimeout(ctx, shortWait)
	defer cancel()
	replies, failures := map[string]Reply{}, map[string]error{}
	nodes = slices.Compact(slices.Sorted(slices.Values(nodes)))
	answers, errs := transport.Each(nodes, func(node string) (Reply, error) { return ask(ctx, node) })
	for i, node := range nodes {
		if errs[i] == nil {
			replies[node] = answers[i]
		} else {
			failures[node] = errs[i]
		}
	}
	return replies, failures
}
