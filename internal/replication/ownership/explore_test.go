package ownership_test

import (
	"errors"
	"flag"
	"fmt"
	"slices"
	"strings"
	"testing"
)

var deep = flag.Bool("deep", false, "explore within larger bounds, which takes minutes")

// explore goes breadth-first through every world within the bounds. It returns their number, and the first broken
// promise with the shortest way there.
func explore(b bounds, f flaw) (int, error) {
	m := newModel(b, f)
	worlds, parents := []world{m.start()}, []int32{0}
	seen := map[world]struct{}{worlds[0]: {}}
	// Progress does not depend on what is in the mail, or on what the bounds still allow.
	canProgress := map[world]struct{}{}
	var at int
	var broken error
	var last world
	m.visit = func(mv move, w world) {
		if broken != nil || w == worlds[at] {
			return
		}
		last, broken = w, m.checkMove(&worlds[at], mv, &w)
		if _, ok := seen[w]; ok || broken != nil {
			return
		}
		seen[w], worlds, parents = struct{}{}, append(worlds, w), append(parents, int32(at))
		if broken = m.checkWorld(&w); broken != nil {
			return
		}
		w = world{nodes: w.nodes, spent: w.spent, deletion: w.deletion}
		w.spent.writes, w.spent.moments, w.spent.handovers, w.spent.promotions, w.spent.changes, w.spent.joins = 0, 0, 0, 0, 0, 0
		if _, ok := canProgress[w]; !ok && (f == noFlaw || f >= neverSettles) {
			canProgress[w], broken = struct{}{}, m.checkProgress(w)
		}
	}
	for ; at < len(worlds); at++ {
		if m.expand(worlds[at]); broken != nil {
			path := []world{last, worlds[at]}
			for ; at > 0; at = int(parents[at]) {
				path = append(path, worlds[parents[at]])
			}
			slices.Reverse(path)
			return len(worlds), fmt.Errorf("%w\n%s", broken, m.trace(path))
		}
	}
	return len(worlds), nil
}

// trace tells the moves between worlds, which are found again so that the search need not store them.
func (m *model) trace(path []world) string {
	lines := []string{"At first:", m.describe(path[0])}
	for i, next := range path[1:] {
		var line string
		m.visit = func(mv move, w world) {
			if w != next || line != "" {
				return
			}
			if line = fmt.Sprintf("%d. %s %s", i+1, names[mv.node], mv.action); mv.message != 0 {
				line += fmt.Sprintf(" (%v)", m.records[mv.message])
			}
			if mv.cut != "" {
				line += fmt.Sprintf(", and %s before that is in its record log", mv.cut)
			}
			line += "\n" + m.describeNode(w, mv.node)
		}
		m.expand(path[i])
		lines = append(lines, line)
	}
	return strings.Join(lines, "\n")
}

func (m *model) describe(w world) string {
	var lines []string
	for i := range m.nodes {
		lines = append(lines, m.describeNode(w, i))
	}
	return strings.Join(lines, "\n")
}

func (m *model) describeNode(w world, i int) string {
	return fmt.Sprintf("     %s: %v; live %v, snapshots %v", names[i], m.home(&w, i), w.nodes[i].live, w.nodes[i].kept)
}

// scenarios have two sets of bounds each: one for every run, and one for -deep.
var scenarios = []struct {
	name         string
	nodes, homes int
	isNew        bool
	quick, deep  tally
}{
	{"two homes hand over", 2, 2, true,
		tally{writes: 2, moments: 3, handovers: 3, joins: 1},
		tally{writes: 3, moments: 4, handovers: 4, joins: 1}},
	{"two homes lose a disk", 2, 2, false,
		tally{writes: 1, moments: 1, handovers: 1, promotions: 1, joins: 1, newDisks: 1},
		tally{writes: 2, moments: 1, handovers: 2, promotions: 1, joins: 1, newDisks: 1}},
	{"two homes are promoted", 2, 2, false,
		tally{writes: 1, moments: 1, handovers: 1, promotions: 2},
		tally{writes: 2, moments: 2, handovers: 1, promotions: 2}},
	{"two homes change", 2, 2, false,
		tally{handovers: 1, changes: 2, joins: 1},
		tally{writes: 1, moments: 1, handovers: 1, changes: 2, joins: 1, newDisks: 1}},
	{"two homes delete", 2, 2, false,
		tally{writes: 1, moments: 1, handovers: 2, joins: 1, deletions: 1},
		tally{writes: 1, moments: 1, handovers: 1, promotions: 1, joins: 1, deletions: 1, newDisks: 1}},
	{"two homes are promoted and delete", 2, 2, false,
		tally{writes: 1, promotions: 1, joins: 1, deletions: 1},
		tally{writes: 1, moments: 1, promotions: 2, joins: 1, deletions: 1}},
	{"two homes delete and restore", 2, 2, false,
		tally{promotions: 1, deletions: 1, restores: 1},
		tally{writes: 1, moments: 1, promotions: 1, deletions: 2, restores: 1}},
	{"two homes lose a disk before the first copy, and restore", 2, 2, true,
		tally{moments: 1, joins: 1, newDisks: 1, restores: 1},
		tally{writes: 1, moments: 2, promotions: 1, joins: 1, newDisks: 1, restores: 1}},
	{"two homes get an older disk", 2, 2, false,
		tally{writes: 1, moments: 1, handovers: 1, olderDisks: 1},
		tally{writes: 2, moments: 1, handovers: 1, promotions: 1, olderDisks: 1}},
	{"two homes are promoted and get an older disk", 2, 2, false,
		tally{writes: 1, moments: 1, promotions: 1, olderDisks: 1},
		tally{writes: 1, moments: 1, promotions: 2, olderDisks: 1}},
	{"two homes are put back", 2, 2, false,
		tally{writes: 1, moments: 2, handovers: 1, rollbacks: 1},
		tally{writes: 2, moments: 1, handovers: 1, promotions: 1, rollbacks: 1}},
	{"three homes hand over", 3, 3, false,
		tally{writes: 1, moments: 1, handovers: 2},
		tally{writes: 2, moments: 2, handovers: 3}},
	{"three homes lose a disk", 3, 3, false,
		tally{writes: 1, moments: 1, handovers: 1, joins: 1, newDisks: 1},
		tally{writes: 1, moments: 1, promotions: 1, joins: 1, newDisks: 1}},
	{"three homes are promoted", 3, 3, false,
		tally{writes: 1, moments: 1, promotions: 1},
		tally{writes: 1, moments: 1, promotions: 2}},
	{"three homes are promoted and hand over", 3, 3, false,
		tally{handovers: 1, promotions: 1},
		tally{writes: 1, moments: 1, handovers: 1, promotions: 1}},
	{"three homes delete", 3, 3, false,
		tally{handovers: 2, joins: 1, deletions: 1},
		tally{writes: 1, moments: 1, handovers: 2, joins: 1, deletions: 1}},
	{"three homes are put back", 3, 3, false,
		tally{writes: 1, moments: 1, rollbacks: 1},
		tally{writes: 1, moments: 1, handovers: 1, rollbacks: 1}},
	{"three homes change and delete", 3, 3, false,
		tally{handovers: 1, changes: 1, deletions: 1},
		tally{handovers: 2, changes: 1, joins: 1, deletions: 1}},
	{"a removed home returns", 3, 3, false,
		tally{promotions: 1, changes: 1},
		tally{promotions: 1, changes: 2, deletions: 1}},
	{"two homes and a third node", 3, 2, false,
		tally{writes: 1, moments: 1, handovers: 1, changes: 1, joins: 1},
		tally{writes: 1, moments: 1, handovers: 2, changes: 1, joins: 2}},
}

func TestEveryWorldKeepsThePromises(t *testing.T) {
	for _, s := range scenarios {
		t.Run(s.name, func(t *testing.T) {
			b := bounds{s.nodes, s.homes, s.isNew, s.quick}
			if *deep {
				b.tally = s.deep
			}
			count, err := explore(b, noFlaw)
			if err != nil {
				t.Fatal(err)
			}
			t.Logf("%d states within %+v", count, b.tally)
		})
	}
}

func TestExplorationFindsFlaws(t *testing.T) {
	two := func(limits tally) bounds { return bounds{nodes: 2, homes: 2, tally: limits} }
	for _, c := range []struct {
		name   string
		flaw   flaw
		bounds bounds
		want   error
	}{
		{"a grant ignores the copy", grantIgnoresCopy, two(tally{writes: 1, handovers: 1, joins: 1, newDisks: 1}), errLacksWrite},
		{"a node acts before its log is written", actsBeforeLog, two(tally{handovers: 1}), errDiverged},
		{"a start trusts the state file", trustsStateFile, two(tally{handovers: 1}), errDiverged},
		{"a start keeps its branch", reusesBranch, two(tally{writes: 1, moments: 2, rollbacks: 1}), errDiscarded},
		{"a handover leaves writes behind", handsOverUnsent, two(tally{writes: 1, handovers: 1}), errDiscarded},
		{"a handover ignores a mount", handsOverMounted, two(tally{writes: 1, handovers: 1}), errTwoMayMount},
		{"a takeover uses storage that is left over", takesOverLeftover, two(tally{writes: 1, moments: 1, handovers: 1}), errLacksWrite},
		{"a deposed primary takes no last moment", demotesUncaptured, two(tally{writes: 1, promotions: 1}), errDiscarded},
		{"a diverged home keeps no snapshot", keepsNoSnapshot, two(tally{writes: 1, moments: 1, promotions: 1}), errDiscarded},
		{"an empty disk is taken for a deletion", takesUnknownForDeleted, two(tally{writes: 1, moments: 1, newDisks: 1}), errDiscarded},
		{"a start trusts an older disk", trustsOlderDisk, two(tally{writes: 1, moments: 1, olderDisks: 1}), errLacksWrite},
		{"a deposed primary stays so", neverSettles, two(tally{promotions: 1}), errStuck},
		{"a home asks only the homes that it knows", asksOnlyHomes, two(tally{promotions: 1, changes: 2}), errStuck},
		{"a primary ignores a tombstone", primaryIgnoresTombstone, two(tally{promotions: 1, deletions: 1}), errStuck},
		{"a node joins despite its tombstone", joinsDespiteTombstone, two(tally{promotions: 1, joins: 1, deletions: 1}), errUndeleted},
		{"a restore begins no new generation", restoreKeepsGeneration, two(tally{deletions: 1, restores: 1}), errOutranked},
	} {
		t.Run(c.name, func(t *testing.T) {
			if _, err := explore(c.bounds, noFlaw); err != nil {
				t.Fatalf("without the flaw: %v", err)
			}
			if _, err := explore(c.bounds, c.flaw); !errors.Is(err, c.want) {
				t.Fatalf("got %v, want: %v", err, c.want)
			}
		})
	}
}
