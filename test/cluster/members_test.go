package cluster_test

import (
	"errors"
	"slices"
	"strings"
	"testing"

	"google.golang.org/grpc/codes"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

func wantOutput(t *testing.T, in *rig.Node, code int, words []string, args ...string) {
	t.Helper()
	cmd := in.Command(args...)
	out, _ := cmd.CombinedOutput()
	if cmd.ProcessState.ExitCode() != code || slices.ContainsFunc(words, func(word string) bool { return !strings.Contains(string(out), word) }) {
		t.Errorf("%q on %s: want code %d and %q, got %v:\n%s", args, in.NodeID, code, words, cmd.ProcessState, out)
	}
}

func TestANodeThatHeldAnythingIsMissedAndBlocksNoCreate(t *testing.T) {
	f := newFleet(t)
	nodes := f.StartIdle(4)
	nodes[0].CreateOn(named("db"), "n2")
	gone := nodes[0].CreateOn(named("gone"), "n3")
	rig.Check(t, second(gone.Snapshot("only-a-snapshot", nil)))
	rig.Check(t, gone.Delete())
	for _, node := range nodes[1:] {
		node.Kill()
	}
	f.List(nodes[0])
	nodes[0].Restart()

	// Instances that never met the nodes learn of them too.
	newcomer := f.Prepare("n5").Start()
	f.List(nodes[0], newcomer)
	for _, in := range []*rig.Node{nodes[0], f.PrepareGateway().Start(), newcomer} {
		wantOutput(t, in, 5, []string{"n2: it is missing", "n3: it is missing"}, "volume", "list")
		wantOutput(t, in, 1, []string{"n2: it is missing", "node forget"}, "doctor")
		rig.WantError(t, tryList(in), codes.Unavailable, "missing")
		if listed := in.Run("node", "list"); strings.Contains(listed, "n4") || strings.Count(listed, "  missing\n") != 2 {
			t.Errorf("n4 held nothing, and n2 and n3 did:\n%s", listed)
		}
	}
	twin := nodes[0].Create(named("db"))

	f.List(nodes[0], nodes[1].Start(), nodes[2].Start(), newcomer)
	wantOutput(t, nodes[0], 0, []string{`"db" is the name of`, twin.ID, "@n2"}, "doctor")
}

func TestAForgottenNodeLetsGoAndReturnsWhole(t *testing.T) {
	for name, stillListed := range map[string]bool{"still listed": true, "no longer listed": false} {
		t.Run(name, func(t *testing.T) {
			f := newFleet(t)
			nodes := f.StartIdle(4)
			front, lost, absent := nodes[0], nodes[2], nodes[3]
			v := lost.CreateOn(named("db"), "n3")
			rig.Write(t, v.Path()+"/file", "kept")
			snapshot, err := v.Snapshot("s", nil)
			rig.Check(t, err)
			wantOutput(t, front, 4, []string{"answers"}, "node", "forget", "n3")

			lost.Kill()
			absent.Stop()
			if !stillListed {
				f.List(nodes[0], nodes[1], absent)
			}
			rig.WantError(t, v.On(front).Delete(), codes.Unavailable, "node forget")
			wantOutput(t, front, 0, []string{"told n1, n2", "have not been told"}, "node", "forget", "n3")
			wantOutput(t, front, 0, []string{"no node had heard of"}, "node", "forget", "n33")
			front.Restart()
			for _, in := range []*rig.Node{absent.Start(), f.PrepareGateway().Start(), front, nodes[1]} {
				rig.Check(t, errors.Join(v.On(in).Delete(), in.DeleteSnapshot(snapshot), tryList(in)))
				rig.WantError(t, get(in, v), codes.NotFound, "forgotten")
				wantOutput(t, in, 0, nil, "doctor")
			}
			front.Create(named("new"))

			f.List(nodes...)
			lost.Start()
			sandbox.Await(t, "the volume is back", func() bool { return get(front, v) == nil && slices.Contains(front.List(), v.ID) })
			rig.WantFile(t, v.Path()+"/file", "kept")
			lost.Stop()
			rig.WantError(t, v.On(front).Delete(), codes.Unavailable, "n3")
		})
	}
}
