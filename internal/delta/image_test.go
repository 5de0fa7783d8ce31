package delta

import (
	"fmt"
	"os"
	"testing"
)

func TestImagesFollowARandomHistoryInBothDirections(t *testing.T) {
	checkpointsEvery(t, 256*kib)
	for seed, kinds := range [][2]string{{"xfs", "btrfs"}, {"compressed", "xfs"}} {
		t.Run(kinds[0]+" and "+kinds[1], func(t *testing.T) {
			d := newDice(uint64(seed))
			here, there := disk(t, kinds[0]), disk(t, kinds[1])
			newImage(t, here+"/live", nil)
			newImage(t, there+"/0", d.bytes(mib))
			for generation := 1; generation <= 40; generation++ {
				older, newer := fmt.Sprint("/", generation-1), fmt.Sprint("/", generation)
				for range d.IntN(12) {
					d.scribble(t, here+"/live", []int64{1500, 3 * mib, 3 * mib, 3 * mib}[generation/4%4])
				}
				base := ""
				if generation > 1 {
					wantEqual(t, here+older, here+"/live", sameBytes(t, here+older, here+"/live"))
					if d.IntN(8) > 0 {
						base = here + older
					}
				}
				d.transferBadly(t, base, cloneImage(t, here+"/live", here+newer), cloneImage(t, there+older, there+newer))
				if !sameBytes(t, here+newer, there+newer) {
					t.Fatalf("generation %d differs", generation)
				}
				if d.IntN(3) == 0 {
					must(t, os.Remove(here+"/live"))
					here, there = there, here
					cloneImage(t, here+newer, here+"/live")
				}
			}
		})
	}
}
