package group

import (
	"errors"
	"runtime"
	"slices"
	"testing"
)

func TestThoseWhoWaitShareTheNextFlushAndItsError(t *testing.T) {
	flushes, results := make(chan []int), make(chan error)
	g := New(func(items []int) error {
		flushes <- items
		return <-results
	})
	errs := make(chan error)
	go func() { errs <- g.Do(0) }()
	<-flushes
	for i := 1; i <= 3; i++ {
		go func() { errs <- g.Do(i) }()
	}
	for waiting := 0; waiting < 3; runtime.Gosched() {
		g.mu.Lock()
		if g.next != nil {
			waiting = len(g.next.items)
		}
		g.mu.Unlock()
	}
	results <- nil
	if err := <-errs; err != nil {
		t.Errorf("the first caller got %v", err)
	}
	if got := slices.Sorted(slices.Values(<-flushes)); !slices.Equal(got, []int{1, 2, 3}) {
		t.Errorf("the second flush had %v", got)
	}
	failure := errors.New("disk full")
	results <- failure
	for range 3 {
		if err := <-errs; !errors.Is(err, failure) {
			t.Errorf("a waiting caller got %v", err)
		}
	}
}
