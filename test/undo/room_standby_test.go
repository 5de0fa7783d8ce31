package undo

import (
	"bytes"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/hostpath-csi/hostpath-csi/internal/admin/adminpb"
	"github.com/hostpath-csi/hostpath-csi/internal/sandbox"
	"github.com/hostpath-csi/hostpath-csi/test/rig"
)

// tightPrimary returns a mounted volume whose disk cannot keep the room to overwrite its 150 MiB twice.
func tightPrimary(t *testing.T, syncInterval string) (primary, standby *rig.Node, v rig.Volume) {
	t.Helper()
	fleet := rig.NewFleet(t)
	primary, standby = fleet.Add(rig.OnXFS, "--reserve", "20Mi"), fleet.Add(rig.OnXFS)
	fleet.Start()
	spec := shared.named("db", "standbys", "1", "sync-interval", syncInterval)
	spec.Bytes = 200 * mib
	v = primary.CreateOn(spec, "n1")
	v.Mount()
	rig.Check(t, syncNow(v))
	leave(t, primary.Driver, 110*mib)
	take(t, v.Target()+"/table", 150*mib)
	return primary, standby, v
}

func syncNow(v rig.Volume) error {
	_, err := v.ChangeHomes(adminpb.ChangeHomesRequest_SYNC, "")
	return err
}

func TestAStandbyWhoseDiskHangsFailsNoWrite(t *testing.T) {
	t.Parallel()
	primary, standby, v := tightPrimary(t, "1h")
	rig.Check(t, syncNow(v))
	take(t, v.Target()+"/table", 40*mib)
	sandbox.Run(t, "fsfreeze", "-f", standby.Disk)
	defer sandbox.Thaw(standby.Disk)
	synced, passed := make(chan error, 1), primary.Trace()
	go func() { synced <- syncNow(v) }()
	sandbox.Await(t, "the sync has its moment", func() bool { return slices.Contains(passed(), "replica.capture.after") })
	take(t, v.Target()+"/table", 150*mib)
	rig.Check(t, put(v, "last"))
	sandbox.Thaw(standby.Disk)
	<-synced

	want, err := os.ReadFile(v.Target() + "/table")
	rig.Check(t, err)
	v.Unmount()
	there := v.On(standby)
	if got, err := os.ReadFile(there.Mount() + "/table"); err != nil || !bytes.Equal(got, want) {
		t.Errorf("the standby holds other data: %v", err)
	}
}

func TestASyncThatNobodyWaitsForIsRefusedWithoutHeadroom(t *testing.T) {
	t.Parallel()
	primary, _, v := tightPrimary(t, "1s")
	sandbox.Await(t, "the refusal is a problem", func() bool {
		out, _ := primary.TryRun("volume", "inspect", "db")
		return strings.Contains(out, "StandbyLagging") && strings.Contains(out, "overwrite")
	})
	// Nothing depends on a driver that watches.
	primary.Kill()
	take(t, v.Target()+"/table", 150*mib)
	primary.Start()
}

func TestAPrimaryWithoutItsLastMomentIsNotTakenForAnOlderDisk(t *testing.T) {
	t.Parallel()
	primary, _, v := tightPrimary(t, "1h")
	primary.Arm("replica.capture.after", "kill") // The state then has a moment that the record log lacks.
	if syncNow(v) == nil {
		t.Fatal("the sync took no moment")
	}
	primary.Wait()
	primary.Disarm("replica.capture.after")
	primary.Start()
	v.Unmount()
	v.Mount()
	rig.Check(t, put(v, "still the primary"))
}
