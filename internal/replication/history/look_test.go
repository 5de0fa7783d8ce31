package history

import (
	"slices"
	"testing"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

func TestOneRetentionCountsTheSnapshotsOfAllNodes(t *testing.T) {
	now := time.Date(2026, 1, 10, 12, 30, 0, 0, time.UTC)
	of := &state.Volume{Managed: true, Parameters: map[string]string{volume.ScheduleKey: "hourly=3"}}
	for name, test := range map[string]struct{ hoursAgo, want []int }{
		"there are too few":     {[]int{5, 0}, nil},
		"there are too many":    {[]int{4, 3, 2, 1, 0}, []int{3, 4}},
		"a clock was far ahead": {[]int{2, 1, 0, -70, -71, -72}, nil},
	} {
		var all []*state.Snapshot
		for _, hours := range test.hoursAgo {
			all = append(all, &state.Snapshot{Created: now.Add(-time.Duration(hours) * time.Hour).UnixNano()})
		}
		var got []int
		for _, s := range surplus(of, all, now) {
			got = append(got, int(now.Sub(time.Unix(0, s.Created)).Hours()))
		}
		if !slices.Equal(got, test.want) {
			t.Errorf("%s: got %v, want %v", name, got, test.want)
		}
	}
}
