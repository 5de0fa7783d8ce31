package cluster_test

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
)

// callsWithID makes every controller call that names a volume or a snapshot, the deletes last.
func callsWithID(in *rig.Node, v rig.Volume, snapshot string) []func() error {
	c, ctx, v := in.Controller, in.Context(), v.On(in)
	return []func() error{
		func() error { return get(in, v) },
		func() error {
			return second(c.ValidateVolumeCapabilities(ctx, &csi.ValidateVolumeCapabilitiesRequest{VolumeId: v.ID, VolumeCapabilities: v.Request().GetVolumeCapabilities()}))
		},
		func() error {
			return second(c.ControllerGetVolumeHealth(ctx, &csi.ControllerGetVolumeHealthRequest{VolumeId: v.ID}))
		},
		func() error { return second(v.Expand(2 * rig.MiB)) },
		func() error { return second(c.GetSnapshot(ctx, &csi.GetSnapshotRequest{SnapshotId: snapshot})) },
		func() error { return second(c.ListSnapshots(ctx, &csi.ListSnapshotsRequest{SnapshotId: snapshot})) },
		func() error { return second(c.ListSnapshots(ctx, &csi.ListSnapshotsRequest{SourceVolumeId: v.ID})) },
		func() error { return in.DeleteSnapshot(snapshot) },
		v.Delete,
	}
}

func second[T any](_ T, err error) error { return err }

func TestAnyInstanceAnswersForAnyVolume(t *testing.T) {
	f := newFleet(t)
	nodes := f.StartIdle(2)
	owner := nodes[1]
	for _, in := range []*rig.Node{nodes[0], owner, f.PrepareGateway().Start()} {
		v := in.CreateOn(named("v"), "n2")
		snapshot, err := v.Snapshot("s", nil)
		rig.Check(t, err)
		if len(owner.Entries("volumes")) != 1 || len(owner.Entries("snapshots")) != 1 || len(nodes[0].Entries("volumes")) != 0 {
			t.Fatalf("by way of %s, the data is not on n2 alone", in.NodeID)
		}
		for _, call := range callsWithID(in, v, snapshot) {
			rig.Check(t, call())
		}
		if left := append(owner.Entries("volumes"), owner.Entries("snapshots")...); len(left) != 0 {
			t.Fatalf("by way of %s, the deletes left %q", in.NodeID, left)
		}
		rig.WantError(t, get(in, v), codes.NotFound)
		rig.Check(t, v.Delete())

		v.ID = "../no node made this"
		rig.WantError(t, get(in, v), codes.NotFound)
		rig.Check(t, v.Delete())
		v.ID = ""
		rig.WantError(t, v.Delete(), codes.InvalidArgument, "volume_id")
	}
}

func TestListsMergeAllNodesAndATokenIsGoodOnAnyInstance(t *testing.T) {
	nodes := newFleet(t).StartIdle(3)
	var volumes, snapshots []string
	for i := range 11 {
		v := nodes[0].CreateOn(named(fmt.Sprint("v", i)), nodes[i%3].NodeID)
		snapshot, err := v.Snapshot(v.Name, nil)
		rig.Check(t, err)
		volumes, snapshots = append(volumes, v.ID), append(snapshots, snapshot)
		rig.Check(t, os.Remove(v.On(nodes[i%3]).Path())) // so that it has a health problem to list
	}
	for name, test := range map[string]struct {
		want []string
		page func(in *rig.Node, size int32, token string) ([]string, string, error)
	}{
		"volumes": {volumes, func(in *rig.Node, size int32, token string) (ids []string, _ string, _ error) {
			resp, err := in.Controller.ListVolumes(in.Context(), &csi.ListVolumesRequest{MaxEntries: size, StartingToken: token})
			for _, e := range resp.GetEntries() {
				ids = append(ids, e.GetVolume().GetVolumeId())
			}
			return ids, resp.GetNextToken(), err
		}},
		"snapshots": {snapshots, func(in *rig.Node, size int32, token string) (ids []string, _ string, _ error) {
			resp, err := in.Controller.ListSnapshots(in.Context(), &csi.ListSnapshotsRequest{MaxEntries: size, StartingToken: token})
			for _, e := range resp.GetEntries() {
				ids = append(ids, e.GetSnapshot().GetSnapshotId())
			}
			return ids, resp.GetNextToken(), err
		}},
		"health": {volumes, func(in *rig.Node, size int32, token string) (ids []string, _ string, _ error) {
			resp, err := in.Controller.ControllerListVolumeHealth(in.Context(), &csi.ControllerListVolumeHealthRequest{MaxEntries: size, StartingToken: token})
			for _, e := range resp.GetEntries() {
				ids = append(ids, e.GetVolumeId())
			}
			return ids, resp.GetNextToken(), err
		}},
	} {
		for _, size := range []int32{1, 4, 11} {
			token, turn := "", 0
			for want := range slices.Chunk(slices.Sorted(slices.Values(test.want)), int(size)) {
				got, next, err := test.page(nodes[turn%3], size, token)
				if token, turn = next, turn+1; err != nil || !slices.Equal(got, want) {
					t.Fatalf("%s, page %d by %d: got %q (%v), want %q", name, turn, size, got, err, want)
				}
			}
			if token != "" {
				t.Fatalf("%s by %d: the last page has a token", name, size)
			}
		}
		_, _, err := test.page(nodes[0], 0, "junk")
		rig.WantError(t, err, codes.Aborted)
	}
}

func TestASnapshotNameIsRefusedOnOtherNodesToo(t *testing.T) {
	nodes := newFleet(t).StartIdle(3)
	a, b := nodes[0].CreateOn(named("a"), "n2"), nodes[0].CreateOn(named("b"), "n3")
	first, err := a.Snapshot("nightly", nil)
	rig.Check(t, err)
	rig.WantError(t, second(b.Snapshot("nightly", nil)), codes.AlreadyExists, "n2", "nightly")
	if again, err := a.On(nodes[2]).Snapshot("nightly", nil); again != first {
		t.Fatalf("a retry gave %q (%v), want %q", again, err, first)
	}
}

func TestSecretsStayOutOfEveryLog(t *testing.T) {
	f := newFleet(t)
	nodes := f.StartIdle(2, "--log-level", "trace")
	for _, params := range []rig.Params{nil, {"plugin": "absent"}} {
		req := rig.Spec{Name: fmt.Sprint(params), Params: params}.Request()
		req.Secrets, req.AccessibilityRequirements = rig.Params{"password": "hunter2"}, &csi.TopologyRequirement{Preferred: rig.Topologies("n2")}
		if _, err := nodes[0].Controller.CreateVolume(t.Context(), req); (err == nil) != (params == nil) {
			t.Fatal(err)
		}
	}
	for _, node := range nodes {
		if log := node.Log(); !strings.Contains(log, "CreateVolume") || strings.Contains(log, "hunter2") || strings.Contains(log, f.Secret) {
			t.Fatalf("%s logged a secret, or not the call", node.NodeID)
		}
	}
}
