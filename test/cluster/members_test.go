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

func wantOutput(t *testing.T, in *instance, code int, words []string, args ...string) {
	t.Helper()
	cmd := in.Command(args...)
	out, _ := cmd.CombinedOutput()
	if cmd.ProcessState.ExitCode() != code || slices.ContainsFunc(words, func(word string) bool { return !strings.Contains(string(out), word) }) {
		t.Errorf("%q on %s: want code %d and %q, got %v:\n%s", args, in.NodeID, code, words, cmd.ProcessState, out)
	}
}

func TestANodeThatHeldAnythingIsMissedAndBlocksNoCreate(t *testing.T) {
	f := newFleet(t)
	nodes := f.nodes(4)
	nodes[0].createOn("n2", named("db"))
	gone := nodes[0].createOn("n3", named("gone"))
	rig.Check(t, second(gone.Snapshot("only-a-snapshot", nil)))
	rig.Check(t, gone.Delete())
	for _, node := range nodes[1:] {
		node.Kill()
	}
	f.list(nodes[0].address)
	nodes[0].Restart()

	// Instances that never met the nodes learn of them too.
	newcomer := f.prepare("n5").start()
	f.list(nodes[0].address, newcomer.address)
	for _, in := range []*instance{nodes[0], f.prepareGateway().start(), newcomer} {
		wantOutput(t, in, 5, []string{"n2: it is missing", "n3: it is missing"}, "volume", "list")
		wantOutput(t, in, 1, []string{"n2: it is missing", "node forget"}, "doctor")
		rig.WantError(t, in.tryList(), codes.Unavailable, "missing")
		if listed := in.Run("node", "list"); strings.Contains(listed, "n4") || strings.Count(listed, "  missing\n") != 2 {
			t.Errorf("n4 held nothing, and n2 and n3 did:\n%s", listed)
		}
	}
	twin := nodes[0].Create(named("db"))

	f.list(addresses(nodes[0], nodes[1].start(), nodes[2].start(), newcomer)...)
	wantOutput(t, nodes[0], 0, []string{`"db" is the name of`, twin.ID, "@n2"}, "doctor")
}

func TestAForgottenNodeLetsGoAndReturnsWhole(t *testing.T) {
	for name, stillListed := range map[string]bool{"still listed": true, "no longer listed": false} {
		t.Run(name, func(t *testing.T) {
			f := newFleet(t)
			nodes := f.nodes(4)
			front, lost, absent := nodes[0], nodes[2], nodes[3]
			v := lost.createOn("n3", named("db"))
			rig.Write(t, v.Path()+"/file", "kept")
			snapshot, err := v.Snapshot("s", nil)
			rig.Check(t, err)
			wantOutput(t, front, 4, []string{"answers"}, "node", "forget", "n3")

			lost.Kill()
			absent.Stop()
			if !stillListed {
				f.list(addresses(nodes[0], nodes[1], absent)...)
			}
			rig.WantError(t, front.via(v).Delete(), codes.Unavailable, "node forget")
			wantOutput(t, front, 0, []string{"told n1, n2", "have not been told"}, "node", "forget", "n3")
			wantOutput(t, front, 0, []string{"no node had heard of"}, "node", "forget", "n33")
			front.Restart()
			for _, in := range []*instance{absent.start(), f.prepareGateway().start(), front, nodes[1]} {
				rig.Check(t, errors.Join(in.via(v).Delete(), in.DeleteSnapshot(snapshot), in.tryList()))
				rig.WantError(t, in.get(v), codes.NotFound, "forgotten")
				wantOutput(t, in, 0, nil, "doctor")
			}
			front.Create(named("new"))

			f.list(addresses(nodes...)...)
			lost.start()
			sandbox.Await(t, "the volume is back", func() bool { return front.get(v) == nil && slices.Contains(front.List(), v.ID) })
			rig.WantFile(t, v.Path()+"/file", "kept")
			lost.Stop()
			rig.WantError(t, front.via(v).Delete(), codes.Unavailable, "n3")
		})
	}
}
