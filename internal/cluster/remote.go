package cluster

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"io"

	"google.golang.org/grpc"

	"github.com/hostpath-csi/hostpath-csi/internal/cluster/peerpb"
	"github.com/hostpath-csi/hostpath-csi/internal/ident"
	"github.com/hostpath-csi/hostpath-csi/pkg/hostvol"
)

// remote reads volumes and snapshots from other nodes.
type remote struct{ *Cluster }

func sourceID(source hostvol.Source) string { return cmp.Or(source.Snapshot, source.Volume) }

func encodeSource(source hostvol.Source) *peerpb.Source {
	return &peerpb.Source{Snapshot: source.Snapshot, Volume: source.Volume}
}

func decodeSource(source *peerpb.Source) hostvol.Source {
	return hostvol.Source{Snapshot: source.GetSnapshot(), Volume: source.GetVolume()}
}

func (r remote) owner(source hostvol.Source) (client peerpb.PeerClient, key string, err error) {
	_, key, ok := ident.Split(sourceID(source))
	if !ok || r.isLocal(key) {
		return nil, "", hostvol.ErrNotFound.Errorf("the source %q does not exist: give the ID of a volume or snapshot, not its name", sourceID(source))
	}
	return peerpb.NewPeerClient(nodeConn{r.directory, key}), key, nil
}

func (r remote) Describe(ctx context.Context, source hostvol.Source) (content hostvol.Content, err error) {
	client, key, err := r.owner(source)
	if err != nil {
		return content, err
	}
	resp, err := client.Describe(ctx, encodeSource(source))
	if err := cmp.Or(err, decodeError(resp.GetFailure())); err != nil {
		return content, err
	}
	if err := json.Unmarshal(resp.GetContent(), &content); err != nil {
		return content, fmt.Errorf("read node %q's description of %s: %w", key, sourceID(source), err)
	}
	if content.Bytes < 0 || content.FilesystemBytes < 0 {
		return content, fmt.Errorf("node %q gives %s a negative size", key, sourceID(source))
	}
	return content, nil
}

func (r remote) Open(ctx context.Context, source hostvol.Source) (io.ReadCloser, error) {
	client, key, err := r.owner(source)
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithCancel(ctx)
	stream, err := client.Send(ctx, encodeSource(source), grpc.MaxCallRecvMsgSize(maxFrameBytes))
	if err != nil {
		cancel()
		return nil, err
	}
	return &frameReader{node: key, receive: stream.Recv, stop: cancel}, nil
}
