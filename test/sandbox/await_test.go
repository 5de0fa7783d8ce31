package sandbox

import (
	"errors"
	"testing"
	"testing/synctest"
	"time"
)

func TestPollEndsAtTheFirstSuccessOrAfterTheLimit(t *testing.T) {
	notYet := errors.New("not yet")
	for name, c := range map[string]struct {
		passesAfter, wantTook time.Duration
		wantErr               error
	}{
		"at once":  {0, 0, nil},
		"in time":  {2500 * time.Millisecond, 3 * time.Second, nil},
		"too late": {time.Hour, 11 * time.Second, notYet},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				began := time.Now()
				err := Poller{Limit: 10 * time.Second, Interval: time.Second}.Poll(func() error {
					if time.Since(began) < c.passesAfter {
						return notYet
					}
					return nil
				})
				if took := time.Since(began); !errors.Is(err, c.wantErr) || took != c.wantTook {
					t.Errorf("got %v after %s, want %v after %s", err, took, c.wantErr, c.wantTook)
				}
			})
		})
	}
}
