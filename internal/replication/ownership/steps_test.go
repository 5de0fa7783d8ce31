package ownership_test

import (
	"cmp"
	"errors"
	"reflect"
	"strings"
	"testing"

	"github.com/hostpath-csi/hostpath-csi/internal/replication/ownership"
)

type home = ownership.Home

func term(promotions, epoch uint64, primary string) ownership.Term {
	return ownership.Term{Promotions: promotions, Epoch: epoch, Primary: primary, Copy: primary + "1"}
}

// view takes the homes as letters.
func view(in ownership.Term, origin string, version uint64, homes, arriving string) ownership.View {
	return ownership.View{Term: in, Origin: line(origin), Version: version, Homes: strings.Split(homes, ""), Arriving: arriving}
}

func at(node string, role ownership.Role, v ownership.View, branches string) home {
	return home{Node: node, Copy: node + "1", Role: role, View: v, History: line(branches)}
}

func kept(h home) home {
	h.Kept = true
	return h
}

func erased(h home) home {
	h.Erased = 5
	return h
}

func recopied(h home) home {
	h.Copy += "+"
	return h
}

// outcome is what a step returns.
type outcome struct {
	home home
	err  error
}

func tried(h home, err error) outcome { return outcome{h, err} }
func gives(h home) outcome            { return outcome{home: h} }

type stepCase struct {
	name      string
	got, want outcome
}

func checkSteps(t *testing.T, cases []stepCase) {
	t.Helper()
	for _, c := range cases {
		if !errors.Is(c.got.err, c.want.err) || !reflect.DeepEqual(c.got.home, c.want.home) {
			t.Errorf("%s:\n got %+v, %v\nwant %+v, %v", c.name, c.got.home, c.got.err, c.want.home, c.want.err)
		}
	}
}

const (
	primary  = ownership.Primary
	standby  = ownership.Standby
	deposed  = ownership.Deposed
	diverged = ownership.Diverged
	former   = ownership.Former
)

// The views of one volume: at first, without b, after a handover to b, and after a promotion of c, which was behind.
var (
	first    = view(term(0, 0, "a"), "", 2, "abc", "")
	withoutB = view(term(0, 0, "a"), "", 3, "ac", "")
	handed   = view(term(0, 1, "b"), "xx", 0, "abc", "")
	promoted = view(term(1, 1, "c"), "x", 0, "abc", "")

	primaryA = at("a", primary, first, "xx")
	standbyB = at("b", standby, first, "xx")
	laggingC = at("c", standby, first, "x")
)

func TestViewsHaveOneOrder(t *testing.T) {
	otherCopy := term(1, 1, "c")
	otherCopy.Copy = "c2"
	ascending := []ownership.View{
		first, withoutB, handed, view(term(0, 9, "a"), "", 9, "a", ""), view(term(1, 1, "b"), "", 0, "b", ""), promoted,
		view(otherCopy, "", 0, "c", ""), view(term(1, 2, "a"), "", 0, "a", ""),
	}
	for i, v := range ascending {
		for j, other := range ascending {
			if got := v.Supersedes(other); got != (i > j) || v.Term != other.Term && v.Term.Compare(other.Term) != cmp.Compare(i, j) {
				t.Errorf("%+v is in the wrong order with %+v", v, other)
			}
		}
	}
}

func TestOnlyAPrimaryMayMount(t *testing.T) {
	for _, role := range []ownership.Role{"", primary, standby, deposed, diverged, former} {
		if got := at("a", role, first, "x").MayMount(); got != (role == primary) {
			t.Errorf("%q: got %t", role, got)
		}
	}
}

func TestFirstAndJoin(t *testing.T) {
	checkSteps(t, []stepCase{
		{"first", gives(ownership.First("a", "a1", 0)), gives(at("a", primary, view(term(0, 0, "a"), "", 0, "a", ""), ""))},
		{"a home", tried(ownership.Join("b", "b1", primaryA)), gives(at("b", standby, first, ""))},
		{"no home", tried(ownership.Join("d", "d1", primaryA)), outcome{err: ownership.ErrNotHome}},
		{"its own report", tried(ownership.Join("a", "a2", primaryA)), outcome{err: ownership.ErrNotHome}},
		{"a standby's report", tried(ownership.Join("c", "c1", standbyB)), outcome{err: ownership.ErrNotPrimary}},
	})
}

func TestLearn(t *testing.T) {
	news := at("c", primary, promoted, "xz")
	checkSteps(t, []stepCase{
		{"a later version", gives(laggingC.Learn(at("a", primary, withoutB, "xx"))), gives(at("c", standby, withoutB, "x"))},
		{"an earlier view", gives(news.Learn(primaryA)), gives(news)},
		{"a handover, from a standby", gives(laggingC.Learn(at("a", standby, handed, "xx"))), gives(at("c", standby, handed, "x"))},
		{"a primary, of a promotion", gives(primaryA.Learn(news)), gives(at("a", deposed, promoted, "xx"))},
		{"a standby that is ahead", gives(standbyB.Learn(news)), gives(at("b", diverged, promoted, "xx"))},
		{"one that has a snapshot", gives(kept(standbyB).Learn(news)), gives(kept(at("b", standby, promoted, "xx")))},
		{"one without a copy", gives(at("b", standby, first, "").Learn(news)), gives(at("b", standby, promoted, ""))},
		{"a former home", gives(at("b", former, first, "xx").Learn(news)), gives(at("b", former, first, "xx"))},
	})
}

func TestCapture(t *testing.T) {
	checkSteps(t, []stepCase{
		{"a primary", tried(primaryA.Capture("y")), gives(at("a", primary, first, "xxy"))},
		{"a deposed one", tried(kept(at("a", deposed, promoted, "xx")).Capture("x")), gives(at("a", deposed, promoted, "xxx"))},
		{"a standby", tried(standbyB.Capture("y")), outcome{standbyB, ownership.ErrNotPrimary}},
	})
}

func TestAddAndRemove(t *testing.T) {
	with := func(version uint64, homes, arriving string) home {
		return at("a", primary, view(first.Term, "", version, homes, arriving), "xx")
	}
	checkSteps(t, []stepCase{
		{"add", tried(with(1, "ac", "").Add("b", false)), gives(with(2, "abc", ""))},
		{"add again", tried(with(1, "ab", "").Add("b", false)), gives(with(2, "ab", ""))},
		{"add a target", tried(with(1, "a", "").Add("b", true)), gives(with(2, "ab", "b"))},
		{"add beside a target", tried(with(1, "ab", "b").Add("c", false)), gives(with(2, "abc", "b"))},
		{"make a target a standby", tried(with(1, "ab", "b").Add("b", false)), gives(with(2, "ab", ""))},
		{"add at a standby", tried(standbyB.Add("d", false)), outcome{standbyB, ownership.ErrNotPrimary}},
		{"remove", tried(with(1, "abc", "c").Remove("b")), gives(with(2, "ac", "c"))},
		{"remove a target", tried(with(1, "abc", "c").Remove("c")), gives(with(2, "ab", ""))},
		{"remove the primary", tried(primaryA.Remove("a")), outcome{primaryA, ownership.ErrNotStandby}},
		{"remove at a standby", tried(standbyB.Remove("c")), outcome{standbyB, ownership.ErrNotPrimary}},
	})
}

func TestHandOver(t *testing.T) {
	moving := func(target string) home { return at("a", primary, view(first.Term, "", 2, "abc", target), "xx") }
	empty := at("a", primary, first, "")
	checkSteps(t, []stepCase{
		{"to a standby", tried(primaryA.HandOver(standbyB)), gives(at("a", standby, handed, "xx"))},
		{"to a move's target", tried(moving("b").HandOver(standbyB)), gives(at("a", standby, view(handed.Term, "xx", 0, "bc", ""), "xx"))},
		{"during a move", tried(moving("c").HandOver(standbyB)), gives(at("a", standby, view(handed.Term, "xx", 0, "abc", "c"), "xx"))},
		{"by a standby", tried(laggingC.HandOver(standbyB)), outcome{laggingC, ownership.ErrNotPrimary}},
		{"to another term", tried(primaryA.HandOver(at("b", standby, promoted, "xx"))), outcome{primaryA, ownership.ErrOtherTerm}},
		{"to no home", tried(primaryA.HandOver(at("d", standby, first, "xx"))), outcome{primaryA, ownership.ErrNotHome}},
		{"to itself", tried(primaryA.HandOver(primaryA)), outcome{primaryA, ownership.ErrNotHome}},
		{"to one that is behind", tried(primaryA.HandOver(laggingC)), outcome{primaryA, ownership.ErrBehind}},
		{"to one with an earlier view", tried(primaryA.HandOver(at("b", standby, view(first.Term, "", 1, "ab", ""), "xx"))), outcome{primaryA, ownership.ErrBehind}},
		{"to one that has diverged", tried(primaryA.HandOver(at("b", diverged, first, "xx"))), outcome{primaryA, ownership.ErrBehind}},
		{"without a moment", tried(empty.HandOver(at("b", standby, first, ""))), outcome{empty, ownership.ErrBehind}},
	})
}

func TestTakeOver(t *testing.T) {
	granted := at("b", standby, handed, "xx")
	cases := []stepCase{{"granted", tried(kept(granted).TakeOver()), gives(at("b", primary, handed, "xx"))}}
	for name, h := range map[string]home{
		"not told yet": standbyB, "another node": at("c", standby, handed, "xx"), "another copy": recopied(granted),
		"another moment": at("b", standby, handed, "x"), "diverged": at("b", diverged, handed, "xx"),
	} {
		cases = append(cases, stepCase{name, tried(h.TakeOver()), outcome{h, ownership.ErrNotStandby}})
	}
	checkSteps(t, cases)
}

func TestReceive(t *testing.T) {
	putBack, divergedB := at("a", primary, first, "xy"), at("b", diverged, first, "xx")
	checkSteps(t, []stepCase{
		{"a later moment", tried(laggingC.Receive(primaryA)), gives(at("c", standby, first, "xx"))},
		{"the same again", tried(standbyB.Receive(primaryA)), gives(standbyB)},
		{"from the next term", tried(laggingC.Receive(at("b", primary, handed, "xxy"))), gives(at("c", standby, handed, "xxy"))},
		{"an earlier moment", tried(standbyB.Receive(at("a", primary, first, "x"))), outcome{standbyB, ownership.ErrStale}},
		{"no moment", tried(standbyB.Receive(at("a", primary, first, ""))), outcome{standbyB, ownership.ErrNoCopy}},
		{"from a standby", tried(laggingC.Receive(standbyB)), outcome{laggingC, ownership.ErrOtherTerm}},
		{"from an earlier term", tried(at("c", standby, handed, "x").Receive(primaryA)), outcome{at("c", standby, handed, "x"), ownership.ErrOtherTerm}},
		{"at a primary", tried(primaryA.Receive(at("c", primary, promoted, "xz"))), outcome{at("a", deposed, promoted, "xx"), ownership.ErrNotStandby}},
		{"from a machine that was put back", tried(standbyB.Receive(putBack)), outcome{divergedB, ownership.ErrNotStandby}},
		{"before the snapshot", tried(divergedB.Receive(putBack)), outcome{divergedB, ownership.ErrNotStandby}},
		{"after the snapshot", tried(divergedB.Keep().Receive(putBack)), gives(at("b", standby, first, "xy"))},
	})
}

func TestPromote(t *testing.T) {
	from := func(homes, arriving string) home {
		return at("c", standby, view(first.Term, "", 2, homes, arriving), "x")
	}
	empty, divergedC := at("c", standby, first, ""), at("c", diverged, first, "x")
	checkSteps(t, []stepCase{
		{"a standby", tried(laggingC.Promote()), gives(at("c", standby, promoted, "x"))},
		{"one that was removed", tried(from("ab", "").Promote()), gives(at("c", standby, promoted, "x"))},
		{"a move's target", tried(from("abc", "c").Promote()), gives(at("c", standby, promoted, "x"))},
		{"during a move", tried(from("abc", "b").Promote()), gives(at("c", standby, view(promoted.Term, "x", 0, "abc", "b"), "x"))},
		{"without a copy", tried(empty.Promote()), outcome{empty, ownership.ErrNoCopy}},
		{"diverged", tried(divergedC.Promote()), outcome{divergedC, ownership.ErrNotStandby}},
		{"the primary", tried(primaryA.Promote()), outcome{primaryA, ownership.ErrNotStandby}},
	})
}

func TestSettleAndKeep(t *testing.T) {
	checkSteps(t, []stepCase{
		{"all was sent", gives(at("a", deposed, promoted, "x").Demote()), gives(at("a", standby, promoted, "x"))},
		{"not all was sent", gives(at("a", deposed, promoted, "xx").Demote()), gives(at("a", diverged, promoted, "xx"))},
		{"a primary demotes", gives(primaryA.Demote()), gives(primaryA)},
		{"a diverged home keeps", gives(at("a", diverged, promoted, "xx").Keep()), gives(kept(at("a", standby, promoted, "xx")))},
		{"a standby keeps", gives(standbyB.Keep()), gives(standbyB)},
	})
}

func TestLeave(t *testing.T) {
	stays := gives(at("b", standby, withoutB, "xx"))
	checkSteps(t, []stepCase{
		{"removed", gives(standbyB.Leave(at("a", primary, withoutB, "xx"))), gives(at("b", former, withoutB, "xx"))},
		{"still a home", gives(standbyB.Leave(primaryA)), gives(standbyB)},
		{"told by a standby", gives(standbyB.Leave(at("c", standby, withoutB, "xx"))), stays},
		{"the primary lacks its moment", gives(standbyB.Leave(at("a", primary, withoutB, "x"))), gives(at("b", diverged, withoutB, "xx"))},
		{"a late report", gives(at("b", standby, handed, "xx").Leave(at("a", primary, withoutB, "xx"))), gives(at("b", standby, handed, "xx"))},
	})
}

func TestDeletedAndRevive(t *testing.T) {
	granted, later := at("b", standby, handed, "xx"), at("c", standby, handed, "xx")
	revived := view(term(1, 1, "b"), "xx", 0, "b", "")
	revived.Term.Generation = 7
	checkSteps(t, []stepCase{
		{"in its term", gives(laggingC.Deleted(ownership.Tombstone(primaryA))), gives(at("c", former, first, "xx"))},
		{"in an earlier term", gives(later.Deleted(ownership.Tombstone(primaryA))), gives(later)},
		{"granted", gives(granted.Deleted(ownership.Tombstone(later))), gives(granted)},
		{"a primary, by its standby", gives(primaryA.Deleted(ownership.Tombstone(standbyB))), gives(primaryA)},
		{"a former home is revived", gives(at("b", former, first, "xx").Revive(7)), gives(at("b", primary, revived, "xx"))},
		{"with its data", gives(laggingC.Deleted(ownership.Tombstone(erased(primaryA)))), gives(erased(at("c", former, first, "xx")))},
		{"an erased home is revived", gives(erased(at("b", former, first, "xx")).Revive(7)), gives(at("b", primary, revived, "xx"))},
		{"a standby is revived", gives(standbyB.Revive(7)), gives(standbyB)},
	})
}

// TestEveryRoleMeetsEveryEvent has the cells of the table in docs/standbys.md that need no I/O.
func TestEveryRoleMeetsEveryEvent(t *testing.T) {
	const refused ownership.Role = "refused"
	deletedLater := ownership.Tombstone(at("c", primary, promoted, "xz"))
	events := []func(home) ownership.Role{
		func(h home) ownership.Role { return h.Deleted(deletedLater).Role },
		func(h home) ownership.Role { return h.Leave(ownership.First("d", "d1", 1)).Role },
		func(h home) ownership.Role {
			promoted, err := h.Promote()
			if promoted, _ = promoted.TakeOver(); err != nil {
				return refused
			}
			return promoted.Role
		},
		func(h home) ownership.Role { return h.WentBack(line("x"), "new").Role },
	}
	for name, row := range map[string]struct {
		home home
		want [4]ownership.Role // after a deletion in a later term, a restore, its own promotion, and an older disk
	}{
		"a primary":                   {primaryA, [4]ownership.Role{deposed, deposed, refused, deposed}},
		"a primary without standbys":  {ownership.First("a", "a1", 0), [4]ownership.Role{deposed, deposed, refused, primary}},
		"a standby":                   {at("b", standby, first, "x"), [4]ownership.Role{former, diverged, primary, standby}},
		"a standby that is ahead":     {standbyB, [4]ownership.Role{diverged, diverged, primary, standby}},
		"a standby without a copy":    {at("b", standby, first, ""), [4]ownership.Role{former, former, refused, standby}},
		"a standby with its snapshot": {kept(standbyB), [4]ownership.Role{former, former, primary, diverged}},
		"a deposed home":              {at("a", deposed, handed, "xy"), [4]ownership.Role{deposed, deposed, refused, deposed}},
		"a diverged home":             {at("a", diverged, handed, "xy"), [4]ownership.Role{diverged, diverged, refused, diverged}},
		"a former home":               {at("b", former, withoutB, "xx"), [4]ownership.Role{former, former, refused, former}},
	} {
		for i, event := range events {
			if got := event(row.home); got != row.want[i] {
				t.Errorf("%s, event %d: got %s, want %s", name, i, got, row.want[i])
			}
		}
	}
}

func TestWhichCopyIsAhead(t *testing.T) {
	ascending := []home{at("d", standby, first, ""), kept(at("a", standby, first, "xyy")), laggingC, standbyB}
	for i, h := range ascending {
		for j, other := range ascending {
			if got := h.IsAheadOf(other); got != (i > j) {
				t.Errorf("%s is ahead of %s: %t", h.Node, other.Node, got)
			}
		}
	}
}
