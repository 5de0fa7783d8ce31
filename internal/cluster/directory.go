package cluster

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/hashicorp/go-hclog"

	"github.com/hostpath-csi/hostpath-csi/internal/cluster/discovery"
	"github.com/hostpath-csi/hostpath-csi/internal/cluster/peerpb"
	"github.com/hostpath-csi/hostpath-csi/internal/ident"
)

const (
	// probeTimeout is for a peer that sends bytes but no answer. Its link gives up on a silent one sooner.
	probeTimeout = 2 * quietBeats * beat
	// grace is how long a call waits for addresses that it may not need.
	grace = 500 * time.Millisecond
	// recent is the age up to which a probe is not repeated.
	recent = time.Second
)

// directory remembers who answered at each discovered address.
type directory struct {
	self    *peerpb.Identity
	source  discovery.Source
	links   *links
	members *members
	log     hclog.Logger

	mu      sync.Mutex
	entries map[string]*entry
}

// entry is what is known of one address.
type entry struct {
	address string
	node    *peerpb.Identity // who last answered there, if anyone ever has
	err     error            // why the last probe or call failed; nil while the address is good
	checked time.Time        // when the last probe ended
	slow    bool             // the last probe took longer than grace
	probing chan struct{}    // closed when the running probe ends
	started time.Time        // when that one began
}

var errNoAnswerYet = errors.New("it has not answered")

// holds reports whether the node with this key is the last to have answered at the address.
func (e entry) holds(key string) bool { return e.node.GetNodeKey() == key && !e.node.GetGateway() }

// label names an address, with its node if that is known.
func (e entry) label() string {
	if e.node == nil {
		return e.address
	}
	return "node " + e.node.GetNodeKey() + " at " + e.address
}

// probe asks the addresses that are due who they are, and returns what is then known of all of them.
// It waits for each running probe, its own or not, until the time that patience gives.
func (d *directory) probe(ctx context.Context, addresses []string, due func(entry) bool, patience func(entry) time.Time) []entry {
	d.mu.Lock()
	entries := d.adopt(addresses)
	var running []entry
	for _, e := range entries {
		if e.probing == nil && due(*e) {
			e.probing, e.started = make(chan struct{}), time.Now()
			go d.identify(e)
		}
		if e.probing != nil {
			running = append(running, *e)
		}
	}
	d.mu.Unlock()

	for _, e := range running {
		select {
		case <-e.probing:
		case <-time.After(time.Until(patience(e))):
		case <-ctx.Done():
		}
	}

	d.mu.Lock()
	defer d.mu.Unlock()
	known := make([]entry, len(entries))
	for i, e := range entries {
		known[i] = *e
	}
	return known
}

// adopt returns the entries of the sorted addresses, and forgets all others. It needs d.mu.
func (d *directory) adopt(addresses []string) []*entry {
	if d.entries == nil {
		d.entries = map[string]*entry{}
	}
	entries := make([]*entry, len(addresses))
	for i, address := range addresses {
		if d.entries[address] == nil {
			d.entries[address] = &entry{address: address, err: errNoAnswerYet}
		}
		entries[i] = d.entries[address]
	}
	if len(d.entries) > len(addresses) {
		for address := range d.entries {
			if _, listed := slices.BinarySearch(addresses, address); !listed {
				delete(d.entries, address)
			}
		}
	}
	return entries
}

// identify serves every caller that waits, so it runs under none of their deadlines.
func (d *directory) identify(e *entry) {
	ctx, cancel := context.WithTimeout(context.Background(), probeTimeout)
	defer cancel()
	node := &peerpb.Identity{}
	err := d.links.invoke(ctx, e.address, peerpb.Peer_Identify_FullMethodName, &peerpb.IdentifyRequest{}, node)
	if err == nil && ident.NodeKey(node.GetNodeKey()) != node.GetNodeKey() {
		err = noAnswer("it calls itself %.80q, which is no node key", node.GetNodeKey())
	}

	d.mu.Lock()
	defer d.mu.Unlock()
	if err == nil {
		if e.err != nil && !e.checked.IsZero() {
			d.log.Info("peer answers", "address", e.address, "node", node.GetNodeKey())
		}
		e.node, e.err = node, nil
	} else {
		d.fail(e, err)
	}
	e.checked = time.Now()
	e.slow = e.checked.Sub(e.started) > grace
	close(e.probing)
	e.probing = nil
}

// doubt notes that a call got no answer at an address, which is then not used until a probe succeeds.
func (d *directory) doubt(address string, err error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if e := d.entries[address]; e != nil {
		d.fail(e, err)
	}
}

func (d *directory) fail(e *entry, err error) {
	if e.err == nil || e.checked.IsZero() {
		d.log.Warn("peer does not answer", "peer", e.label(), "error", plain(err))
	}
	e.err = errors.New(plain(err))
}
