package view

import (
	"testing"
	"time"
)

func TestAgesHaveTwoUnitsAtMost(t *testing.T) {
	for age, want := range map[time.Duration]string{
		-time.Minute: "0s", 1400 * time.Millisecond: "1s", 61 * time.Second: "1m1s", 3725 * time.Second: "1h2m", 50 * time.Hour: "2d2h",
	} {
		if got := Age(age); got != want {
			t.Errorf("%v is written as %q, want %q", age, got, want)
		}
	}
}
