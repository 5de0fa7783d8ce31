package routing

import (
	"context"
	"math"
	"slices"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/hostpath-csi/hostpath-csi/internal/cluster/membership"
	"github.com/hostpath-csi/hostpath-csi/internal/cluster/peerpb"
	"github.com/hostpath-csi/hostpath-csi/internal/cluster/transport"
	"github.com/hostpath-csi/hostpath-csi/internal/volume/ident"
)

// GetCapacity answers for the node in the topology. If that is down the answer is an error and not zero:
// Kubernetes retries an error soon, but would shun the node over a zero until its next poll.
// Without a topology, it sums the nodes that can tell.
func (r *Router) GetCapacity(ctx context.Context, req *csi.GetCapacityRequest) (*csi.GetCapacityResponse, error) {
	local := services.GetCapacity
	if key := req.GetAccessibleTopology().GetSegments()[ident.TopologyKey]; ident.NodeKey(key) == key {
		answer, err := membership.IgnoreForgotten(onNode(ctx, r.nodes, key, req, local))
		noRoom := err == nil && answer.GetAvailableCapacity() == 0 || status.Code(err) == codes.InvalidArgument
		if isGateway := r.nodes.local.Controller == nil; isGateway && noRoom && r.unusableEverywhere(ctx, req.GetParameters()) {
			// Given no room, Kubernetes would blame free storage. Given room, it sends the create,
			// whose refusal names the cause in the claim's events.
			return &csi.GetCapacityResponse{MaximumVolumeSize: wrapperspb.Int64(math.MaxInt64)}, nil
		}
		return answer, err
	}
	keys, err := r.nodes.directory.AnsweringNodes(ctx)
	if err != nil {
		return nil, err
	}
	answers, errs := transport.Each(keys, func(key string) (*csi.GetCapacityResponse, error) { return onNode(ctx, r.nodes, key, req, local) })
	if !slices.Contains(errs, nil) {
		return nil, errs[0]
	}
	var available, largest int64
	for i, answer := range answers {
		if errs[i] == nil {
			available += min(answer.GetAvailableCapacity(), math.MaxInt64-available)
			if most := answer.GetMaximumVolumeSize(); most != nil {
				largest = max(largest, most.GetValue())
			} else {
				largest = max(largest, answer.GetAvailableCapacity())
			}
		}
	}
	return &csi.GetCapacityResponse{AvailableCapacity: available, MaximumVolumeSize: wrapperspb.Int64(largest)}, nil
}

// unusableEverywhere tells whether every node refuses the parameters for another cause than room. While one node could
// serve them, the scheduler must keep away from the others.
func (r *Router) unusableEverywhere(ctx context.Context, parameters map[string]string) bool {
	// A node that is down may be the one with the plugin, and must not hold up the other answers.
	ctx, cancel := context.WithTimeout(ctx, 2*time.Second)
	defer cancel()
	keys, err := r.nodes.Every(ctx)
	if err != nil {
		return false
	}
	trial := peerpb.TrialCreate(parameters)
	return !slices.ContainsFunc(keys, func(key string) bool { return !peerpb.IsUnusable(r.nodes.Room(ctx, key, trial)) })
}
