package replication

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/replication/home"
	"github.com/hostpath-csi/hostpath-csi/internal/replication/ownership"
	"github.com/hostpath-csi/hostpath-csi/internal/replication/protocol"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/moments"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

func TestWhichCopiesFailoverAutoLeavesToAPerson(t *testing.T) {
	const day = 24 * time.Hour
	for name, test := range map[string]struct {
		age, silent time.Duration
		want        bool
	}{
		"in step when the primary died":     {2 * time.Minute, time.Minute, false},
		"the orchestrator took its time":    {11 * time.Minute, 10 * time.Minute, false},
		"late when the primary died":        {6 * time.Minute, time.Minute, true},
		"the standby was down for days":     {3 * day, time.Minute, true},
		"the standby was cut off for a day": {day, day, true},
	} {
		if got := lags(test.age, test.silent, time.Minute); got != test.want {
			t.Errorf("%s: got %t", name, got)
		}
	}
}

func TestWhichNodeTheAdviceNames(t *testing.T) {
	home := func(role ownership.Role, presence volume.Presence, serial uint64) protocol.Reply {
		rec := &state.Volume{}
		rec.SetHome(ownership.Home{Node: "self", Role: role, History: ownership.History{{Branch: "x", Serial: serial}}})
		return protocol.Reply{Statement: protocol.Statement{Record: rec}, Presence: presence}
	}
	primary, older, newer := home(ownership.Primary, volume.AsPrimary, 2), home(ownership.Standby, volume.AsStandby, 1), home(ownership.Standby, volume.AsStandby, 2)
	emptied := primary
	emptied.NoCopy, emptied.Fault = true, "its data is gone"
	for name, test := range map[string]struct {
		answers map[string]protocol.Reply
		want    string
	}{
		"the primary":                      {map[string]protocol.Reply{"a": newer, "b": primary}, "b"},
		"the newer standby":                {map[string]protocol.Reply{"a": older, "b": newer, "c": emptied}, "b"},
		"a standby before a move's copy":   {map[string]protocol.Reply{"a": {Presence: volume.OldCopy}, "b": older}, "b"},
		"neither a tombstone nor a record": {map[string]protocol.Reply{"a": {Presence: volume.DeletedHere}, "b": emptied}, ""},
	} {
		if got, _ := bestHolder(test.answers); got != test.want {
			t.Errorf("%s: got %q", name, got)
		}
	}
}

func TestOnlyAQuickStandbyWithRoomGetsDraftsThatASpoolCouldHold(t *testing.T) {
	synctest.Test(t, testDrafts)
}

func testDrafts(t *testing.T) {
	const mib = 1 << 20
	var l link
	want := func(when string, isWanted bool) {
		t.Helper()
		if l.needsDraft(home.Backlog{Bytes: 100 * mib, IsMounted: true}) != isWanted {
			t.Errorf("%s: a draft is needed: %t", when, !isWanted)
		}
		if !l.needsDraft(home.Backlog{Bytes: 900 * mib, IsMounted: true, IsLong: true}) ||
			l.needsDraft(home.Backlog{Bytes: mib, IsMounted: true}) || l.needsDraft(home.Backlog{Bytes: 900 * mib}) {
			t.Errorf("%s: it goes by the link for a backlog that is long, short or of an idle volume", when)
		}
	}
	want("at first", false)
	l.note(home.Delta{}, 200*mib, time.Second)
	want("after a quick delta", true)
	l.note(home.Delta{}, mib, time.Second)
	l.note(home.Delta{Base: moments.NewDraft(ownership.Moment{})}, 20*mib, time.Minute)
	want("after deltas that say nothing of the link", true)
	l.hasCaptureFailed = true
	want("after a capture has failed", false)
	l.hasCaptureFailed = false
	if !l.noteFull() || l.noteFull() {
		t.Error("a standby that lacks room is not tried again exactly once")
	}
	l.note(home.Delta{}, 200*mib, time.Second)
	want("after a lack of room", false)
	time.Sleep(time.Hour)
	want("long after that", true)
	l.note(home.Delta{}, 200*mib, 20*time.Second)
	want("after a slow delta", false)
}
