package undo

import (
	"cmp"
	"fmt"
	"os"
	"strconv"
	"strings"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/google/uuid"
	"google.golang.org/grpc/codes"
	"google.golang.org/protobuf/proto"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

// The workload writes each number to the first volume and then to the second. So at any one moment the first has
// the second's number, or the next.
func TestAGroupShowsOneMomentOfABusyWorkload(t *testing.T) {
	t.Parallel()
	for _, pair := range [][2]kind{{shared, shared}, {copied, device}, {raw, shared}, {quotaOn("btrfs"), shared}} {
		t.Run(pair[0].name+"+"+pair[1].name, func(t *testing.T) {
			t.Parallel()
			d := pair[0].start(t, roomy)
			first, second := d.Create(pair[0].named("first")), d.Create(pair[1].named("second"))
			first.Mount()
			second.Mount()
			stop := keepWriting(t, first, second)
			var groups []*csi.VolumeGroupSnapshot
			for i := range 5 {
				group, err := d.Group(fmt.Sprint("g", i), first, second)
				rig.Check(t, err)
				groups = append(groups, group)
			}
			stop()
			for _, group := range groups {
				a, errA := strconv.Atoi(loadSnapshot(t, first, first.MemberOf(group)))
				b, errB := strconv.Atoi(loadSnapshot(t, second, second.MemberOf(group)))
				if rig.Check(t, cmp.Or(errA, errB)); a != b && a != b+1 {
					t.Errorf("a group has %d and %d", a, b)
				}
			}
		})
	}
}

func TestAGroupOfVolumesThatCannotBeHeldStillNeedsThemQuiet(t *testing.T) {
	each(t, []kind{directory, raw, quotaOn("btrfs")}, func(t *testing.T, k kind) {
		d := k.start(t, roomy)
		first, second, image := d.Create(k.named("first")), d.Create(k.named("second")), d.Create(copied.named("image"))
		for _, v := range []rig.Volume{first, second, image} {
			v.Mount()
			rig.Check(t, put(v, "before"))
		}
		finish := d.Hold("freeze.exclude", func() error {
			_, err := d.Group("g", first, second, image)
			return err
		})
		rig.Check(t, put(first, "after"))
		rig.Check(t, put(second, "after"))
		rig.WantError(t, finish(), codes.FailedPrecondition, "changed", "pause the workload")
		sandbox.Await(t, "nothing is left", func() bool { return len(d.Entries("snapshots")) == 0 })
		rig.Check(t, put(image, "thawed"))

		group, err := d.Group("g", first, second, image)
		rig.Check(t, err)
		if got := loadSnapshot(t, second, second.MemberOf(group)); got != "after" {
			t.Errorf("its snapshot holds %q", got)
		}
	})
}

func TestAGroupIsKeptAndDeletedWhole(t *testing.T) {
	t.Parallel()
	d := directory.start(t, roomy)
	data, wal := store(t, d.Create(directory.named("data")), "data"), store(t, d.Create(copied.named("wal")), "wal")
	group, err := d.Group("monday", data, wal)
	rig.Check(t, err)
	d.Stop()
	rig.Check(t, os.Remove(d.DataDir+"/state.db"))
	d.Run("state", "rebuild")
	d.Start()
	if again, err := d.Group("monday", wal, data); err != nil || !proto.Equal(again, group) {
		t.Errorf("a retry gives %v, %v, want %v", again, err, group)
	}
	_, err = d.Group("monday", data)
	rig.WantError(t, err, codes.AlreadyExists)
	_, err = d.Group("twice", data, data)
	rig.WantError(t, err, codes.InvalidArgument, "twice")
	_, err = d.Group("missing", data, rig.Volume{ID: uuid.NewString() + "@n1"})
	rig.WantError(t, err, codes.NotFound)
	rig.WantError(t, d.DeleteSnapshot(data.MemberOf(group)), codes.InvalidArgument, "--group")

	get := &csi.GetVolumeGroupSnapshotRequest{GroupSnapshotId: group.GetGroupSnapshotId(), SnapshotIds: []string{data.MemberOf(group)}}
	_, err = d.Groups().GetVolumeGroupSnapshot(d.Context(), get)
	rig.WantError(t, err, codes.InvalidArgument, "other snapshots")
	get.SnapshotIds = append(get.SnapshotIds, wal.MemberOf(group))
	if got, err := d.Groups().GetVolumeGroupSnapshot(d.Context(), get); err != nil || !proto.Equal(got.GetGroupSnapshot(), group) {
		t.Errorf("got %v, %v, want %v", got, err, group)
	}

	store(t, data, "later")
	_, err = data.Revert(data.MemberOf(group))
	rig.Check(t, err)
	wantText(t, data, "data")
	rig.WantRefusal(t, d, "snapshot group monday data wal", 4, "already taken")
	if out := d.Run("snapshot", "group", "tuesday", "data", "wal"); !strings.Contains(out, "tuesday-wal-") {
		t.Errorf("it says: %s", out)
	}
	d.Run("snapshot", "delete", "--group", "monday", "tuesday")
	wantEqual(t, "snapshots", wal.Snapshots())
	rig.Check(t, d.DeleteGroup(group.GetGroupSnapshotId()))
}
