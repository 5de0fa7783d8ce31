package cluster

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/hostpath-csi/hostpath-csi/internal/cluster/transport"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/internal/volume/ident"
)

func preferring(name string, keys ...string) *csi.CreateVolumeRequest {
	req := &csi.CreateVolumeRequest{Name: name, AccessibilityRequirements: &csi.TopologyRequirement{}}
	for _, key := range keys {
		req.AccessibilityRequirements.Preferred = append(req.AccessibilityRequirements.Preferred,
			&csi.Topology{Segments: map[string]string{ident.TopologyKey: key}})
	}
	return req
}

func TestPlacementGoesOnOnlyWhenANodeSurelyLacksTheVolume(t *testing.T) {
	for name, test := range map[string]struct {
		refusal, failure, lateRefusal error
		next, stuck                   bool
	}{
		"full":                 {refusal: volume.ErrNoRoom.Errorf("full"), next: true},
		"plugin unhealthy":     {refusal: volume.ErrPrecondition.Errorf("unhealthy"), next: true},
		"filled up meanwhile":  {failure: status.Error(codes.ResourceExhausted, "full"), next: true},
		"full, and not undone": {failure: status.Error(codes.ResourceExhausted, "full"), stuck: true},
		"unhealthy meanwhile":  {failure: status.Error(codes.FailedPrecondition, "unhealthy"), lateRefusal: volume.ErrPrecondition, next: true},
		"source changed":       {failure: status.Error(codes.FailedPrecondition, "changed")},
		"plugin failed":        {failure: status.Error(codes.Internal, "exit 1")},
		"its own UNAVAILABLE":  {failure: status.Error(codes.Unavailable, "disk absent")},
	} {
		t.Run(name, func(t *testing.T) {
			controller, nodes := fakeCluster(t, "a", "b", "c")
			b := nodes["b"]
			b.set(func() {
				b.refusal, b.failure, b.lateRefusal, b.stuck = test.refusal, test.failure, test.lateRefusal, test.stuck
			})
			_, err := controller.CreateVolume(t.Context(), preferring("v", "b", "c"))
			if nodes["c"].Holds("v") != test.next || nodes["a"].Holds("v") || (err == nil) != test.next {
				t.Fatalf("on the next node: %v; error: %v", nodes["c"].Holds("v"), err)
			}
			if !test.next && err.Error() != test.failure.Error() {
				t.Fatalf("the node's answer %q arrived as %q", test.failure, err)
			}
		})
	}
}

func TestWhenNoNodeTakesAVolumeEachReasonIsTold(t *testing.T) {
	controller, nodes := fakeCluster(t, "a", "b", "c")
	for key, node := range nodes {
		node.set(func() {
			if node.refusal = volume.ErrInvalid.Errorf("no such plugin"); key == "c" {
				node.refusal = volume.ErrNoRoom.Errorf("only 1 MiB left")
			}
		})
	}
	_, err := controller.CreateVolume(t.Context(), preferring("v", "a", "b"))
	if !errors.Is(err, volume.ErrNoRoom) || !strings.Contains(err.Error(), "on a, b: no such plugin; on c: only 1 MiB left") {
		t.Fatal(err)
	}
}

func TestConcurrentCreatesOfOneNameMakeOneVolumeWhateverTheyPrefer(t *testing.T) {
	controller, _ := fakeCluster(t, "a", "b", "c")
	for i := range 20 {
		ids, errs := transport.Each([]string{"a", "b", "c", "a", "b", "c"}, func(key string) (string, error) {
			resp, err := controller.CreateVolume(t.Context(), preferring(fmt.Sprint("v", i), key))
			return resp.GetVolume().GetVolumeId(), err
		})
		must(t, errors.Join(errs...))
		if ids = slices.Compact(ids); len(ids) != 1 {
			t.Fatal(ids)
		}
	}
}

func TestPagesMissNothingWhenANodeCutsItsOwnShort(t *testing.T) {
	controller, nodes := fakeCluster(t, "a", "b", "c")
	var want []string
	for i := range 30 {
		resp, err := controller.CreateVolume(t.Context(), preferring(fmt.Sprint("v", i)))
		must(t, err)
		want = append(want, resp.GetVolume().GetVolumeId())
	}
	slices.Sort(want)
	nodes["b"].set(func() { nodes["b"].pageLimit = 1 })
	for _, size := range []int32{0, 1, 7, 30, 31} {
		var got []string
		for req := (&csi.ListVolumesRequest{MaxEntries: size}); ; {
			resp, err := controller.ListVolumes(t.Context(), req)
			must(t, err)
			if size > 0 && len(resp.GetEntries()) > int(size) {
				t.Fatalf("a page of %d has %d entries", size, len(resp.GetEntries()))
			}
			for _, entry := range resp.GetEntries() {
				got = append(got, entry.GetVolume().GetVolumeId())
			}
			if req.StartingToken = resp.GetNextToken(); req.GetStartingToken() == "" {
				break
			}
		}
		if !slices.Equal(got, want) {
			t.Fatalf("pages of %d gave %q, want %q", size, got, want)
		}
	}
}
