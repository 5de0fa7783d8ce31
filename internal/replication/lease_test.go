package replication

import (
	"errors"
	"testing"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/cluster/transport"
	"github.com/hostpath-csi/hostpath-csi/internal/replication/fencing"
	"github.com/hostpath-csi/hostpath-csi/internal/replication/lease"
	"github.com/hostpath-csi/hostpath-csi/internal/replication/ownership"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

// renew is the operator's answer to a report of now. A new token has every volume doubted.
func (n *testNode) renew(token string) fencing.Stamp {
	stamp, since := n.service.leases.Ask()
	n.service.leases.Renew(fencing.Renewal{Asked: stamp, Token: token, Since: since, DoubtsAll: true})
	return stamp
}

// operate has the operator renew some nodes for a time.
func operate(d time.Duration, token string, nodes ...*testNode) {
	for end := time.Now().Add(d); time.Now().Before(end); sleep(time.Second) {
		for _, n := range nodes {
			n.renew(token)
		}
	}
}

func (n *testNode) wantWrites(want writeState) {
	n.net.t.Helper()
	if got := n.writes(); got != want {
		n.net.t.Fatalf("the verdict on %s's writes is %d, want %d", n.node, got, want)
	}
}

func (net *network) isolate(node string) {
	net.setIntercept(func(c sentCall, _ bool) error {
		if c.from == node || c.to == node {
			return transport.NoAnswer("cut off")
		}
		return nil
	})
}

// withLease has a volume with failover=auto mounted on n1, under an operator.
func withLease(t *testing.T, standbys int, test func(t *testing.T, n1, n2, n3 *testNode)) {
	inBubble(t, func(t *testing.T, n1, n2, n3 *testNode) {
		n1.create(map[string]string{volume.FailoverKey: "auto", volume.SyncIntervalKey: "10s"}, []*testNode{n2, n3}[:standbys]...)
		operate(20*time.Second, "first", n1, n2, n3)
		n1.mustMount("")
		test(t, n1, n2, n3)
	})
}

func (n *testNode) order(revoked fencing.Stamp) error {
	return n.service.FailOver(n.net.t.Context(), volumeID, 0, 0, revoked)
}

func TestEitherTheOperatorOrAllStandbysRenewALease(t *testing.T) {
	withLease(t, 2, func(t *testing.T, n1, _, n3 *testNode) {
		sleep(time.Minute)
		n1.wantWrites(allow)
		n3.kill()
		operate(time.Minute, "first", n1)
		n1.wantWrites(allow)

		sleep(lease.Length)
		if n1.wantWrites(hold); n1.problem() != volume.WritesHeld {
			t.Fatalf("the problem is %q", n1.problem())
		}
		_, err := n1.mount()
		wantError(t, err, volume.ErrUnavailable, "failover=manual")
		operate(time.Second, "first", n1)
		n1.wantWrites(allow)
	})
}

func TestNothingIsFencedBeforeAnOperatorIsHeard(t *testing.T) {
	inBubble(t, func(_ *testing.T, n1, n2, _ *testNode) {
		n1.create(map[string]string{volume.FailoverKey: "auto"}, n2)
		n1.mustMount("")
		n2.kill()
		sleep(time.Hour)
		n1.wantWrites(allow)
	})
}

func TestARestartNeitherEndsALeaseNorAHold(t *testing.T) {
	withLease(t, 1, func(_ *testing.T, n1, n2, _ *testNode) {
		operate(3*time.Second, "first", n1)
		n2.kill()
		n1.kill()
		n1.start()
		sleep(lease.Length / 2)
		n1.wantWrites(allow)
		sleep(lease.Length / 2)
		n1.wantWrites(hold)
		n1.kill()
		n1.start()
		sleep(time.Second)
		n1.wantWrites(hold)
		n2.start()
		sleep(2 * lease.Interval)
		n1.wantWrites(allow)
	})
}

func TestAStandbyIsPromotedOnlyAfterThePrimaryHoldsItsWrites(t *testing.T) {
	withLease(t, 1, func(t *testing.T, n1, n2, _ *testNode) {
		early := n2.renew("first")
		sleep(2 * lease.Interval)
		n1.net.isolate("n1")
		sleep(time.Second)
		revoked := n2.renew("first")
		for n2.order(revoked) != nil {
			if err := n2.order(early); err == nil {
				t.Fatal("an order from before the last promise was carried out")
			}
			sleep(fencing.Interval)
		}
		n1.wantWrites(hold)
		n2.want(ownership.Primary, "")

		// The operator alone cannot end the hold, even after a restart.
		operate(5*time.Second, "second", n1)
		n1.kill()
		n1.start()
		operate(time.Minute, "second", n1)
		n1.wantWrites(hold)
		n1.net.setIntercept(nil)
		sleep(2 * lease.Interval)
		n1.wantWrites(refuse)
		n1.unmount()
		sleep(time.Second)
		n1.wantWrites(allow)
	})
}

func TestStandbysEndADoubt(t *testing.T) {
	withLease(t, 1, func(t *testing.T, n1, n2, _ *testNode) {
		revoked := n2.renew("first")
		operate(5*time.Second, "second", n1)
		n1.net.isolate("n1")
		operate(time.Minute, "second", n1)
		n1.wantWrites(allow)
		if err := n2.order(revoked); !errors.Is(err, fencing.ErrOutdatedOrder) {
			t.Fatalf("a late order gave %v", err)
		}
	})
}

func TestWhereAnOperatorRunsOnlyItOrAPersonPromotes(t *testing.T) {
	withLease(t, 1, func(t *testing.T, n1, n2, _ *testNode) {
		n1.net.isolate("n2")
		operate(2*failoverAfter, "first", n1)
		_, err := n2.mount()
		wantError(t, err, volume.ErrUnavailable, "may still be renewing")
		_, err = n2.service.Promote(t.Context(), volumeID)
		n2.check(err)
		n2.mustMount("")
		// Nobody is left to renew its lease, so it needs none.
		sleep(time.Hour)
		n2.wantWrites(allow)
	})
}
