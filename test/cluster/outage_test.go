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
			nodes := newFleet(t).StartIdle(3)
			front := nodes[0]
			lost, fine := front.CreateOn(named("lost"), "n2"), front.CreateOn(named("fine"), "n3")
			snapshot, err := lost.Snapshot("s", nil)
			rig.Check(t, err)

			nodes[1].Signal(signal)
			check := wantUnavailable(t, "n2", append(callsWithID(front, lost, snapshot),
				func() error { return tryList(front) },
				func() error { return second(lost.Snapshot("t", nil)) },
				func() error { return second(front.TryCreateAmong(named("a"), "n2")) },
				func() error { return second(front.TryCreateAmong(named("b"), "n2", "n3")) },
				func() error { return second(front.TryCreate(named("lost"))) },
				func() error { return second(front.TryCreateAmong(rig.Spec{Name: "c", FromSnapshot: snapshot}, "n3")) },
			)...)
			rig.Check(t, get(front, fine))
			rig.Check(t, second(front.TryCreateAmong(named("d"), "n1", "n3")))
			rig.Check(t, second(fine.Snapshot("u", nil)))
			check()

			// Now that the node is known to be out, a call that waited for it would take seconds.
			check = wantUnavailable(t, "topology", func() error { return second(front.TryCreate(named("e"))) })
			began := time.Now()
			for range 20 {
				rig.Check(t, get(front, fine))
			}
			if took := time.Since(began); took > 4*time.Second {
				t.Fatalf("20 calls for n3 took %s", took)
			}
			check()

			nodes[1].Restart()
			sandbox.Await(t, "n2 is used again", func() bool { return get(front, lost) == nil })
		})
	}
}

func TestAnAddressThatAcceptsAndSaysNothingIsNamed(t *testing.T) {
	f := newFleet(t)
	nodes := f.StartIdle(2)
	mute, err := net.Listen("tcp", rig.FreeAddress(t))
	rig.Check(t, err)
	defer func() { _ = mute.Close() }()
	rig.Replace(t, f.PeersFile, append(rig.Addresses(nodes...), mute.Addr().String())...)

	v := nodes[0].CreateOn(named("v"), "n2")
	v.ID = v.UUID() + "@n9"
	wantUnavailable(t, mute.Addr().String(), func() error { return tryList(nodes[0]) }, v.Delete, func() error { return second(nodes[0].TryCreate(named("w"))) })()
}

func TestACallMayTakeLongerThanASilentPeerIsGiven(t *testing.T) {
	f := newFleet(t)
	front, owner := f.PrepareGateway().Start(), f.Prepare("n1")
	owner.Plugin("slow", rig.Script("sleep 8", ""))
	f.List(owner.Start())
	front.CreateOn(rig.Spec{Name: "v", Params: rig.Params{"plugin": "slow"}}, "n1")
}

func TestACallRidesOutARestartOnANewAddress(t *testing.T) {
	f := newFleet(t)
	nodes := f.StartIdle(2)
	v, stale := nodes[0].CreateOn(named("v"), "n2"), nodes[1].Address
	nodes[1].Stop()
	done := make(chan error)
	go func() { done <- get(nodes[0], v) }()
	sandbox.Await(t, "n1 misses n2", func() bool { return strings.Contains(nodes[0].Log(), "does not answer") })
	nodes[1].Address = rig.FreeAddress(t)
	rig.Replace(t, f.PeersFile, append(rig.Addresses(nodes...), stale)...)
	nodes[1].Start()
	rig.Check(t, <-done)

	// The old address is still listed, but is known to hide no node.
	nodes[0].Create(named("w"))
	if ids := nodes[0].List(); len(ids) != 2 {
		t.Fatal(ids)
	}
}

func TestANodeDoesNotAnswerForTheLastHolderOfItsAddress(t *testing.T) {
	f := newFleet(t)
	nodes := f.StartIdle(2)
	front := f.PrepareGateway().Start()
	a, b := front.CreateOn(named("a"), "n1"), front.CreateOn(named("b"), "n2")
	for _, node := range nodes {
		node.Kill()
	}
	nodes[0].Address, nodes[1].Address = nodes[1].Address, nodes[0].Address
	nodes[0].Start()
	rig.WantError(t, b.Delete(), codes.Unavailable, "n2")
	nodes[1].Start()
	for i, v := range []rig.Volume{a, b} {
		rig.Check(t, v.Delete())
		if left := nodes[i].Entries("volumes"); len(left) > 0 {
			t.Fatalf("%s still has %q", nodes[i].NodeID, left)
		}
	}
}

func TestTwoNodesWithOneIDAreReportedAndNeitherIsUsed(t *testing.T) {
	f := newFleet(t)
	nodes := f.StartIdle(2)
	v, fine := nodes[0].CreateOn(named("v"), "n2"), nodes[1].CreateOn(named("fine"), "n1")
	twin := f.Prepare("n2").Start()
	f.List(append(nodes, twin)...)
	for _, in := range append(nodes, twin) {
		rig.WantError(t, tryList(in), codes.Unavailable, `"n2"`, "--node-id")
		rig.WantError(t, v.On(in).Delete(), codes.Unavailable, `"n2"`, "--node-id")
		rig.WantError(t, second(in.TryCreateAmong(named("w"), "n2")), codes.Unavailable, `"n2"`, "--node-id")
		rig.Check(t, get(in, fine))
	}
	rig.WantError(t, v.Delete(), codes.Unavailable, twin.Address, nodes[1].Address)
	twin.Stop()
	rig.Check(t, get(nodes[0], v))
}

func TestAnUnknownNodeIsNeverTakenForAMissingVolume(t *testing.T) {
	nodes := newFleet(t).StartIdle(2)
	v := nodes[0].CreateOn(named("v"), "n2")
	v.ID = fmt.Sprint(v.UUID(), "@n9")
	wantUnavailable(t, `"n9" cannot be reached: no peer answers by that name (found n1, n2)`,
		v.Delete, func() error { return second(nodes[0].TryCreateAmong(named("w"), "n9")) })()
}
