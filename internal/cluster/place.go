package cluster

import (
	"bytes"
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/hostpath-csi/hostpath-csi/internal/cluster/peerpb"
	"github.com/hostpath-csi/hostpath-csi/internal/ident"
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
		return create.onNode(ctx, r, keys[0], req)
	}
	keys = rank(keys, spec, topologyKeys(req.GetAccessibilityRequirements().GetPreferred()))
	holders, errs := r.holders(ctx, keys, &peerpb.HoldsRequest{Name: spec.Name})
	if len(holders) > 0 {
		return create.onNode(ctx, r, holders[0], req)
	}
	if err := cmp.Or(errs...); err != nil {
		return nil, unchecked(req, err)
	}
	if err := r.checkSource(ctx, spec.Source); err != nil {
		return nil, err
	}
	return r.place(ctx, keys, req)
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

// rank orders nodes for a volume: the preferred ones, the source's, then by rendezvous hash of the name.
// Every instance gets the same order, so creates of one name meet on one node whichever way they come.
func rank(keys []string, spec hostvol.Spec, preferred []string) []string {
	if _, key, ok := ident.Split(sourceID(spec.Source)); ok {
		preferred = append(slices.Clone(preferred), key)
	}
	turn := func(key string) int {
		if i := slices.Index(preferred, key); i >= 0 {
			return i
		}
		return len(preferred)
	}
	weight := func(key string) []byte {
		sum := sha256.Sum256([]byte(key + "@" + spec.Name))
		return sum[:]
	}
	return slices.SortedFunc(slices.Values(keys), func(a, b string) int {
		return cmp.Or(cmp.Compare(turn(a), turn(b)), bytes.Compare(weight(a), weight(b)))
	})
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

// lateRefusal returns a reason to go on to the next node after a create's outcome: the room went, or the
// plugin turned unhealthy, since the node was asked. After any other error, it may have the volume.
func (r *router) lateRefusal(ctx context.Context, key string, req *csi.CreateVolumeRequest, outcome error) (refusal error) {
	switch code := status.Code(outcome); {
	case code == codes.ResourceExhausted || errors.Is(outcome, hostvol.ErrNoRoom):
		refusal = hostvol.ErrNoRoom.Errorf("%s", plain(outcome))
	case code == codes.FailedPrecondition || errors.Is(outcome, hostvol.ErrPrecondition):
		refusal = r.room(ctx, key, req)
	}
	if refusal == nil {
		return nil
	}
	// A rollback that failed keeps the name, and would draw a later retry to a second volume.
	if holders, errs := r.holders(ctx, []string{key}, &peerpb.HoldsRequest{Name: req.GetName()}); len(holders) > 0 || errs[0] != nil {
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
	if err != nil {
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
	for _, kind := range append([]hostvol.ErrorKind{hostvol.ErrNoRoom, hostvol.ErrUnavailable, hostvol.ErrPrecondition}, errorKinds...) {
		if errors.Is(all, kind) {
			return kind.Errorf("%s", message)
		}
	}
	return errors.New(message)
}
