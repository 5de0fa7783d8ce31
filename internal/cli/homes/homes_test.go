package homes

import (
	"slices"
	"testing"

	"github.com/hostpath-csi/hostpath-csi/internal/api/admin/adminpb"
)

func TestEachStandbyTellsTheAgeOfItsOwnCopy(t *testing.T) {
	answer := func(node string, asOfB, asOfC int64) *adminpb.Volume {
		return &adminpb.Volume{Id: "v@a", Node: node, Role: "standby", Homes: []*adminpb.Home{
			{Node: "a", Role: "primary"}, {Node: "b", Role: "standby", AsOf: asOfB}, {Node: "c", Role: "standby", AsOf: asOfC},
		}}
	}
	best := Merge([]*adminpb.Volume{answer("b", 10, 0), answer("c", 0, 20)})[0]
	if On(best, "b").GetAsOf() != 10 || On(best, "c").GetAsOf() != 20 {
		t.Errorf("got %v", best.GetHomes())
	}
}

func TestTheLatestTermAndThenThePrimaryAnswersForAVolume(t *testing.T) {
	answer := func(node, role string, promotions, epoch uint64) *adminpb.Volume {
		return &adminpb.Volume{Id: "v@a", Node: node, Role: role, Promotions: promotions, Epoch: epoch}
	}
	// The first answer of each is the best.
	for name, answers := range map[string][]*adminpb.Volume{
		"one term":                             {answer("b", "primary", 0, 1), answer("a", "standby", 0, 1)},
		"a primary that missed a promotion":    {answer("b", "standby", 1, 1), answer("a", "primary", 0, 0)},
		"handovers behind a partition":         {answer("b", "primary", 1, 1), answer("a", "primary", 0, 5)},
		"a handover that has not arrived":      {answer("a", "standby", 0, 1), answer("b", "standby", 0, 0)},
		"a state from before it had a standby": {answer("b", "primary", 0, 1), {Id: "v@a"}},
	} {
		reversed := []*adminpb.Volume{answers[1], answers[0]}
		for _, given := range [][]*adminpb.Volume{slices.Clone(answers), reversed} {
			if got := Merge(given); len(got) != 1 || got[0] != answers[0] {
				t.Errorf("%s: got %v", name, got)
			}
		}
	}
}

func TestTwoPrimariesAreAProblemButAHandoverIsNone(t *testing.T) {
	primary := func(node string, promotions, epoch uint64) *adminpb.Volume {
		return &adminpb.Volume{Id: "v@a", Node: node, Role: "primary", Promotions: promotions, Epoch: epoch}
	}
	for name, test := range map[string]struct {
		other *adminpb.Volume
		want  int
	}{"a promotion that it has missed": {primary("a", 0, 0), 1}, "two promotions": {primary("c", 1, 1), 1}, "asked before and after a handover": {primary("c", 1, 2), 0}} {
		if got := Merge([]*adminpb.Volume{primary("b", 1, 1), test.other})[0].GetProblems(); len(got) != test.want {
			t.Errorf("%s: got %v", name, got)
		}
	}
}
