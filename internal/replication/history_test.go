package replication

import (
	"fmt"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/replication/history"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// snapshot gives the node a new snapshot. Its name is one hexadecimal digit.
func (n *testNode) snapshot(name string, maker state.Maker) *state.Snapshot {
	rec := &state.Snapshot{
		Meta: state.Meta{BornOn: n.node, Maker: maker}, Phase: state.Ready, Layered: true,
		ID: volumeUUID[:35] + name, Name: name, VolumeID: volumeUUID, Created: time.Now().UnixNano(),
	}
	n.history.edit(func() { n.history.records[rec.ID] = rec })
	return rec
}

func wantSnapshots(t *testing.T, want string, nodes ...*testNode) {
	t.Helper()
	synctest.Wait()
	for _, n := range nodes {
		var got string
		for _, rec := range n.history.Records(volumeID) {
			got += rec.Name
		}
		if got != want {
			t.Fatalf("%s has the snapshots %q, want %q", n.node, got, want)
		}
	}
}

func TestEveryHomeGetsTheSnapshotsAndNoOtherNodeDoes(t *testing.T) {
	inBubble(t, func(t *testing.T, n1, n2, n3 *testNode) {
		n1.create(manual, n2)
		n1.snapshot("1", state.User)
		n1.sync()
		wantSnapshots(t, "1", n1, n2)
		wantSnapshots(t, "", n3)

		n2.snapshot("2", state.Divergence)
		sleep(2 * interval)
		wantSnapshots(t, "12", n1, n2)

		_, err := n1.service.AddStandby(t.Context(), to(n3))
		n1.check(err)
		wantSnapshots(t, "12", n3)
	})
}

func TestADeleteReachesAHomeThatWasDownAndIsNotUndoneByIt(t *testing.T) {
	inBubble(t, func(t *testing.T, n1, n2, _ *testNode) {
		n1.create(manual, n2)
		first := n1.snapshot("1", state.User)
		n1.snapshot("2", state.User)
		n1.sync()
		n2.kill()
		n1.check(n1.history.Remove(t.Context(), first, state.Deleted))
		sleep(time.Hour)
		n2.start()
		sleep(history.LongestWait)
		wantSnapshots(t, "2", n1, n2)
	})
}

func TestASnapshotThatOneHomeHasLostStaysOnTheOtherAndComesBack(t *testing.T) {
	inBubble(t, func(t *testing.T, n1, n2, _ *testNode) {
		n1.create(manual, n2)
		lost, damaged := n1.snapshot("1", state.User), n1.snapshot("2", state.User)
		n1.sync()
		n1.history.edit(func() {
			delete(n1.history.records, lost.ID)
			n1.history.damaged[damaged.ID] = true
		})
		sleep(history.LongestWait)
		wantSnapshots(t, "12", n1, n2)
		if !n1.history.IsSound(damaged) {
			t.Error("the damaged snapshot has not been replaced")
		}
	})
}

func TestOneScheduleExpiresTheSnapshotsOfAllHomes(t *testing.T) {
	inBubble(t, func(t *testing.T, n1, n2, _ *testNode) {
		n1.create(map[string]string{volume.SyncIntervalKey: interval.String(), volume.ScheduleKey: "hourly=3"}, n2)
		n1.snapshot("0", state.User)
		for i := 1; i <= 8; i++ {
			sleep(time.Hour)
			[]*testNode{n1, n2}[i%2].snapshot(fmt.Sprint(i), state.Schedule)
		}
		sleep(2 * history.LongestWait)
		wantSnapshots(t, "0678", n1, n2)
	})
}

func TestAFormerHomeKeepsASnapshotUntilEveryHomeHasASoundCopy(t *testing.T) {
	inBubble(t, func(t *testing.T, n1, n2, _ *testNode) {
		n1.create(manual, n2)
		n1.history.edit(func() { n1.history.refusal = volume.ErrNoRoom.Errorf("the disk is full") })
		n2.snapshot("1", state.Divergence)
		sleep(2 * interval)
		if got := n1.problem(); got != volume.SnapshotsNotCopied {
			t.Errorf("the primary's problem is %q", got)
		}
		n1.check(n1.service.RemoveStandby(t.Context(), to(n2)))
		sleep(time.Hour)
		n2.want("", "")
		wantSnapshots(t, "1", n2)

		n1.history.edit(func() { n1.history.refusal = nil })
		sleep(time.Hour)
		wantSnapshots(t, "1", n1)
		wantSnapshots(t, "", n2)
	})
}

func TestAHomeWithoutSnapshotsHearsOfThoseThatAFormerHomeHas(t *testing.T) {
	inBubble(t, func(t *testing.T, n1, n2, n3 *testNode) {
		n1.create(manual, n2)
		n3.snapshot("1", state.User)
		sleep(3 * interval)
		wantSnapshots(t, "1", n1, n2)
		wantSnapshots(t, "", n3)
	})
}

func TestCopiesAreVerifiedWeeklyThroughRestarts(t *testing.T) {
	inBubble(t, func(t *testing.T, n1, n2, _ *testNode) {
		const week = 7 * 24 * time.Hour
		n1.create(onRequest, n2)
		var gaps []time.Duration
		for range 5 {
			sleep(3 * 24 * time.Hour)
			n1.kill()
			n1.start()
		}
		ended := read(n1.fakeStore, func() []time.Time { return n1.verifier.ended })
		for i := 1; i < len(ended); i++ {
			gaps = append(gaps, ended[i].Sub(ended[i-1]))
		}
		if !slices.Equal(gaps, []time.Duration{week, week}) || len(n2.verifier.ended) > 0 {
			t.Errorf("the primary has verified at %v, and the standby at %v", ended, n2.verifier.ended)
		}
	})
}
