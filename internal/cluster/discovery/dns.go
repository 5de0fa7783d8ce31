package discovery

import (
	"context"
	"errors"
	"fmt"
	"net"
	"sync"
	"time"
)

const (
	answerLife    = time.Second
	lookupTimeout = 3 * time.Second
)

// dns takes every A and AAAA record of a name for a peer.
type dns struct {
	name, port string
	resolve    func(ctx context.Context, name string) ([]string, error)

	mu      sync.Mutex
	looked  time.Time
	looking chan struct{} // closed when the running lookup ends
	memory
}

func (d *dns) Current(ctx context.Context) Result { return d.get(ctx, true) }
func (d *dns) Known(ctx context.Context) Result   { return d.get(ctx, false) }

func (d *dns) get(ctx context.Context, wait bool) Result {
	d.mu.Lock()
	if d.looking == nil && time.Since(d.looked) > answerLife {
		d.looking = make(chan struct{})
		go d.lookup()
	}
	looking, first := d.looking, d.looked.IsZero()
	d.mu.Unlock()

	if looking != nil && (wait || first) {
		select {
		case <-looking:
		case <-ctx.Done():
		}
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.looked.IsZero() {
		return Result{Err: fmt.Errorf("look up peers at %s: %w", d.name, ctx.Err()), Blind: true}
	}
	return d.result
}

// lookup serves every caller that waits, so it runs under none of their deadlines.
func (d *dns) lookup() {
	ctx, cancel := context.WithTimeout(context.Background(), lookupTimeout)
	defer cancel()
	hosts, err := d.resolve(ctx, d.name)

	d.mu.Lock()
	defer d.mu.Unlock()
	if err != nil {
		var failure *net.DNSError
		d.failed(fmt.Errorf("look up peers: %w", err), errors.As(err, &failure) && failure.IsNotFound)
	} else {
		addresses := make([]string, len(hosts))
		for i, host := range hosts {
			addresses[i] = net.JoinHostPort(host, d.port)
		}
		d.found(distinct(addresses))
	}
	close(d.looking)
	d.looking, d.looked = nil, time.Now()
}
