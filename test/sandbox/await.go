package sandbox

import (
	"cmp"
	"fmt"
	"testing"
	"time"
)

// Poller repeats a check until it passes or a time limit is reached.
type Poller struct {
	Limit time.Duration
	// Interval is the pause between checks. Set it if a check is expensive, such as a run of kubectl.
	// If it is zero, the pause starts at a millisecond and grows to a tenth of a second.
	Interval time.Duration
}

// Await waits until a condition holds, and fails the test if that takes over a minute.
func Await(t testing.TB, what string, holds func() bool) {
	t.Helper()
	Poller{Limit: time.Minute}.Await(t, what, holds)
}

// Await waits until a condition holds, and fails the test at the limit.
func (p Poller) Await(t testing.TB, what string, holds func() bool) {
	t.Helper()
	if !p.Holds(holds) {
		t.Fatalf("timed out waiting until %s", what)
	}
}

// Eventually waits until check returns nil. At the limit it fails the test with the last error.
func (p Poller) Eventually(t testing.TB, check func() error) {
	t.Helper()
	if err := p.Poll(check); err != nil {
		t.Fatal(err)
	}
}

// Poll is Eventually for a caller that handles the error, such as another goroutine than the test's.
func (p Poller) Poll(check func() error) error {
	var last error
	if p.Holds(func() bool { last = check(); return last == nil }) {
		return nil
	}
	return fmt.Errorf("timed out after %s: %w", p.Limit, last)
}

// Holds reports whether a condition comes to hold within the limit.
func (p Poller) Holds(holds func() bool) bool {
	for began := time.Now(); !holds(); {
		waited := time.Since(began)
		if waited > p.Limit {
			return false
		}
		time.Sleep(cmp.Or(p.Interval, min(time.Millisecond+waited/32, 100*time.Millisecond)))
	}
	return true
}
