package roster

import (
	"errors"
	"os"
	"path/filepath"
	"slices"
	"testing"
)

func TestOfTwoEntriesTheSameCountsInEitherOrder(t *testing.T) {
	for name, c := range map[string]struct{ winner, loser Entry }{
		"a later forgetting":       {Entry{"n", Forgotten, 2, "a"}, Entry{"n", Holding, 1, "a"}},
		"a return":                 {Entry{"n", Holding, 3, "a"}, Entry{"n", Forgotten, 2, "a"}},
		"a node that has emptied":  {Entry{"n", Empty, 2, "a"}, Entry{"n", Holding, 1, "a"}},
		"a tie, which hides least": {Entry{"n", Holding, 2, "a"}, Entry{"n", Forgotten, 2, "a"}},
	} {
		for _, order := range [][]Entry{{c.winner, c.loser}, {c.loser, c.winner}} {
			var r Roster
			if r.Merge(order); r.Get("n") != c.winner {
				t.Errorf("%s: %v gave %v", name, order, r.Get("n"))
			}
		}
	}
}

func TestARosterOutlivesItsProcessAndADamagedOneIsReplaced(t *testing.T) {
	path := filepath.Join(t.TempDir(), "nodes.json")
	if err := os.WriteFile(path, []byte("[{"), 0o600); err != nil {
		t.Fatal(err)
	}
	var before, after Roster
	if before.Load(path) == nil {
		t.Error("a damaged file was read")
	}
	before.Set("n", Holding)
	before.Set("n", Holding)
	before.SeenAt("n", "10.0.0.1:7420")
	before.Merge([]Entry{{"no key!", Holding, 1, ""}})
	if err := errors.Join(before.Save(), after.Load(path)); err != nil || !slices.Equal(after.All(), []Entry{{"n", Holding, 1, "10.0.0.1:7420"}}) {
		t.Errorf("%v, %v", after.All(), err)
	}
}
