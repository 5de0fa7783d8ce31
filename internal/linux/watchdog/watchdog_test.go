package watchdog

import (
	"errors"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
)

func TestACallThatHangsCostsOneWaitAndOneThread(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var g Guard
		var begun atomic.Int32
		release := make(chan struct{})
		ask := func(wait time.Duration) (int, error) {
			return Ask(&g, wait, func() int {
				begun.Add(1)
				<-release
				return 7
			})
		}
		began := time.Now()
		for range 100 {
			if _, err := ask(ShortWait); !errors.Is(err, ErrHung) {
				t.Fatalf("got %v", err)
			}
		}
		if took := time.Since(began); took != ShortWait || begun.Load() != 1 {
			t.Errorf("100 callers took %s and began %d calls", took, begun.Load())
		}
		time.AfterFunc(time.Second, func() { close(release) })
		if got, err := ask(LongWait); got != 7 || err != nil {
			t.Errorf("a caller with more patience got %d, %v", got, err)
		}
	})
}
