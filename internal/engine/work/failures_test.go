package work

import (
	"context"
	"errors"
	"testing"

	"github.com/hashicorp/go-hclog"
	"golang.org/x/sys/unix"
)

func TestARetryHearsOfAFailureThatItsCallerMissed(t *testing.T) {
	w, key, runs := New(hclog.NewNullLogger()), Attempt{"volume", "db", ""}, 0
	gone, cancel := context.WithCancel(t.Context())
	cancel()
	for i, c := range []struct {
		caller   context.Context
		wantRuns int
	}{{gone, 1}, {gone, 1}, {t.Context(), 1}, {t.Context(), 2}, {t.Context(), 3}} {
		_, err := WithCachedFailure(c.caller, w, key, func() (int, error) { runs++; return 0, unix.EIO })
		if !errors.Is(err, unix.EIO) || runs != c.wantRuns {
			t.Errorf("call %d: %v after %d runs, want %d", i, err, runs, c.wantRuns)
		}
	}
}
