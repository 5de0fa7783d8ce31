package pools_test

import (
	"testing"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

func TestAStartWithoutAPoolThatHoldsAnythingIsRefused(t *testing.T) {
	n := newNode(t)
	n.Args = []string{"--keep-deleted", "1h"}
	v := n.start().volumeInUse("db")
	wantRefused := func() {
		t.Helper()
		n.Stop()
		wantWords(t, n.with().refusal(), `disk "fast" holds volumes or snapshots`, "roll back")
		n.with("fast=320Mi").start()
	}
	wantRefused()
	wantData(t, v)
	v.Unmount()
	rig.Check(t, v.Delete())
	wantRefused()
	rig.Check(t, v.Undelete(""))
	snapshot, err := v.Snapshot("s", nil)
	rig.Check(t, err)
	rig.Check(t, v.Delete())
	rig.Check(t, v.Purge())
	wantRefused()

	n.Stop()
	n.Args = nil
	rig.Check(t, n.start().DeleteSnapshot(snapshot))
	n.Stop()
	n.with().start()
}

func TestOnlyADiskThatIsAbsentOrDeclaredLostMayBeLeftOut(t *testing.T) {
	sandbox.NeedMounts(t)
	n := &node{Driver: rig.New(t), t: t}
	dir := n.Dir + "/second"
	flag := []string{"--disk", "second=" + dir}
	hide := func() { sandbox.Run(t, "mount", "-t", "tmpfs", "bare", dir) }
	n.Args = flag
	v := n.start().Create(rig.Spec{Name: "db", Params: rig.Params{"disk": "second"}})
	wantStartWithout := func() {
		t.Helper()
		n.Args = nil
		if n.start(); v.Problems() != "DiskAbsent" {
			t.Fatalf("the volume has the problems %q", v.Problems())
		}
		n.Stop()
	}

	// The disk fails while the driver runs.
	hide()
	n.Stop()
	wantStartWithout()

	// A disk that has come back is protected again.
	n.Args = flag
	n.start()
	unmount(t, dir)
	n.Stop()
	n.Args = nil
	declaration := n.DataDir + "/second.absent"
	wantWords(t, n.refusal(), `disk "second" holds volumes`, declaration)

	rig.Write(t, declaration, "")
	wantStartWithout()
}
