package cluster_test

import (
	"fmt"
	"net"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"google.golang.org/grpc/codes"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

// wantUnavailable makes the calls at once, and checks their errors when the function it returns is called.
func wantUnavailable(t *testing.T, word string, calls ...func() error) (check func()) {
	began, errs := time.Now(), make([]error, len(calls))
	var group sync.WaitGroup
	for i, call := range calls {
		group.Go(func() { errs[i] = call() })
	}
	return func() {
		t.Helper()
		group.Wait()
		for _, err := range errs {
			rig.WantError(t, err, codes.Unavailable, word)
		}
		if took := time.Since(began); took > 30*time.Second {
			t.Fatalf("the answers took %s", took)
		}
	}
}

func TestANodeThatIsDownOrHungIsNamedAndStopsOnlyItsOwnCalls(t *testing.T) {
	for name, signal := range map[string]syscall.Signal{"killed": syscall.SIGKILL, "hung": syscall.SIGSTOP} {
		t.Run(name, func(t *testing.T) {
			nodes := newFleet(t).nodes(3)
			front := nodes[0]
			lost, fine := front.createOn("n2", named("lost")), front.createOn("n3", named("fine"))
			snapshot, err := lost.Snapshot("s", nil)
			rig.Check(t, err)

			nodes[1].Signal(signal)
			check := wantUnavailable(t, "n2", append(callsWithID(front, lost, snapshot),
				front.tryList,
				func() error { return second(lost.Snapshot("t", nil)) },
				func() error { return second(front.tryCreateOn(named("a"), "n2")) },
				func() error { return second(front.tryCreateOn(named("b"), "n2", "n3")) },
				func() error { return second(front.TryCreate(named("lost"))) },
				func() error { return second(front.tryCreateOn(rig.Spec{Name: "c", FromSnapshot: snapshot}, "n3")) },
			)...)
			rig.Check(t, front.get(fine))
			rig.Check(t, second(front.tryCreateOn(named("d"), "n1", "n3")))
			rig.Check(t, second(fine.Snapshot("u", nil)))
			check()

			// Now that the node is known to be out, a call that waited for it would take seconds.
			check = wantUnavailable(t, "topology", func() error { return second(front.TryCreate(named("e"))) })
			began := time.Now()
			for range 20 {
				rig.Check(t, front.get(fine))
			}
			if took := time.Since(began); took > 4*time.Second {
				t.Fatalf("20 calls for n3 took %s", took)
			}
			check()

			nodes[1].Restart()
			sandbox.Await(t, "n2 is used again", func() bool { return front.get(lost) == nil })
		})
	}
}

func TestAnAddressThatAcceptsAndSaysNothingIsNamed(t *testing.T) {
	f := newFleet(t)
	nodes := f.nodes(2)
	mute, err := net.Listen("tcp", rig.FreeAddress(t))
	rig.Check(t, err)
	defer func() { _ = mute.Close() }()
	f.list(append(addresses(nodes...), mute.Addr().String())...)

	v := nodes[0].createOn("n2", named("v"))
	v.ID = v.UUID() + "@n9"
	wantUnavailable(t, mute.Addr().String(), nodes[0].tryList, v.Delete, func() error { return second(nodes[0].TryCreate(named("w"))) })()
}

func TestACallMayTakeLongerThanASilentPeerIsGiven(t *testing.T) {
	f := newFleet(t)
	front, owner := f.prepareGateway().start(), f.prepare("n1")
	owner.Plugin("slow", rig.Script("sleep 8", ""))
	f.list(owner.start().address)
	front.createOn("n1", rig.Spec{Name: "v", Params: rig.Params{"plugin": "slow"}})
}

func TestACallRidesOutARestartOnANewAddress(t *testing.T) {
	f := newFleet(t)
	nodes := f.nodes(2)
	v, stale := nodes[0].createOn("n2", named("v")), nodes[1].address
	nodes[1].Stop()
	done := make(chan error)
	go func() { done <- nodes[0].get(v) }()
	sandbox.Await(t, "n1 misses n2", func() bool { return strings.Contains(nodes[0].Log(), "does not answer") })
	nodes[1].address = rig.FreeAddress(t)
	f.list(append(addresses(nodes...), stale)...)
	nodes[1].start()
	rig.Check(t, <-done)

	// The old address is still listed, but is known to hide no node.
	nodes[0].Create(named("w"))
	if ids := nodes[0].List(); len(ids) != 2 {
		t.Fatal(ids)
	}
}

func TestANodeDoesNotAnswerForTheLastHolderOfItsAddress(t *testing.T) {
	f := newFleet(t)
	nodes := f.nodes(2)
	front := f.prepareGateway().start()
	a, b := front.createOn("n1", named("a")), front.createOn("n2", named("b"))
	for _, node := range nodes {
		node.Kill()
	}
	nodes[0].address, nodes[1].address = nodes[1].address, nodes[0].address
	nodes[0].start()
	rig.WantError(t, b.Delete(), codes.Unavailable, "n2")
	nodes[1].start()
	for i, v := range []rig.Volume{a, b} {
		rig.Check(t, v.Delete())
		if left := nodes[i].Entries("volumes"); len(left) > 0 {
			t.Fatalf("%s still has %q", nodes[i].NodeID, left)
		}
	}
}

func TestTwoNodesWithOneIDAreReportedAndNeitherIsUsed(t *testing.T) {
	f := newFleet(t)
	nodes := f.nodes(2)
	v, fine := nodes[0].createOn("n2", named("v")), nodes[1].createOn("n1", named("fine"))
	twin := f.prepare("n2").start()
	f.list(addresses(append(nodes, twin)...)...)
	for _, in := range append(nodes, twin) {
		rig.WantError(t, in.tryList(), codes.Unavailable, `"n2"`, "--node-id")
		rig.WantError(t, in.via(v).Delete(), codes.Unavailable, `"n2"`, "--node-id")
		rig.WantError(t, second(in.tryCreateOn(named("w"), "n2")), codes.Unavailable, `"n2"`, "--node-id")
		rig.Check(t, in.get(fine))
	}
	rig.WantError(t, v.Delete(), codes.Unavailable, twin.address, nodes[1].address)
	twin.Stop()
	rig.Check(t, nodes[0].get(v))
}

func TestAnUnknownNodeIsNeverTakenForAMissingVolume(t *testing.T) {
	nodes := newFleet(t).nodes(2)
	v := nodes[0].createOn("n2", named("v"))
	v.ID = fmt.Sprint(v.UUID(), "@n9")
	wantUnavailable(t, `"n9" cannot be reached: no peer answers by that name (found n1, n2)`,
		v.Delete, func() error { return second(nodes[0].tryCreateOn(named("w"), "n9")) })()
}
