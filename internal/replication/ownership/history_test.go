package ownership_test

import (
	"fmt"
	"slices"
	"testing"

	"github.com/hostpath-csi/hostpath-csi/internal/replication/ownership"
)

func moment(branch string, serial uint64) ownership.Moment {
	return ownership.Moment{Branch: branch, Serial: serial}
}

// line returns the history with one moment for each letter, on the branch of that name.
func line(branches string) (h ownership.History) {
	for _, branch := range branches {
		h = h.Next(string(branch))
	}
	return h
}

func TestHistoryHasTheLastMomentOfEachBranch(t *testing.T) {
	for branches, want := range map[string]ownership.History{
		"":      nil,
		"x":     {moment("x", 1)},
		"xxx":   {moment("x", 3)},
		"xxyyz": {moment("x", 2), moment("y", 4), moment("z", 5)},
	} {
		if got := line(branches); !slices.Equal(got, want) || got.Last().Serial != uint64(len(branches)) {
			t.Errorf("%q gives %v, want %v", branches, got, want)
		}
	}
}

func TestHistoryIncludes(t *testing.T) {
	for m, want := range map[ownership.Moment]bool{
		{}:             true,
		moment("x", 1): true,
		moment("x", 2): true,
		moment("x", 3): false,
		moment("y", 4): true,
		moment("y", 5): false,
		moment("z", 1): false,
	} {
		if got := line("xxyy").Includes(m); got != want {
			t.Errorf("%v: got %t, want %t", m, got, want)
		}
	}
}

func TestNextLeavesItsHistoryAlone(t *testing.T) {
	h := slices.Grow(line("xy"), 4)
	same, other := h.Next("y"), h.Next("z")
	if !slices.Equal(h, line("xy")) || !slices.Equal(same, line("xyy")) || !slices.Equal(other, line("xyz")) {
		t.Errorf("got %v, %v and %v", h, same, other)
	}
}

func TestLongHistoryForgetsItsOldestBranches(t *testing.T) {
	var h ownership.History
	for i := range 100 {
		h = h.Next(fmt.Sprint(i + 1))
	}
	if h = h.Next("100"); len(h) != 16 || !h.Includes(moment("85", 85)) || h.Includes(moment("84", 84)) || h.Last() != moment("100", 101) {
		t.Errorf("got %v", h)
	}
}
