// Package placement chooses the node for a new volume, and keeps names unique across nodes as far as they answer.
package placement

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"

	"github.com/hostpath-csi/hostpath-csi/internal/api/rpcerror"
	"github.com/hostpath-csi/hostpath-csi/internal/cluster/membership"
	"github.com/hostpath-csi/hostpath-csi/internal/cluster/peerpb"
	"github.com/hostpath-csi/hostpath-csi/internal/cluster/transport"
	"github.com/hostpath-csi/hostpath-csi/internal/support/keylock"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/internal/volume/ident"
)

// Nodes is how a Placer asks the nodes, its own included, each by its key.
type Nodes interface {
	// Every returns the keys of all nodes, or an error if one does not answer.
	Every(ctx context.Context) ([]string, error)
	// Responsive returns the keys of the nodes that answer within a short wait.
	Responsive(ctx context.Context) []string
	Holds(ctx context.Context, key string, req *peerpb.HoldsRequest) (*peerpb.HoldsResponse, error)
	// Room returns nil if a node would take on a create now, and otherwise the reason.
	Room(ctx context.Context, key string, req *csi.CreateVolumeRequest) error
	Create(ctx context.Context, key string, req *csi.CreateVolumeRequest) (*csi.CreateVolumeResponse, error)
	Describe(ctx context.Context, source volume.Source) (volume.Content, error)
}

// Placer places the volumes and names the snapshots that come through one instance.
type Placer struct {
	nodes                      Nodes
	volumeNames, snapshotNames keylock.Set
}

// New returns a Placer.
func New(nodes Nodes) *Placer { return &Placer{nodes: nodes} }

// askTimeout bounds what other nodes can add to a call that can do without their answers.
const askTimeout = 2 * time.Second

// CreateVolume goes to the node that holds the name, else to the first in rank that has room. spec is what req asks for.
func (p *Placer) CreateVolume(ctx context.Context, req *csi.CreateVolumeRequest, spec volume.Spec) (*csi.CreateVolumeResponse, error) {
	unlock, err := lockName(ctx, &p.volumeNames, spec.Name)
	if err != nil {
		return nil, err
	}
	defer unlock()

	keys, err := p.candidates(ctx, req.GetAccessibilityRequirements())
	if err != nil {
		return nil, explainUncheckedName(req, err)
	}
	if len(keys) == 1 {
		resp, err := p.nodes.Create(ctx, keys[0], req)
		return resp, p.classifyPinnedFailure(ctx, keys[0], req, err)
	}
	preferred := topologyKeys(req.GetAccessibilityRequirements().GetPreferred())
	keys = rank(keys, spec, preferred)
	found := p.askForName(ctx, keys, &peerpb.HoldsRequest{Name: spec.Name, Siblings: siblings(spec.Name, len(keys))})
	if len(found.holders) > 0 {
		return p.nodes.Create(ctx, found.holders[0], req)
	}
	if err := cmp.Or(found.errs...); err != nil {
		return nil, explainUncheckedName(req, err)
	}
	spread(keys, preferred, found.siblings)
	// A missing or unreachable source is found once, rather than by way of each node in turn. A backup is on no node.
	if spec.Source != (volume.Source{}) && !ident.IsBackupID(spec.Source.Snapshot) {
		if _, err := p.nodes.Describe(ctx, spec.Source); err != nil {
			return nil, err
		}
	}
	return p.place(ctx, keys, req)
}

// classifyPinnedFailure marks the failure of a create that had one node to go to, if another node might have served. A node
// cannot tell by itself whether a plugin or a disk that it lacks is misspelt.
func (p *Placer) classifyPinnedFailure(ctx context.Context, key string, req *csi.CreateVolumeRequest, outcome error) error {
	if errors.Is(outcome, membership.ErrForgotten) {
		return volume.ErrNoRoom.Errorf("%s", transport.Message(outcome))
	}
	if outcome == nil || rpcerror.Cause(outcome) != codes.InvalidArgument {
		return outcome
	}
	ctx, cancel := context.WithTimeout(ctx, askTimeout)
	defer cancel()
	keys := p.nodes.Responsive(ctx)
	_, refusals := transport.Each(keys, func(key string) (struct{}, error) { return struct{}{}, p.nodes.Room(ctx, key, req) })
	mayServe := func(refusal error) bool {
		return !errors.Is(refusal, volume.ErrInvalid) && !transport.IsUnanswered(refusal)
	}
	if at := slices.Index(keys, key); at < 0 || mayServe(refusals[at]) || !slices.ContainsFunc(refusals, mayServe) {
		return outcome
	}
	return volume.ErrInvalid.Errorf("%s (%w, unlike on another)", transport.Message(outcome), volume.ErrNotHere)
}

// candidates returns the nodes that a volume may be on.
func (p *Placer) candidates(ctx context.Context, topology *csi.TopologyRequirement) ([]string, error) {
	// As on a single node, segments that others have defined rule out no node.
	anyNode := func(t *csi.Topology) bool {
		_, named := t.GetSegments()[ident.TopologyKey]
		return !named
	}
	if len(topology.GetRequisite()) == 0 || slices.ContainsFunc(topology.GetRequisite(), anyNode) {
		return p.nodes.Every(ctx)
	}
	keys := topologyKeys(topology.GetRequisite())
	if len(keys) == 0 {
		return nil, volume.ErrNoRoom.Errorf("the requisite topology names no node: give the segment %s with a node's key, as `hostpath-csi node list` shows it", ident.TopologyKey)
	}
	return keys, nil
}

// topologyKeys returns the distinct node keys in topologies, in their order.
func topologyKeys(topologies []*csi.Topology) (keys []string) {
	seen := map[string]bool{}
	for _, topology := range topologies {
		if key := topology.GetSegments()[ident.TopologyKey]; !seen[key] && ident.NodeKey(key) == key {
			keys, seen[key] = append(keys, key), true
		}
	}
	return keys
}

// explainUncheckedName explains why a node that is not even needed for a create can stop it.
func explainUncheckedName(req *csi.CreateVolumeRequest, err error) error {
	if !transport.IsUnanswered(err) {
		return err
	}
	return transport.NoAnswer("cannot tell whether volume %q exists already: %v; to do without a node, set a required topology (%s) that leaves it out",
		req.GetName(), err, ident.TopologyKey)
}

// place makes the volume on the first node that takes it.
func (p *Placer) place(ctx context.Context, keys []string, req *csi.CreateVolumeRequest) (*csi.CreateVolumeResponse, error) {
	refusals := make([]error, len(keys))
	for i, key := range keys {
		if refusals[i] = p.nodes.Room(ctx, key, req); refusals[i] != nil {
			continue
		}
		resp, err := p.nodes.Create(ctx, key, req)
		if refusals[i] = p.lateRefusal(ctx, key, req, err); refusals[i] == nil {
			return resp, err
		}
	}
	return nil, refused(req.GetName(), keys, refusals)
}

// lateRefusal returns a reason to go on to the next node after a create's outcome: the plugin has declined, or since
// the node was asked the room has gone or the plugin has turned unhealthy. After any other error, it may have the volume.
func (p *Placer) lateRefusal(ctx context.Context, key string, req *csi.CreateVolumeRequest, outcome error) (refusal error) {
	switch code := rpcerror.Cause(outcome); {
	case code == codes.ResourceExhausted:
		refusal = volume.ErrNoRoom.Errorf("%s", transport.Message(outcome))
	case code == codes.FailedPrecondition && rpcerror.IsNotHere(outcome):
		refusal = volume.ErrPrecondition.Errorf("%s", transport.Message(outcome))
	case code == codes.FailedPrecondition:
		refusal = p.nodes.Room(ctx, key, req)
	case rpcerror.IsNotHere(outcome):
		refusal = declinedError{transport.Message(outcome)}
	}
	if refusal == nil {
		return nil
	}
	// A rollback that failed keeps the name, and would draw a later retry to a second volume.
	if c := p.askForName(ctx, []string{key}, &peerpb.HoldsRequest{Name: req.GetName()}); len(c.holders) > 0 || c.errs[0] != nil {
		return nil
	}
	return refusal
}

// refused sums up why no node takes a volume. Its kind is that of the refusal most likely to pass.
func refused(name string, keys []string, refusals []error) error {
	var reasons []string
	nodes := map[string][]string{}
	for i, err := range refusals {
		reason := transport.Message(err)
		if nodes[reason] == nil {
			reasons = append(reasons, reason)
		}
		nodes[reason] = append(nodes[reason], keys[i])
	}
	for i, reason := range reasons {
		reasons[i] = fmt.Sprintf("on %s: %s", transport.JoinFew(nodes[reason], ", "), reason)
	}
	message := fmt.Sprintf("no node can take volume %q: %s", name, transport.JoinFew(reasons, "; "))
	all := errors.Join(refusals...)
	switch {
	case errors.Is(all, volume.ErrNoRoom):
		return volume.ErrNoRoom.Errorf("%s", message)
	case errors.Is(all, volume.ErrUnavailable):
		return volume.ErrUnavailable.Errorf("%s", message)
	case errors.Is(all, volume.ErrPrecondition):
		return volume.ErrPrecondition.Errorf("%w", declinedError{message})
	case errors.Is(all, volume.ErrNotHere):
		return declinedError{message}
	}
	if kind, ok := errors.AsType[volume.ErrorKind](all); ok {
		return kind.Errorf("%s", message)
	}
	return errors.New(message)
}

// declinedError is the refusal of a create by some nodes, which others might not share.
type declinedError struct{ message string }

func (e declinedError) Error() string { return e.message }
func (declinedError) Unwrap() error   { return volume.ErrNotHere }
