package sandbox

import (
	"testing"
	"time"
)

// Await waits until a condition holds, and fails the test if that takes over a minute.
func Await(t testing.TB, what string, holds func() bool) {
	t.Helper()
	if !poll(time.Minute, holds) {
		t.Fatalf("timed out waiting until %s", what)
	}
}

func poll(limit time.Duration, holds func() bool) bool {
	for began := time.Now(); !holds(); {
		waited := time.Since(began)
		if waited > limit {
			return false
		}
		time.Sleep(min(time.Millisecond+waited/32, 100*time.Millisecond))
	}
	return true
}
