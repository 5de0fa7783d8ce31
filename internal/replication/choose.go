package replication

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/hostpath-csi/hostpath-csi/internal/cluster/transport"
	"github.com/hostpath-csi/hostpath-csi/internal/replication/protocol"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/internal/volume/ident"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// candidates returns the nodes to try for another home, in order: the one that is named, or else those of the parameter
// standby-nodes, or else those of this node's pool. needed is how many homes are to be added.
func (p *primary) candidates(ctx context.Context, rec *state.Volume, named string, needed int) []string {
	if named != "" {
		return []string{named}
	}
	nodes := volume.ReplicationOf(rec).Nodes
	if len(nodes) == 0 {
		nodes = p.replica.service.peers.PoolNodes(ctx, needed, rec.Replica.View.HasHome)
	}
	return ident.Rendezvous(slices.DeleteFunc(nodes, rec.Replica.View.HasHome), rec.Name)
}

// choose returns the first of some nodes that can keep a volume. With orWhole, it falls back on a move as one
// stream, which needs no instant snapshots on either node; whole then says so.
func (p *primary) choose(ctx context.Context, rec *state.Volume, nodes []string, disk string, orWhole bool) (node string, whole bool, _ error) {
	notInstant := p.store.Health.CheckInstant(rec)
	if notInstant != nil && !orWhole {
		return "", false, notInstant
	}
	refusals := make([]error, len(nodes))
	for _, whole := range []bool{false, true} {
		if whole && !orWhole || !whole && notInstant != nil {
			continue
		}
		check := protocol.CheckJoin(disk)
		if whole {
			content, err := p.store.Contents.Describe(volume.Source{Volume: p.id})
			if err != nil {
				return "", false, err
			}
			check = protocol.CheckArrive(disk, content)
		}
		for i, node := range nodes {
			if refusals[i] = p.askCandidate(ctx, node, check); refusals[i] == nil {
				return node, whole, nil
			}
		}
	}
	return "", false, noNode(nodes, refusals)
}

func (p *primary) askCandidate(ctx context.Context, node string, check protocol.Request) error {
	ctx, cancel := context.WithTimeout(ctx, protocol.ReplyWait)
	defer cancel()
	return transport.Retry(ctx, func() error {
		_, err := p.replica.ask(ctx, node, check)
		return err
	})
}

// noNode sums up why none of some nodes takes a volume. That counts as a lack of room, unless one may yet answer.
func noNode(nodes []string, refusals []error) error {
	if len(nodes) == 0 {
		return volume.ErrNoRoom.Errorf("no other node is there to keep it: add one to the node pool or to the parameter %s, and see that \"hostpath-csi node list\" shows it", volume.StandbyNodesKey)
	}
	kind, reasons := volume.ErrNoRoom, make([]string, len(nodes))
	for i, node := range nodes {
		reasons[i] = fmt.Sprintf("on %s: %s", node, transport.Message(refusals[i]))
		if errors.Is(refusals[i], volume.ErrUnavailable) || errors.Is(refusals[i], volume.ErrPending) {
			kind = volume.ErrUnavailable
		}
	}
	return kind.Errorf("no other node can keep it: %s", transport.JoinFew(reasons, "; "))
}
