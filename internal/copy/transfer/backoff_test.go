package transfer

import (
	"testing"
	"time"
)

func TestAPauseDoublesUpToItsLimit(t *testing.T) {
	var b backoff
	now := time.Now()
	for _, want := range []time.Duration{5, 10, 20, 30, 30} {
		if b = b.next(now, 5, 30); b.until != now.Add(want) {
			t.Fatalf("the pause is %d, want %d", b.pause, want)
		}
	}
}
