package fleet

import (
	"context"
	"fmt"
	"strings"

	"google.golang.org/protobuf/proto"

	"github.com/hostpath-csi/hostpath-csi/internal/api/wire"
	"github.com/hostpath-csi/hostpath-csi/internal/cluster/peerpb"
)

// Refusals says of each node that can make no volume with a storage class's parameters, whatever its room, why not. It
// leaves out the nodes that do not answer.
func (f *Fleet) Refusals(ctx context.Context, parameters map[string]string) (refusals []string, _ error) {
	create := peerpb.TrialCreate(parameters)
	trial, err := proto.Marshal(create)
	if err != nil {
		return nil, err
	}
	for _, n := range f.Nodes() {
		answer, _ := peerpb.NewPeerClient(f.reach(n.Key)).Room(ctx, &peerpb.RoomRequest{Create: trial})
		if refusal := wire.DecodeError(answer.GetRefusal()); peerpb.IsUnusable(refusal) {
			refusals = append(refusals, fmt.Sprintf("node %s: %s", n.Key, strings.TrimPrefix(refusal.Error(), fmt.Sprintf("volume %q: ", create.GetName()))))
		}
	}
	return refusals, ctx.Err()
}
