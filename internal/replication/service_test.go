package replication

import (
	"context"
	"errors"
	"slices"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc/status"

	"github.com/hostpath-csi/hostpath-csi/internal/cluster/transport"
	"github.com/hostpath-csi/hostpath-csi/internal/replication/ownership"
	"github.com/hostpath-csi/hostpath-csi/internal/replication/protocol"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

const interval = time.Minute

var (
	manual    = map[string]string{volume.SyncIntervalKey: interval.String()}
	onRequest = map[string]string{volume.SyncIntervalKey: "1000h"}
	automatic = map[string]string{volume.SyncIntervalKey: interval.String(), volume.FailoverKey: "auto"}

	errOtherVersion = transport.OtherVersion("it is unreachable until it is upgraded")
)

func TestASyncRunsAtEachIntervalAndSendsOnlyChanges(t *testing.T) {
	inBubble(t, func(t *testing.T, n1, n2, _ *testNode) {
		n1.create(manual, n2)
		sleep(untilNextSync(volumeUUID, interval))
		held := ""
		for _, data := range []string{"one", "two", "two", "three"} {
			n1.write(data)
			sleep(interval - time.Second)
			n2.want(ownership.Standby, held)
			sleep(time.Second)
			n2.want(ownership.Standby, data)
			held = data
		}
		if len(n2.shipments) != 4 {
			t.Fatalf("want a first copy and three deltas, got %v", n2.shipments)
		}
		for i, s := range n2.shipments[1:] {
			if s.Base != n2.shipments[i].Moment {
				t.Errorf("%v does not build on %v", s.Delta, n2.shipments[i].Moment)
			}
		}
		if len(n1.moments) != 1 || len(n2.moments) != 1 {
			t.Errorf("old moments are left: %v and %v", n1.moments, n2.moments)
		}
	})
}

func TestAFailedSyncIsRetriedWithABackoff(t *testing.T) {
	inBubble(t, func(t *testing.T, n1, n2, n3 *testNode) {
		n1.create(manual, n2, n3)
		n2.kill()
		n1.write("while n2 is down")
		first := time.Now().Add(untilNextSync(volumeUUID, interval))
		var attempts []int
		n1.net.setIntercept(func(c sentCall, _ bool) error {
			if c == (sentCall{"n1", "n2", "Exchange"}) {
				attempts = append(attempts, int(time.Since(first)/time.Second))
			}
			return nil
		})
		sleep(time.Until(first) + 70*time.Second)
		n1.net.setIntercept(nil)
		if want := []int{0, 1, 3, 7, 15, 31, 47, 63}; !slices.Equal(attempts, want) {
			t.Errorf("attempts at %v seconds, want %v", attempts, want)
		}
		n3.want(ownership.Standby, "while n2 is down")
		if got := n1.problem(); got != volume.StandbyLagging {
			t.Errorf("the problem is %q", got)
		}

		n2.start() // Its first check ends the backoff, of which nine seconds are left.
		sleep(time.Second)
		n2.want(ownership.Standby, "while n2 is down")
		if got := n1.problem(); got != "" {
			t.Errorf("the problem is still %q", got)
		}
	})
}

func TestADeltaThatFailsOnThePrimaryIsNotKept(t *testing.T) {
	inBubble(t, func(t *testing.T, n1, n2, _ *testNode) {
		n1.create(manual, n2)
		n1.write("cut off")
		unreadable := errors.New("the disk cannot be read")
		n1.set(func() { n1.sendErr = unreadable })
		wantError(t, n1.service.Sync(t.Context(), to(n1)), unreadable, `"n2"`)
		n2.want(ownership.Standby, "")
	})
}

func TestASyncToAStandbyThatHangsIsEndedAndReported(t *testing.T) {
	inBubble(t, func(t *testing.T, n1, n2, _ *testNode) {
		n1.create(onRequest, n2)
		n1.write("late")
		n2.set(func() { n2.hangs = true })
		for _, limit := range []time.Duration{stallLimit, 2 * stallLimit} {
			began := time.Now()
			wantError(t, n1.service.Sync(t.Context(), to(n1)), volume.ErrUnavailable, "stopped accepting data")
			if took, problem := time.Since(began), n1.problem(); took != limit || problem != volume.StandbyLagging {
				t.Fatalf("it was ended after %s, want %s, and the problem is %q", took, limit, problem)
			}
		}
		n2.set(func() { n2.hangs = false })
		n1.sync()
		n2.want(ownership.Standby, "late")
		if got := n1.problem(); got != "" {
			t.Errorf("the problem is still %q", got)
		}
	})
}

func TestAnUnpublishWaitsForTheFinalSyncUnlessThatHangs(t *testing.T) {
	inBubble(t, func(t *testing.T, n1, n2, n3 *testNode) {
		n1.create(onRequest, n2, n3)
		n1.write("final")
		n3.set(func() { n3.hangs = true })
		began := time.Now()
		n1.service.AwaitFinalSync(t.Context(), volumeID)
		if took := time.Since(began); took < finalSyncStall || took > finalSyncStall+time.Second {
			t.Errorf("it has waited for %s", took)
		}
		n2.want(ownership.Standby, "final")
	})
}

func TestTheBandwidthLimitHoldsForSyncsButNotForAHandover(t *testing.T) {
	inBubble(t, func(t *testing.T, n1, n2, _ *testNode) {
		n1.kill()
		n1.bandwidth = throttledBytes
		n1.start()
		n1.create(onRequest, n2)
		n1.write(strings.Repeat("a", 11*throttledBytes))
		began := time.Now()
		n1.sync()
		if took := time.Since(began).Round(time.Second); took != 10*time.Second {
			t.Errorf("the sync took %s", took)
		}
		last := strings.Repeat("b", 11*throttledBytes)
		n1.write(last)
		began = time.Now()
		n2.mustMount(last)
		if took := time.Since(began); took != 0 {
			t.Errorf("the handover took %s", took)
		}
	})
}

func TestAMountOnAStandbyHandsTheVolumeOver(t *testing.T) {
	inBubble(t, func(t *testing.T, n1, n2, _ *testNode) {
		n1.create(manual, n2)
		n1.mustMount("")
		n1.write("first")
		began := time.Now()
		_, err := n2.mount()
		wantError(t, err, volume.ErrPrecondition, "stop the workload there")
		if took := time.Since(began); took != inUseWait {
			t.Errorf("the mount waited for %s", took)
		}

		time.AfterFunc(5*time.Second, func() {
			n1.mu.Lock()
			defer n1.mu.Unlock()
			n1.data, n1.mounted = "last", false
		})
		n2.mustMount("last")
		n1.want(ownership.Standby, "last")
		n2.write("on n2")
		sleep(workloadStart)
		n1.want(ownership.Standby, "on n2")
	})
}

func TestAnUnfitStandbyIsNotHandedTheVolume(t *testing.T) {
	inBubble(t, func(t *testing.T, n1, n2, _ *testNode) {
		n1.create(manual, n2)
		n2.set(func() { n2.unfit = errors.New("its plugin is broken") })
		_, err := n2.mount()
		wantError(t, err, volume.ErrPrecondition, "its plugin is broken")
		n1.want(ownership.Primary, "")
	})
}

func TestAGrantWhoseReplyIsLostIsDeliveredLater(t *testing.T) {
	inBubble(t, func(t *testing.T, n1, n2, _ *testNode) {
		n1.create(manual, n2)
		n1.write("granted")
		n1.net.setIntercept(func(sentCall, bool) error {
			if n1.Record(volumeID).IsStandby() {
				return transport.NoAnswer("the network has failed")
			}
			return nil
		})
		_, err := n2.mount()
		wantError(t, err, volume.ErrUnavailable, "the network has failed")
		n1.want(ownership.Standby, "granted")
		n2.want(ownership.Standby, "granted")

		n1.net.setIntercept(nil)
		sleep(slowCheck)
		n2.want(ownership.Primary, "granted")
	})
}

func TestAStopHandsAnIdleVolumeOver(t *testing.T) {
	inBubble(t, func(t *testing.T, n1, n2, _ *testNode) {
		n1.create(manual, n2)
		n1.write("drained")
		n1.service.Stop(t.Context())
		n1.kill()
		n2.mustMount("drained")
	})
}

func TestADeposedPrimaryKeepsItsUnsentWrites(t *testing.T) {
	inBubble(t, func(t *testing.T, n1, n2, _ *testNode) {
		n1.create(manual, n2)
		n1.mustMount("")
		n1.write("sent")
		n1.sync()
		synced := time.Now()
		_, err := n2.service.Promote(t.Context(), volumeID)
		wantError(t, err, volume.ErrPrecondition, "answers, so nothing need be lost")

		n1.kill()
		n1.write("unsent")
		sleep(time.Hour)
		_, err = n2.mount()
		wantError(t, err, volume.ErrUnavailable, "volume promote "+volumeID+" n2")
		asOf, err := n2.service.Promote(t.Context(), volumeID)
		if err != nil || !asOf.Equal(synced) {
			t.Fatalf("promoted as of %v, want %v: %v", asOf, synced, err)
		}
		n2.mustMount("sent")
		n2.write("new history")

		n1.start()
		sleep(2 * interval)
		n1.want(ownership.Deposed, "sent")
		_, err = n1.mount()
		wantError(t, err, volume.ErrPrecondition, "has been promoted")
		n1.unmount()
		sleep(fastCheck + time.Second)
		n1.want(ownership.Standby, "new history")
		if !slices.Equal(n1.diverged, []string{"unsent"}) || len(n2.diverged) > 0 {
			t.Errorf("n1 has kept %q, and n2 %q", n1.diverged, n2.diverged)
		}
	})
}

func TestFailoverAutoPromotesAfterAMinute(t *testing.T) {
	inBubble(t, func(t *testing.T, n1, n2, _ *testNode) {
		n1.create(automatic, n2)
		n1.write("automatic")
		n1.sync()
		n1.kill()
		off := time.Now()
		n2.mustMount("automatic")
		if took := time.Since(off); took < time.Minute || took > time.Minute+time.Second {
			t.Fatalf("it was promoted after %s", took)
		}
	})
}

func TestFailoverAutoTakesTheNewestCopy(t *testing.T) {
	inBubble(t, func(t *testing.T, n1, n2, n3 *testNode) {
		n1.create(automatic, n2, n3)
		n3.kill()
		n1.write("only on n2")
		sleep(interval)
		n1.kill()
		n3.start()
		sleep(fastCheck)
		n3.mustMount("only on n2")
		if len(n2.diverged)+len(n3.diverged) > 0 {
			t.Errorf("n2 has kept %q, and n3 %q", n2.diverged, n3.diverged)
		}
	})
}

func TestFailoverAutoLeavesALaggingCopyToAPerson(t *testing.T) {
	inBubble(t, func(t *testing.T, n1, n2, _ *testNode) {
		n1.create(automatic, n2)
		n1.write("early")
		n1.sync()
		n2.kill()
		n1.write("late")
		sleep(volume.LongestLag(interval) + time.Second)
		n1.kill()
		n2.start()
		_, err := n2.mount()
		wantError(t, err, volume.ErrUnavailable, "may lack more")
		wantError(t, err, volume.ErrUnavailable, "volume promote "+volumeID+" n2")
		_, err = n2.service.Promote(t.Context(), volumeID)
		n2.check(err)
		n2.mustMount("early")
	})
}

// separate fails the calls between one node and the others.
func separate(n *testNode, err error, others ...string) {
	n.net.setIntercept(func(c sentCall, _ bool) error {
		if c.from == n.node && slices.Contains(others, c.to) || c.to == n.node && slices.Contains(others, c.from) {
			return err
		}
		return nil
	})
}

func TestFailoverAutoWaitsWhileAnotherStandbyHearsThePrimary(t *testing.T) {
	inBubble(t, func(t *testing.T, n1, n2, n3 *testNode) {
		n1.create(automatic, n2, n3)
		separate(n1, transport.NoAnswer("the link is down"), "n2")
		_, err := n2.mount()
		wantError(t, err, volume.ErrUnavailable, `node "n3" still hears its primary`)
		n1.want(ownership.Primary, "")
		n2.want(ownership.Standby, "")
	})
}

func TestAPrimaryOfAnotherVersionIsNeverPromotedOver(t *testing.T) {
	inBubble(t, func(t *testing.T, n1, n2, _ *testNode) {
		n1.create(automatic, n2)
		separate(n1, errOtherVersion, "n2", "n3")
		sleep(failoverAfter + 10*time.Second)
		_, err := n2.mount()
		wantError(t, err, volume.ErrUnavailable, "upgrade")
		_, err = n2.service.Promote(t.Context(), volumeID)
		wantError(t, err, volume.ErrPrecondition, "is running")
		n2.want(ownership.Standby, "")

		// If the primary then falls silent, as in the restart for its upgrade, the minute begins anew.
		n1.kill()
		n1.net.setIntercept(nil)
		off := time.Now()
		n2.mustMount("")
		if took := time.Since(off); took < failoverAfter {
			t.Fatalf("it was promoted after %s", took)
		}
	})
}

func TestAPromotionWaitsForAStandbyOfAnotherVersion(t *testing.T) {
	inBubble(t, func(t *testing.T, n1, n2, n3 *testNode) {
		n1.create(automatic, n2, n3)
		n1.kill()
		separate(n3, errOtherVersion, "n2")
		_, err := n2.mount()
		wantError(t, err, volume.ErrUnavailable, "upgrade")
		_, err = n2.service.Promote(t.Context(), volumeID)
		wantError(t, err, volume.ErrUnavailable, "may have taken it over")
		n2.want(ownership.Standby, "")
	})
}

func TestAPromotedStandbyGrowsToTheSizeThatItHasMissed(t *testing.T) {
	inBubble(t, func(t *testing.T, n1, n2, _ *testNode) {
		n1.create(manual, n2)
		n2.kill()
		_, err := n1.Expand(t.Context(), volumeID, volume.Range{Min: 1 << 30})
		n1.check(err)
		n1.kill()
		n2.start()
		_, err = n2.service.Promote(t.Context(), volumeID)
		n2.check(err)
		n1.start()
		sleep(fastCheck)
		if got := n2.Record(volumeID).Bytes; got != 1<<30 {
			t.Errorf("it has %d bytes", got)
		}
	})
}

func TestADeleteReachesAStandbyThatWasAway(t *testing.T) {
	inBubble(t, func(t *testing.T, n1, n2, n3 *testNode) {
		n1.create(manual, n2, n3)
		n1.write("doomed")
		n1.sync()
		n3.kill()
		n1.check(n1.Discard(t.Context(), volumeID))
		n2.want("", "")
		sleep(time.Hour)
		n3.want(ownership.Standby, "doomed")

		n1.kill() // The tombstone of the other standby is enough.
		n3.start()
		n3.want("", "")
		if len(n2.service.replicas.byID)+len(n3.service.replicas.byID)+len(n3.diverged) > 0 {
			t.Errorf("something is left: %v, %v, %q", n2.service.replicas.byID, n3.service.replicas.byID, n3.diverged)
		}
	})
}

func TestAPrimaryThatHasLostItsDiskDeletesNoCopy(t *testing.T) {
	inBubble(t, func(t *testing.T, n1, n2, _ *testNode) {
		n1.create(manual, n2)
		n1.write("survives")
		n1.sync()
		n1.kill()
		n1.set(func() { n1.rec = nil })
		n1.start()
		sleep(time.Hour)
		n2.want(ownership.Standby, "survives")
		if got := n2.problem(); got != volume.PrimarySilent {
			t.Errorf("the problem is %q", got)
		}
	})
}

func TestAMoveCopiesWhileInUseAndEndsOnceIdle(t *testing.T) {
	inBubble(t, func(t *testing.T, n1, n2, n3 *testNode) {
		n1.create(manual, n2)
		n1.mustMount("")
		n1.write("in use")
		moved := make(chan error)
		go func() {
			_, err := n1.service.Move(t.Context(), to(n3))
			moved <- err
		}()
		sleep(10 * time.Second)
		n1.want(ownership.Primary, "in use")
		n3.want(ownership.Standby, "in use")

		n1.write("last")
		n1.unmount()
		n1.check(<-moved)
		n1.want("", "")
		n3.want(ownership.Primary, "last")
		sleep(workloadStart)
		n2.want(ownership.Standby, "last")
		if homes := n2.Record(volumeID).Replica.View.Homes; !slices.Equal(homes, []string{"n2", "n3"}) {
			t.Errorf("the homes are %q", homes)
		}
	})
}

// Any other kind of error would count as the node's refusal, and callers would not try again.
func TestACallThatIsGivenUpOnIsUnanswered(t *testing.T) {
	for _, cause := range []error{context.DeadlineExceeded, context.Canceled} {
		inBubble(t, func(t *testing.T, n1, _, _ *testNode) {
			separate(n1, status.FromContextError(cause).Err(), "n2")
			_, err := protocol.Call(t.Context(), n1.service.peers, "n2", protocol.Statement{ID: volumeID}, protocol.Exchange)
			wantError(t, err, volume.ErrUnavailable, `node "n2"`)
			if !transport.IsUnanswered(err) {
				t.Errorf("%v counts as an answer", err)
			}
		})
	}
}

func TestAFailedSyncIsNotRetriedOnceAUsersHasDoneItsWork(t *testing.T) {
	inBubble(t, func(t *testing.T, n1, n2, _ *testNode) {
		n1.create(manual, n2)
		n1.write("asked for")
		n1.set(func() { n1.sendErr = errors.New("the disk has failed") })
		sleep(untilNextSync(volumeUUID, interval) + time.Millisecond)
		n1.set(func() { n1.sendErr = nil })
		n1.sync()
		n1.write("not yet due")
		sleep(interval / 2)
		n2.want(ownership.Standby, "asked for")
		sleep(interval)
		n2.want(ownership.Standby, "not yet due")
	})
}
