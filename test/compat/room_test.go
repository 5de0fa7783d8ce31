//go:build e2e

package compat

import (
	"crypto/rand"
	"slices"
	"strings"
	"testing"

	"google.golang.org/grpc/codes"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

// The release let a thick volume share more blocks with its snapshots than its pool has room to overwrite.
func TestAPoolThatHasPromisedTooMuchKeepsAllAndSaysWhatItLacks(t *testing.T) {
	t.Parallel()
	d := rig.New(t, "--keep-deleted", "24h", "--pool", "pool=400Mi")
	d.Binary = releasedBinary(t)
	d.CleanUpPools(d.DataDir)
	d.Start()
	inPool := rig.Params{"plugin": "image", "disk": "pool"}
	deleted := fill(t, d.Create(rig.Spec{Name: "deleted", Bytes: 16 * rig.MiB, Params: inPool}))
	remove(t, deleted)
	v := fill(t, d.Create(rig.Spec{Name: "db", Bytes: 220 * rig.MiB, Params: inPool}))
	table := strings.Repeat(rand.Text(), 150*rig.MiB/len(rand.Text()))
	rig.Write(t, v.Target()+"/table", table)
	snapshot(t, v)
	rig.Check(t, v.Schedule("weekly=4"))
	sandbox.Await(t, "the schedule has made a snapshot", func() bool { return len(v.Snapshots()) == 2 })
	snapshots := v.Snapshots()
	d.Stop()

	d.Binary = rig.Binary()
	d.Start().AwaitReplay()
	isShort := func() bool {
		out, err := d.TryRun("status", "--json")
		return err != nil && strings.Contains(out, "RoomShort")
	}
	sandbox.Await(t, "the lack of room is reported", isShort)
	_, err := d.TryCreate(rig.Spec{Name: "more", Bytes: 32 * rig.MiB, Params: inPool})
	rig.WantError(t, err, codes.ResourceExhausted)
	if now := v.Snapshots(); len(now) < 2 || !slices.Equal(now[:2], snapshots) || !slices.Equal(d.Deleted(), []string{deleted.Name}) {
		t.Fatalf("the snapshots were %q and are %q, and the deleted volumes are %q", snapshots, now, d.Deleted())
	}

	// A larger pool is the cure.
	d.Stop()
	d.Args[len(d.Args)-1] = "pool=1Gi"
	d.Start().AwaitReplay()
	sandbox.Await(t, "the problem is over", func() bool { return !isShort() })
	rig.Check(t, deleted.Undelete(""))
	wantData(t, deleted, deleted.Name)
	for _, id := range snapshots {
		restored := d.Create(rig.Spec{Name: "restored", FromSnapshot: id, Params: rig.Params{"disk": "default"}})
		if read(t, restored.Mount()+"/table") != table {
			t.Errorf("snapshot %s has lost its content", id)
		}
		remove(t, restored)
	}
}
