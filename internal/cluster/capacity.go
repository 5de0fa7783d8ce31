package cluster

import (
	"context"
	"math"
	"slices"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/hostpath-csi/hostpath-csi/internal/ident"
)

// GetCapacity answers for the node in the topology. If that is down the answer is an error and not zero:
// Kubernetes retries an error soon, but would shun the node over a zero until its next poll.
// Without a topology, it sums the nodes that can tell.
func (r *router) GetCapacity(ctx context.Context, req *csi.GetCapacityRequest) (*csi.GetCapacityResponse, error) {
	m := call(here.GetCapacity, there.GetCapacity)
	if key := req.GetAccessibleTopology().GetSegments()[ident.TopologyKey]; ident.NodeKey(key) == key {
		return m.onNode(ctx, r, key, req)
	}
	keys, err := r.directory.answeringNodes(ctx)
	if err != nil {
		return nil, err
	}
	answers, errs := each(keys, func(key string) (*csi.GetCapacityResponse, error) { return m.onNode(ctx, r, key, req) })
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
