package schedule

import (
	"fmt"
	"slices"
	"strconv"
	"testing"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

func parse(t *testing.T, text string) volume.Schedule {
	t.Helper()
	s, err := volume.ParseSchedule(text)
	if err != nil {
		t.Fatal(err)
	}
	return s
}

const layout = "2006-01-02 15:04"

func at(t *testing.T, text string) time.Time {
	t.Helper()
	parsed, err := time.Parse(layout, text)
	if err != nil {
		t.Fatal(err)
	}
	return parsed
}

func TestDue(t *testing.T) {
	for name, test := range map[string]struct{ schedule, last, now, want string }{
		"in the next period":       {"hourly=3", "2026-05-04 10:07", "2026-05-04 10:30", "2026-05-04 11:07"},
		"not before its offset":    {"hourly=3", "2026-05-04 10:07", "2026-05-04 11:01", "2026-05-04 11:07"},
		"by the shortest period":   {"daily=3,15m=4", "2026-05-04 10:07", "2026-05-04 10:08", "2026-05-04 10:22"},
		"at the turn of the month": {"monthly=3", "2026-02-10 10:07", "2026-02-28 10:08", "2026-03-01 00:07"},
		"at once after an outage":  {"hourly=3", "2026-05-01 10:07", "2026-05-04 11:01", "2026-05-04 11:01"},
		"the clock was set back":   {"hourly=3", "2036-05-04 10:07", "2026-05-04 11:01", "2026-05-04 11:01"},
		"set back within a period": {"hourly=3", "2026-05-04 10:50", "2026-05-04 10:10", "2026-05-04 11:07"},
	} {
		if got := due(parse(t, test.schedule), 7*time.Minute, at(t, test.last), at(t, test.now)).Format(layout); got != test.want {
			t.Errorf("%s: got %s, want %s", name, got, test.want)
		}
	}
}

// history is the snapshots of one volume, the last first.
type history struct {
	schedule  volume.Schedule
	snapshots []volume.Snapshot
	taken     int
}

// run follows the schedule minute by minute.
func (h *history) run(from time.Time, length time.Duration) {
	for now := from; now.Before(from.Add(length)); now = now.Add(time.Minute) {
		if len(h.snapshots) > 0 && due(h.schedule, 7*time.Minute, h.snapshots[0].Created, now).After(now) {
			continue
		}
		h.taken++
		h.snapshots = slices.Insert(h.snapshots, 0, volume.Snapshot{ID: strconv.Itoa(h.taken), Created: now})
		unwanted := Surplus(h.schedule, time.Time{}, h.snapshots, createdOf)
		h.snapshots = slices.DeleteFunc(h.snapshots, func(s volume.Snapshot) bool { return slices.Contains(unwanted, s) })
	}
}

func (h *history) want(t *testing.T, taken int, kept ...string) {
	t.Helper()
	var got []string
	for _, s := range h.snapshots {
		got = append(got, s.Created.Format(layout))
	}
	if h.taken != taken || !slices.Equal(got, kept) {
		t.Fatalf("took %d and kept %q, want %d and %q", h.taken, got, taken, kept)
	}
}

func TestRetentionGoesByCountThroughOutagesAndJumpsOfTheClock(t *testing.T) {
	h := &history{schedule: parse(t, "hourly=2,daily=3")}
	h.run(at(t, "2026-05-01 00:07"), 4*24*time.Hour+30*time.Minute)
	// The day's first snapshot counts for both periods.
	h.want(t, 97, "2026-05-05 00:07", "2026-05-04 23:07", "2026-05-04 00:07", "2026-05-03 00:07")

	// A year is made up once, and costs each period one snapshot.
	h.run(at(t, "2027-05-05 12:00"), time.Hour)
	h.want(t, 98, "2027-05-05 12:00", "2026-05-05 00:07", "2026-05-04 00:07")

	// The clock is set back. The snapshot that is dated in the future does not keep its place for ever.
	h.run(at(t, "2026-05-05 02:00"), time.Hour)
	h.want(t, 99, "2026-05-05 02:00", "2027-05-05 12:00", "2026-05-05 00:07")
	h.run(at(t, "2026-05-05 03:00"), 2*24*time.Hour)
	h.want(t, 147, "2026-05-07 02:07", "2026-05-07 01:07", "2026-05-07 00:07", "2026-05-06 00:07", "2026-05-05 02:00")
}

func TestTheLastSnapshotIsKeptEvenIfNoPeriodWantsIt(t *testing.T) {
	snapshots := []volume.Snapshot{{ID: "3", Created: at(t, "2026-05-04 12:00")}, {ID: "2", Created: at(t, "2026-05-04 11:00")}, {ID: "1", Created: at(t, "2026-05-04 10:00")}}
	if got := Surplus(parse(t, "daily=1"), time.Time{}, snapshots, createdOf); !slices.Equal(got, snapshots[1:2]) {
		t.Errorf("got %v", got)
	}
}

func TestVolumesAreSpreadOverTheirPeriod(t *testing.T) {
	for text, span := range map[string]time.Duration{"1s=1,daily=1": 750 * time.Millisecond, "hourly=1": 45 * time.Minute, "monthly=1": 45 * time.Minute} {
		var thirds [3]int
		for i := range 900 {
			thirds[3*stagger(fmt.Sprint("volume-", i), parse(t, text))/span]++
		}
		if slices.Min(thirds[:]) < 250 {
			t.Errorf("%s: the thirds of %s have %v", text, span, thirds)
		}
	}
}
