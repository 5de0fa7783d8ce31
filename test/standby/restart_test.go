package standby_test

import (
	"net"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"

	"github.com/hostpath-csi/hostpath-csi/internal/api/admin/adminpb"
	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

// duringRestart makes a call through the front node, which already knows that another is down. That one starts again
// once the call has tried it a few times, or has ended.
func duringRestart(t *testing.T, front, node *rig.Node, call func() error) (err error) {
	t.Helper()
	// A call waits for 4 s, so its failure shows nothing if a busy machine took about that long over the restart.
	for range 3 {
		var took time.Duration
		if took, err = restartUnder(t, front, node, call); err == nil || took < 3*time.Second {
			break
		}
	}
	return err
}

func restartUnder(t *testing.T, front, node *rig.Node, call func() error) (took time.Duration, _ error) {
	t.Helper()
	node.Kill() // A stop would hand its idle volumes over.
	sandbox.Await(t, "the node is missed", func() bool { return strings.Contains(listedError(t, front, node), "refused") })

	listener, err := net.Listen("tcp", node.Address)
	rig.Check(t, err)
	began, outcome := time.Now(), make(chan error, 1)
	go func() {
		outcome <- call()
		_ = listener.Close()
	}()
	for range 4 {
		if conn, err := listener.Accept(); err == nil {
			_ = conn.Close()
		}
	}
	_ = listener.Close()
	node.Start()
	took = time.Since(began)
	return took, <-outcome
}

// listedError returns why the front node gets no answer from another.
func listedError(t *testing.T, front, node *rig.Node) string {
	t.Helper()
	resp, err := front.Admin().ListNodes(front.Context(), &adminpb.ListNodesRequest{})
	rig.Check(t, err)
	for _, listed := range resp.GetNodes() {
		if listed.GetKey() == node.NodeID {
			return listed.GetError()
		}
	}
	return ""
}

// Nomad repeats no call, so the driver has to wait for a node that restarts, however a volume came to be there.
func TestACallRidesOutARestartOfThePrimary(t *testing.T) {
	for name, test := range map[string]struct {
		standbys  int
		movedTo   string
		primary   string
		bystander string // a node that is down all the while
	}{
		"where it was born, with another node down": {primary: "n2", bystander: "n3"},
		"after a move":                         {movedTo: "n3", primary: "n3"},
		"after a move, with its old node down": {movedTo: "n3", primary: "n3", bystander: "n2"},
		"while a standby answers":              {standbys: 1, primary: "n2"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			fleet := rig.StartFleet(t, 3, rig.OnXFS)
			front, primary := fleet.Nodes[0], fleet.Named(test.primary)
			v := front.CreateOn(image(test.standbys), "n2", "n3")
			if test.standbys > 0 {
				change(t, v, doSync, "")
			}
			if test.movedTo != "" {
				change(t, v, move, test.movedTo)
			}
			if test.bystander != "" {
				fleet.Named(test.bystander).Stop()
			}

			for name, call := range map[string]func() error{
				"get": func() error {
					_, err := front.Controller.ControllerGetVolume(front.Context(), &csi.ControllerGetVolumeRequest{VolumeId: v.ID})
					return err
				},
				"expand":   func() error { _, err := v.Expand(128 * rig.MiB); return err },
				"snapshot": func() error { _, err := v.Snapshot("s", nil); return err },
			} {
				if err := duringRestart(t, front, primary, call); err != nil {
					t.Errorf("%s: %v", name, err)
				}
			}
		})
	}
}

func TestACreateRidesOutARestartOfTheOnlyNodeForItsStandby(t *testing.T) {
	nodes := start(t, 2, rig.OnXFS)
	var v rig.Volume
	rig.Check(t, duringRestart(t, nodes[0], nodes[1], func() (err error) {
		v, err = nodes[0].TryCreateOn(image(1), "n1")
		return err
	}))
	wantTopology(t, v, "n1", "n2")
}

func TestAListHasTheSnapshotsThatAVolumeHasLeftOnANodeThatRestarts(t *testing.T) {
	nodes := start(t, 2, rig.OnXFS)
	v := nodes[0].CreateOn(image(0), "n2")
	snapshot, err := v.Snapshot("s", nil)
	rig.Check(t, err)
	change(t, v, move, "n1")

	var ids []string
	rig.Check(t, duringRestart(t, nodes[0], nodes[1], func() (err error) {
		ids, err = v.TrySnapshots()
		return err
	}))
	if !slices.Equal(ids, []string{snapshot}) {
		t.Fatalf("its snapshots are %q, want %s", ids, snapshot)
	}
	nodes[1].Kill()
	_, err = v.TrySnapshots()
	rig.WantError(t, err, codes.Unavailable, "n2")
}
