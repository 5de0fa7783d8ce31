package volume

import (
	"errors"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

func TestParseSchedule(t *testing.T) {
	const day = Period(24 * time.Hour)
	usual := Schedule{{Period(15 * time.Minute), 4}, {day, 7}}
	for text, want := range map[string]Schedule{
		"": nil, "none": nil, " None ": nil, "15m=4,daily=7": usual, " 15m = 4, Daily=7,\n": usual, "900s=04,24h=7": usual,
		"monthly=12,weekly=1000": {{Monthly, 12}, {7 * day, 1000}}, "744h=1": {{31 * day, 1}},
	} {
		if got, err := ParseSchedule(text); err != nil || !slices.Equal(got, want) {
			t.Errorf("%q: got %v, %v, want %v", text, got, err, want)
		}
	}
	for text, says := range map[string]string{
		"daily": "needs a count", "daily=0": "from 1 to 1000", "daily=1001": "from 1 to 1000", "daily=1.5": "needs a count", "daily=-1": "needs a count",
		"daily=7;weekly=4": "needs a count", "1y=7": `"1y" is none of`, "1M=3": `"1M" is none of`, "999ms=1": "at least 1s", "-1h=1": "at least 1s", "=3": "is none of",
		"0 * * * *": "is none of", "daily=1,24h=2": "twice", ",": "no period", "1s=1,2s=1,3s=1,4s=1,5s=1,6s=1,7s=1,8s=1,9s=1": "more than 8",
	} {
		if _, err := ParseSchedule(text); !errors.Is(err, ErrInvalid) || !strings.Contains(err.Error(), says) || !strings.Contains(err.Error(), "15m=4,daily=7") {
			t.Errorf("%q: got %v, want it to say %q and give an example", text, err, says)
		}
	}
}

func TestPeriodsFollowTheCalendarInUTC(t *testing.T) {
	// In UTC this is Thursday, 29 February, 23:40.
	at := time.Date(2024, 3, 1, 5, 10, 0, 0, time.FixedZone("", 5*3600+1800))
	for name, want := range map[string][2]string{
		"hourly": {"02-29 23:00", "03-01 00:00"}, "daily": {"02-29 00:00", "03-01 00:00"},
		"weekly": {"02-26 00:00", "03-04 00:00"}, "monthly": {"02-01 00:00", "03-01 00:00"},
	} {
		p := namedPeriods[name]
		if got := [2]string{p.Start(at).Format("01-02 15:04"), p.Next(at).Format("01-02 15:04")}; got != want {
			t.Errorf("%s: got %q, want %q", name, got, want)
		}
	}
}

func TestWhichScheduleCounts(t *testing.T) {
	type params = map[string]string
	for name, test := range map[string]struct {
		rec  state.Volume
		want string
	}{
		"short form":                  {state.Volume{Managed: true, Parameters: params{ScheduleKey: "1s=1"}}, "1s=1"},
		"short form of a registered":  {state.Volume{Borrowed: true, Parameters: params{ScheduleKey: "1s=1"}}, "1s=1"},
		"short form of an executable": {state.Volume{Parameters: params{ScheduleKey: "1s=1"}}, ""},
		"long form of an executable":  {state.Volume{Parameters: params{ScheduleKey: "own", longPrefix + ScheduleKey: "1s=1"}}, "1s=1"},
		"modified":                    {state.Volume{Parameters: params{longPrefix + ScheduleKey: "1s=1"}, Mutable: params{ScheduleKey: "2s=2"}}, "2s=2"},
		"turned off":                  {state.Volume{Managed: true, Parameters: params{ScheduleKey: "1s=1"}, Mutable: params{ScheduleKey: ""}}, ""},
	} {
		if got := ScheduleText(&test.rec); got != test.want {
			t.Errorf("%s: got %q, want %q", name, got, test.want)
		}
	}
}

func FuzzParseSchedule(f *testing.F) {
	f.Add("15m=4,daily=7")
	f.Add("monthly=1000, 2562047h=1")
	f.Fuzz(func(t *testing.T, text string) {
		s, err := ParseSchedule(text)
		if err != nil && !errors.Is(err, ErrInvalid) {
			t.Fatal(err)
		}
		now := time.Date(2026, 5, 4, 10, 7, 0, 0, time.UTC)
		for _, r := range s {
			if r.Count < 1 || r.Period.Start(now).After(now) || !r.Period.Next(now).After(now) {
				t.Errorf("%q gives %v", text, r)
			}
		}
	})
}
