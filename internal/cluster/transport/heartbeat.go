package transport

import (
	"context"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/protobuf/types/known/emptypb"
)

// On a slow link, a stream's data can wait in the buffers for a minute, and whatever else is sent on that connection
// waits behind it, pings included. So a stream gets a connection of its own, on which the server sends a heartbeat. While
// the client sends data, the heartbeat has the other direction to itself. While the server sends data, that data is the
// sign of life, and the client's pings have the other direction to themselves.

// heartbeatMethod names a stream of empty messages from the server. The gate serves it, so no service has it.
const heartbeatMethod = "/hostpath_csi.Transport/Heartbeat"

// startHeartbeat asks the peer for a heartbeat, which lasts until the link is closed. The request must go out before any data.
func (l *link) startHeartbeat(ctx context.Context) error {
	stream, err := l.conn.NewStream(ctx, &grpc.StreamDesc{ServerStreams: true}, heartbeatMethod)
	if err != nil {
		return err
	}
	go func() {
		// The link notes the arrival of bytes, which is all that counts.
		for err := error(nil); err == nil; {
			err = stream.RecvMsg(&emptypb.Empty{})
		}
	}()
	return nil
}

// sendHeartbeats sends a message at each beat, until the caller has gone.
func sendHeartbeats(stream grpc.ServerStream) error {
	for {
		select {
		case <-stream.Context().Done():
			return nil
		case <-time.After(beat):
			if err := stream.SendMsg(&emptypb.Empty{}); err != nil {
				return err
			}
		}
	}
}
