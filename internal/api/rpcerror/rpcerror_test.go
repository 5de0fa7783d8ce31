package rpcerror

import (
	"context"
	"fmt"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/internal/volume/ident"
)

func TestEachCallGetsTheCodeThatItsCallerActsOnRightly(t *testing.T) {
	free := &csi.CreateVolumeRequest{}
	pinned := &csi.CreateVolumeRequest{AccessibilityRequirements: &csi.TopologyRequirement{
		Requisite: []*csi.Topology{{Segments: map[string]string{ident.TopologyKey: "n1"}}},
	}}
	full := volume.ErrNoRoom.Errorf("full")
	declined := fmt.Errorf("exit 1: %w", volume.ErrNotHere)
	unhealthy := volume.ErrPrecondition.Errorf("%w", declined)
	for name, c := range map[string]struct {
		req         proto.Message
		err         error
		code, cause codes.Code
		notHere     bool
	}{
		"a create without room":          {pinned, full, codes.ResourceExhausted, codes.ResourceExhausted, false},
		"a snapshot without room":        {&csi.CreateSnapshotRequest{}, full, codes.ResourceExhausted, codes.ResourceExhausted, false},
		"an expansion without room":      {&csi.ControllerExpandVolumeRequest{}, full, codes.OutOfRange, codes.ResourceExhausted, false},
		"a node expansion without room":  {&csi.NodeExpandVolumeRequest{}, full, codes.OutOfRange, codes.ResourceExhausted, false},
		"a pinned create, declined":      {pinned, declined, codes.ResourceExhausted, codes.Internal, true},
		"a pinned create, unhealthy":     {pinned, unhealthy, codes.ResourceExhausted, codes.FailedPrecondition, true},
		"a free create, declined":        {free, declined, codes.Internal, codes.Internal, true},
		"a pinned create that is wrong":  {pinned, volume.ErrInvalid.Errorf("typo"), codes.InvalidArgument, codes.InvalidArgument, false},
		"a create that is still at work": {pinned, volume.ErrPending.Errorf("copying"), codes.Aborted, codes.Aborted, false},
		"a delete on a silent node":      {&csi.DeleteVolumeRequest{}, volume.ErrUnavailable.Errorf("silent"), codes.Unavailable, codes.Unavailable, false},
		"a caller that has given up":     {free, context.DeadlineExceeded, codes.DeadlineExceeded, codes.DeadlineExceeded, false},
		"the outermost kind":             {free, volume.ErrOutOfRange.Errorf("%w", full), codes.OutOfRange, codes.OutOfRange, false},
	} {
		// An instance that forwards a call gives the answer its code a second time.
		answer := c.err
		for hop := range 2 {
			answer = Status(c.req, answer)
			if got := status.Convert(answer); got.Code() != c.code || Cause(answer) != c.cause || IsNotHere(answer) != c.notHere || got.Message() != c.err.Error() {
				t.Errorf("%s, hop %d: %v, with the cause %s and not here %v", name, hop, answer, Cause(answer), IsNotHere(answer))
			}
		}
	}
}
