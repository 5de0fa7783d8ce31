package blocks

import (
	"bytes"
	"context"
	"errors"
	"io"
	"testing"
	"testing/synctest"
	"time"
)

// stalled is a destination that waits for its outcome at the first write.
type stalled struct {
	Discard
	outcome chan error
	bytes   int
}

func (s *stalled) Write(_ int64, data []byte) error {
	s.bytes += len(data)
	return <-s.outcome
}

func TestARelayWaitsForAStalledDestinationOnlyUntilItsDeadline(t *testing.T) {
	for name, outcome := range map[string]error{"it resumes": nil, "it fails": io.ErrShortWrite} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				to := &stalled{outcome: make(chan error)}
				relay := NewRelay(to)
				ctx, cancel := context.WithTimeout(t.Context(), time.Second)
				defer cancel()
				data := bytes.Repeat([]byte{1}, 2*relayBuffers*bufferBlocks*Size)
				if err := relay.Until(ctx).Write(0, data); !errors.Is(err, context.DeadlineExceeded) {
					t.Errorf("twice its memory was taken with %v", err)
				}
				to.outcome <- outcome
				close(to.outcome)
				for range 2 {
					if err := relay.Close(); !errors.Is(err, outcome) {
						t.Errorf("it was closed with %v", err)
					}
				}
				if taken := int(relay.Taken() * Size); outcome == nil && (taken != to.bytes || taken < len(data)/2) {
					t.Errorf("it took %d bytes, and passed on %d", taken, to.bytes)
				}
			})
		})
	}
}

func TestARelayTakesItsFirstBlocksEvenTooLate(t *testing.T) {
	relay := NewRelay(Discard{})
	ended, cancel := context.WithCancel(t.Context())
	cancel()
	late := relay.Until(ended)
	must(t, late.Zero(Run{0, 3}))
	if err := late.Zero(Run{3, 1}); !errors.Is(err, context.Canceled) || relay.Taken() != 3 {
		t.Errorf("it has taken %d blocks, and says %v", relay.Taken(), err)
	}
	must(t, relay.Close())
}
