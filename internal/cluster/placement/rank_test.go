package placement

import (
	"fmt"
	"slices"
	"testing"

	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

func TestRankIsPreferredThenSourceThenHash(t *testing.T) {
	spec := volume.Spec{Name: "v", Source: volume.Source{Volume: "x@b"}}
	if got := rank([]string{"a", "b", "c", "d", "e"}, spec, []string{"gone", "e", "c"}); !slices.Equal(got[:3], []string{"e", "c", "b"}) {
		t.Fatal(got)
	}
}

func TestHashSpreadsNamesAndANewNodeTakesOnlyItsShare(t *testing.T) {
	counts := map[string]int{}
	for i := range 4000 {
		spec := volume.Spec{Name: fmt.Sprint("pvc-", i)}
		before, after := rank([]string{"a", "b", "c"}, spec, nil)[0], rank([]string{"d", "c", "b", "a"}, spec, nil)[0]
		if counts[after]++; after != before && after != "d" {
			t.Fatalf("%s moved from %s to %s", spec.Name, before, after)
		}
	}
	for _, key := range []string{"a", "b", "c", "d"} {
		if counts[key] < 900 {
			t.Fatal(counts)
		}
	}
}
