package cluster_test

import (
	"strings"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

func TestUndoingIsRoutedToTheVolumesNode(t *testing.T) {
	f := newFleet(t)
	nodes, gateway := f.StartIdle(2, "--keep-deleted", "1h"), f.PrepareGateway().Start()
	data, wal, far := gateway.CreateOn(named("data"), "n2"), gateway.CreateOn(named("wal"), "n2"), gateway.CreateOn(named("far"), "n1")
	file := data.On(nodes[1]).Path() + "/file"
	rig.Write(t, file, "monday")

	_, err := gateway.Group("split", data, far)
	rig.WantError(t, err, codes.FailedPrecondition, `"n1"`, `"n2"`, "a group for each node")
	group, err := gateway.Group("monday", data, wal)
	rig.Check(t, err)
	_, err = gateway.Group("monday", far)
	rig.WantError(t, err, codes.AlreadyExists, `"n2"`)
	_, err = nodes[0].Groups().GetVolumeGroupSnapshot(t.Context(), &csi.GetVolumeGroupSnapshotRequest{GroupSnapshotId: group.GetGroupSnapshotId()})
	rig.Check(t, err)

	rig.Write(t, file, "tuesday")
	_, err = far.Revert(data.MemberOf(group))
	rig.WantError(t, err, codes.InvalidArgument, "another volume")
	nodes[0].Run("volume", "revert", "data", data.MemberOf(group))
	rig.WantFile(t, file, "monday")

	rig.Check(t, far.Schedule("daily=1"))
	sandbox.Await(t, "the schedule has begun", func() bool { return len(far.Snapshots()) == 1 })

	// Its name has gone to a volume on another node.
	rig.Check(t, data.Delete())
	gateway.CreateOn(named("data"), "n1")
	if out, err := gateway.TryRun("volume", "undelete", "data"); err == nil || !strings.Contains(out, "--as") {
		t.Errorf("got %v: %s", err, out)
	}
	gateway.Run("volume", "undelete", "data", "--as", "data-old")
	rig.Check(t, get(gateway, data))
	rig.Check(t, wal.Delete())
	nodes[0].Run("volume", "purge", "wal")
	if left := nodes[1].Deleted(); len(left) > 0 {
		t.Errorf("%q are still kept", left)
	}

	nodes[1].Kill()
	rig.WantError(t, gateway.DeleteGroup(group.GetGroupSnapshotId()), codes.Unavailable)
	nodes[1].Start()
	sandbox.Await(t, "the group is deleted", func() bool { return gateway.DeleteGroup(group.GetGroupSnapshotId()) == nil })
	if left := wal.Snapshots(); len(left) > 0 {
		t.Errorf("%q are left", left)
	}
}

func TestANodeWithRoomIsChosenAndNoDeletedVolumeIsGivenUp(t *testing.T) {
	f := newFleet(t)
	var nodes []*rig.Node
	for _, key := range []string{"n1", "n2"} {
		node := f.Prepare(key, "--keep-deleted", "1h")
		node.DataDir = sandbox.Disk(t, "ext4", 256*rig.MiB) + "/data"
		nodes = append(nodes, node.Start())
	}
	f.List(nodes...)
	large := func(name string) rig.Spec { return rig.Spec{Name: name, Bytes: 150 * rig.MiB, Block: true} }
	rig.Check(t, nodes[0].CreateOn(large("deleted"), "n2").Delete())
	preferred := &csi.TopologyRequirement{Preferred: rig.Topologies("n2")}
	v, err := nodes[0].TryPlace(large("first"), preferred)
	rig.Check(t, err)
	wantOn(t, v, "n1")
	_, err = nodes[0].TryPlace(large("second"), preferred)
	rig.WantError(t, err, codes.ResourceExhausted, "volume purge")
	if deleted := nodes[1].Deleted(); len(deleted) != 1 {
		t.Errorf("the deleted volumes are %q", deleted)
	}
}
