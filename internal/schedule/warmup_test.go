package schedule

import (
	"slices"
	"testing"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

func TestACopyOfANewVolumeIsTakenAgain(t *testing.T) {
	now, plan := time.Now(), parse(t, "monthly=2")
	for name, c := range map[string]struct {
		rec  state.Volume
		want time.Duration // or 0 for not before the next period
	}{
		"just mounted":               {state.Volume{FirstUsed: now.UnixNano()}, 30 * time.Second},
		"mounted a minute ago":       {state.Volume{FirstUsed: now.Add(-time.Minute).UnixNano()}, 9 * time.Minute},
		"given its schedule later":   {state.Volume{Created: now.UnixNano()}, 10 * time.Minute},
		"not until it is mounted":    {state.Volume{Created: now.UnixNano(), Unused: true}, 0},
		"not if it began with data":  {state.Volume{Created: now.UnixNano(), FromSnapshot: "s"}, 0},
		"not if it has long settled": {state.Volume{FirstUsed: now.Add(-time.Hour).UnixNano()}, 0},
	} {
		want := UntilDue("id", plan, volume.Warmup{}, now)
		if c.want != 0 {
			want = min(want, c.want)
		}
		if got := UntilDue("id", plan, volume.WarmupOf(&c.rec), now); (got - want).Abs() > 10*time.Second {
			t.Errorf("%s: due in %s, want %s", name, got, want)
		}
	}
}

func TestAnEarlyCopyStandsForItsPeriodOnlyUntilThereIsALaterOne(t *testing.T) {
	noon := time.Date(2026, 5, 4, 12, 0, 0, 0, time.UTC)
	at := func(minutes int) time.Time { return noon.Add(time.Duration(minutes) * time.Minute) }
	for _, c := range []struct{ taken, unwanted []int }{
		{[]int{0}, nil},
		{[]int{1, 0}, []int{0}},
		{[]int{120, 60, 10, 1}, []int{60, 1}},
		{[]int{1500, 1}, nil},
	} {
		if got := Surplus(parse(t, "hourly=1,daily=7,weekly=4"), at(10), c.taken, at); !slices.Equal(got, c.unwanted) {
			t.Errorf("of %v, %v go", c.taken, got)
		}
	}
}
