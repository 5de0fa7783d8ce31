// Package transport carries calls and streams between instances, over TLS with a shared secret. It goes by address,
// and tells a node's own answer from the failure to get one.
package transport

import (
	"context"
	"fmt"
	"runtime/debug"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc/metadata"
)

const (
	// retryFor rides out a peer's restart, since Nomad retries nothing. It is short because Nomad holds
	// one lock for the whole plugin meanwhile.
	retryFor   = 4 * time.Second
	retryEvery = 100 * time.Millisecond
)

// Grace is how long a call waits for addresses that it may not need.
const Grace = 500 * time.Millisecond

// administratorHeader marks a call that the command line has made, and not an orchestrator.
const administratorHeader = "hostpath-csi-administrator"

// AsAdministrator marks the calls of a context as the command line's. No orchestrator lets its users set a header.
func AsAdministrator(ctx context.Context) context.Context {
	return metadata.AppendToOutgoingContext(ctx, administratorHeader, "1")
}

// IsAdministrator reports whether an incoming call is the command line's, even if another node has forwarded it.
func IsAdministrator(ctx context.Context) bool {
	return len(metadata.ValueFromIncomingContext(ctx, administratorHeader)) > 0
}

// AddressTo marks the calls of a context as meant for a node. Any other node refuses them, and so does one of another
// version of the protocol.
func AddressTo(ctx context.Context, key string) context.Context {
	ctx = metadata.NewOutgoingContext(ctx, metadata.Pairs(nodeHeader, key, versionKey, strconv.Itoa(ProtocolVersion)))
	if IsAdministrator(ctx) {
		return AsAdministrator(ctx)
	}
	return ctx
}

// Retry repeats an attempt for a short while, for as long as it gets no answer.
func Retry(ctx context.Context, attempt func() error) error {
	end := time.Now().Add(retryFor)
	if deadline, ok := ctx.Deadline(); ok && deadline.Add(-Grace).Before(end) {
		end = deadline.Add(-Grace) // in time for the caller to hear which node it is
	}
	for {
		err := attempt()
		if !MayAnswerSoon(err) || time.Now().After(end) {
			return err
		}
		select {
		case <-ctx.Done():
			return err
		case <-time.After(retryEvery):
		}
	}
}

// Each calls ask for all the nodes at once, and returns the answers and errors in the order of the keys.
func Each[T any](keys []string, ask func(key string) (T, error)) ([]T, []error) {
	answers, errs := make([]T, len(keys)), make([]error, len(keys))
	var group sync.WaitGroup
	var panicked atomic.Pointer[string]
	for i, key := range keys {
		group.Go(func() {
			defer func() {
				if cause := recover(); cause != nil {
					panicked.Store(new(fmt.Sprintf("%v\n%s", cause, debug.Stack())))
				}
			}()
			answers[i], errs[i] = ask(key)
		})
	}
	group.Wait()
	if cause := panicked.Load(); cause != nil {
		panic(*cause) // the server contains only those on a call's own goroutine
	}
	return answers, errs
}
