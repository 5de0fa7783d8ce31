package cluster

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/protobuf/proto"

	"github.com/hostpath-csi/hostpath-csi/internal/cluster/peerpb"
	"github.com/hostpath-csi/hostpath-csi/internal/ident"
	"github.com/hostpath-csi/hostpath-csi/internal/rpcerror"
	"github.com/hostpath-csi/hostpath-csi/pkg/hostvol"
)

// roomTimeout is how long a node whose disk hangs can hold up a placement.
const roomTimeout = 15 * time.Second

var create = call(here.CreateVolume, there.CreateVolume)

// CreateVolume goes to the node that holds the name, else to the first in rank that has room.
func (r *router) CreateVolume(ctx context.Context, req *csi.CreateVolumeRequest) (*csi.CreateVolumeResponse, error) {
	spec, err := r.local.Spec(req)
	if err != nil {
		return nil, err
	}
	unlock, err := lockName(ctx, &r.volumeNames, spec.Name)
	if err != nil {
		return nil, err
	}
	defer unlock()

	keys, err := r.candidates(ctx, req.GetAccessibilityRequirements())
	if err != nil {
		return nil, unchecked(req, err)
	}
	if len(keys) == 1 {
		resp, err := create.onNode(ctx, r, keys[0], req)
		return resp, r.judgePinned(ctx, keys[0], req, err)
	}
	preferred := topologyKeys(req.GetAccessibilityRequirements().GetPreferred())
	keys = rank(keys, spec, preferred)
	found := r.takeCensus(ctx, keys, &peerpb.HoldsRequest{Name: spec.Name, Siblings: siblings(spec.Name, len(keys))})
	if len(found.holders) > 0 {
		return create.onNode(ctx, r, found.holders[0], req)
	}
	if err := cmp.Or(found.errs...); err != nil {
		return nil, unchecked(req, err)
	}
	spread(keys, preferred, found.siblings)
	if err := r.checkSource(ctx, spec.Source); err != nil {
		return nil, err
	}
	return r.place(ctx, keys, req)
}

// judgePinned marks the failure of a create that had one node to go to, if another node might have served. A node
// cannot tell by itself whether a plugin or a disk that it lacks is misspelt.
func (r *router) judgePinned(ctx context.Context, key string, req *csi.CreateVolumeRequest, outcome error) error {
	if errors.Is(outcome, errForgotten) {
		return hostvol.ErrNoRoom.Errorf("%s", plain(outcome))
	}
	if outcome == nil || rpcerror.Cause(outcome) != codes.InvalidArgument {
		return outcome
	}
	ctx, cancel := context.WithTimeout(ctx, exchangeTimeout)
	defer cancel()
	keys := r.directory.callRoll(ctx, stale, briefly).keys
	_, refusals := each(keys, func(key string) (struct{}, error) { return struct{}{}, r.room(ctx, key, req) })
	mayServe := func(refusal error) bool { return !errors.Is(refusal, hostvol.ErrInvalid) && !unanswered(refusal) }
	if at := slices.Index(keys, key); at < 0 || mayServe(refusals[at]) || !slices.ContainsFunc(refusals, mayServe) {
		return outcome
	}
	return hostvol.ErrInvalid.Errorf("%s (%w, unlike on another)", plain(outcome), hostvol.ErrNotHere)
}

// candidates returns the nodes that a volume may be on.
func (r *router) candidates(ctx context.Context, topology *csi.TopologyRequirement) ([]string, error) {
	// As on a single node, segments that others have defined rule out no node.
	anyNode := func(t *csi.Topology) bool {
		_, named := t.GetSegments()[ident.TopologyKey]
		return !named
	}
	if len(topology.GetRequisite()) == 0 || slices.ContainsFunc(topology.GetRequisite(), anyNode) {
		return r.directory.everyNode(ctx)
	}
	keys := topologyKeys(topology.GetRequisite())
	if len(keys) == 0 {
		return nil, hostvol.ErrNoRoom.Errorf("the requisite topology names no node: give the segment %s with a node's key, as `hostpath-csi node list` shows it", ident.TopologyKey)
	}
	return keys, nil
}

// topologyKeys returns the distinct node keys in topologies, in their order.
func topologyKeys(topologies []*csi.Topology) (keys []string) {
	for _, topology := range topologies {
		if key := topology.GetSegments()[ident.TopologyKey]; ident.NodeKey(key) == key && !slices.Contains(keys, key) {
			keys = append(keys, key)
		}
	}
	return keys
}

// unchecked explains why a node that is not even needed for a create can stop it.
func unchecked(req *csi.CreateVolumeRequest, err error) error {
	if !unanswered(err) {
		return err
	}
	return noAnswer("cannot tell whether volume %q exists already: %v; to do without a node, set a required topology (%s) that leaves it out",
		req.GetName(), err, ident.TopologyKey)
}

// checkSource finds a missing or unreachable source once, rather than by way of each node in turn.
func (r *router) checkSource(ctx context.Context, source hostvol.Source) (err error) {
	_, key, ok := ident.Split(sourceID(source))
	switch {
	case ok && r.isLocal(key):
		_, err = r.local.Volumes.Describe(source)
	case sourceID(source) != "":
		_, err = remote{r.Cluster}.Describe(ctx, source)
	}
	return err
}

func (r *router) place(ctx context.Context, keys []string, req *csi.CreateVolumeRequest) (*csi.CreateVolumeResponse, error) {
	refusals := make([]error, len(keys))
	for i, key := range keys {
		if refusals[i] = r.room(ctx, key, req); refusals[i] != nil {
			continue
		}
		resp, err := create.onNode(ctx, r, key, req)
		if refusals[i] = r.lateRefusal(ctx, key, req, err); refusals[i] == nil {
			return resp, err
		}
	}
	return nil, refused(req.GetName(), keys, refusals)
}

// lateRefusal returns a reason to go on to the next node after a create's outcome: the plugin has declined, or since
// the node was asked the room has gone or the plugin has turned unhealthy. After any other error, it may have the volume.
func (r *router) lateRefusal(ctx context.Context, key string, req *csi.CreateVolumeRequest, outcome error) (refusal error) {
	switch code := rpcerror.Cause(outcome); {
	case code == codes.ResourceExhausted:
		refusal = hostvol.ErrNoRoom.Errorf("%s", plain(outcome))
	case code == codes.FailedPrecondition && rpcerror.IsNotHere(outcome):
		refusal = hostvol.ErrPrecondition.Errorf("%s", plain(outcome))
	case code == codes.FailedPrecondition:
		refusal = r.room(ctx, key, req)
	case rpcerror.IsNotHere(outcome):
		refusal = declinedError{plain(outcome)}
	}
	if refusal == nil {
		return nil
	}
	// A rollback that failed keeps the name, and would draw a later retry to a second volume.
	if c := r.takeCensus(ctx, []string{key}, &peerpb.HoldsRequest{Name: req.GetName()}); len(c.holders) > 0 || c.errs[0] != nil {
		return nil
	}
	return refusal
}

func (r *router) room(ctx context.Context, key string, req *csi.CreateVolumeRequest) error {
	if r.isLocal(key) {
		return r.roomHere(req)
	}
	question := proto.CloneOf(req)
	question.Secrets, question.AccessibilityRequirements = nil, nil
	encoded, err := proto.Marshal(question)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, roomTimeout)
	defer cancel()
	resp, err := peerpb.NewPeerClient(nodeConn{r.directory, key}).Room(ctx, &peerpb.RoomRequest{Create: encoded})
	if errors.Is(err, errForgotten) {
		return hostvol.ErrPrecondition.Errorf("%s", plain(err))
	} else if err != nil {
		return noAnswer("%s", plain(err))
	}
	return decodeError(resp.GetRefusal())
}

// refused sums up why no node takes a volume. Its kind is that of the refusal most likely to pass.
func refused(name string, keys []string, refusals []error) error {
	var reasons []string
	nodes := map[string][]string{}
	for i, err := range refusals {
		reason := plain(err)
		if nodes[reason] == nil {
			reasons = append(reasons, reason)
		}
		nodes[reason] = append(nodes[reason], keys[i])
	}
	for i, reason := range reasons {
		reasons[i] = fmt.Sprintf("on %s: %s", some(nodes[reason], ", "), reason)
	}
	message := fmt.Sprintf("no node can take volume %q: %s", name, some(reasons, "; "))
	all := errors.Join(refusals...)
	switch {
	case errors.Is(all, hostvol.ErrNoRoom):
		return hostvol.ErrNoRoom.Errorf("%s", message)
	case errors.Is(all, hostvol.ErrUnavailable):
		return hostvol.ErrUnavailable.Errorf("%s", message)
	case errors.Is(all, hostvol.ErrPrecondition):
		return hostvol.ErrPrecondition.Errorf("%w", declinedError{message})
	case errors.Is(all, hostvol.ErrNotHere):
		return declinedError{message}
	}
	if kind, ok := errors.AsType[hostvol.ErrorKind](all); ok {
		return kind.Errorf("%s", message)
	}
	return errors.New(message)
}
