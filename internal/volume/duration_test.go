package volume

import (
	"strings"
	"testing"
	"time"
)

func TestDurationsAreReadAsPeopleTypeThem(t *testing.T) {
	const day = 24 * time.Hour
	for text, want := range map[string]time.Duration{
		"0": 0, "250ms": 250 * time.Millisecond, "1.5h": 90 * time.Minute, "30m1h": 90 * time.Minute,
		"7d\r": 7 * day, "1.5d": 36 * time.Hour, "2w3d12h": 17*day + 12*time.Hour,
	} {
		if got, err := ParseDuration(text); err != nil || got != want {
			t.Errorf("%q gave %s, %v; want %s", text, got, err, want)
		}
	}
	for text, want := range map[string]string{
		"72": "which unit", "": "7d", "1M": "7d", "7 days": "7d", "1,5h": "7d", "-1d": "7d", "99999w": "7d", "15000w15000w": "7d",
	} {
		if got, err := ParseDuration(text); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q gave %s, %v; want an error with %q", text, got, err, want)
		}
	}
}

func TestParametersTakeDaysAndAskForUnits(t *testing.T) {
	if s, err := ParseSchedule("2d=3,2w=1"); err != nil || len(s) != 2 || s.Shortest() != 48*time.Hour {
		t.Errorf("the schedule is %v, %v", s, err)
	}
	if interval, err := parseSyncInterval("1d"); err != nil || interval != 24*time.Hour {
		t.Errorf("the sync interval is %s, %v", interval, err)
	}
	if _, err := InlineSpec("v", map[string]string{"size": "100"}, Access{}, DefaultBytes); err == nil || !strings.Contains(err.Error(), "which unit") {
		t.Errorf("an inline volume of size 100 gave %v", err)
	}
}
