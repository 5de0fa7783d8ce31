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
	deadline := time.Now().Add(limit)
	for pause := time.Millisecond; !holds(); pause = min(2*pause, 100*time.Millisecond) {
		if time.Now().After(deadline) {
			return false
		}
		time.Sleep(pause)
	}
	return true
}
