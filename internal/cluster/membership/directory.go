// Package membership knows which nodes there are, and at which addresses. Discovery gives addresses, and a node tells
// its key when called. All that instances share is a roster of the nodes that hold anything.
package membership

import (
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/go-hclog"

	"github.com/hostpath-csi/hostpath-csi/internal/cluster/discovery"
	"github.com/hostpath-csi/hostpath-csi/internal/cluster/peerpb"
	"github.com/hostpath-csi/hostpath-csi/internal/cluster/roster"
	"github.com/hostpath-csi/hostpath-csi/internal/cluster/transport"
	"github.com/hostpath-csi/hostpath-csi/internal/volume/ident"
)

const (
	// probeTimeout is for a peer that sends bytes but no answer. Its link gives up on a silent one sooner.
	probeTimeout = 2 * transport.Silence
	// recent is the age up to which a probe is not repeated.
	recent = time.Second
)

// Directory remembers who answered at each discovered address, and keeps the roster up to date with this node and its peers.
type Directory struct {
	self     *peerpb.Identity
	source   discovery.Source
	links    *transport.Links
	holdsAny func() bool
	log      hclog.Logger

	mu      sync.Mutex
	entries map[string]*entry

	roster    roster.Roster
	announced atomic.Bool // the peers that answered know that this node holds something

	exchanging sync.Mutex        // held for a round of calls; taken before mu
	told       map[string]uint64 // by a peer's instance, the revision of this node's entry that it has
	exchanged  time.Time
}

// New returns the directory of an instance. It calls no peer. holdsAny is nil if the instance has nothing to announce,
// as a gateway or a single node.
func New(self *peerpb.Identity, source discovery.Source, links *transport.Links, holdsAny func() bool, log hclog.Logger) *Directory {
	return &Directory{self: self, source: source, links: links, holdsAny: holdsAny, log: log, entries: map[string]*entry{}}
}

// IsLocal reports whether a key is that of this instance's own node.
func (d *Directory) IsLocal(key string) bool { return entry{node: d.self}.holds(key) }

// Key returns the key of this instance's own node.
func (d *Directory) Key() string { return d.self.GetNodeKey() }

// entry is what is known of one address.
type entry struct {
	address string
	node    *peerpb.Identity // who last answered there, if anyone ever has
	err     error            // why the last probe or call failed; nil while the address is good
	checked time.Time        // when the last probe ended
	slow    bool             // the last probe took longer than transport.Grace
	probing chan struct{}    // closed when the running probe ends
	started time.Time        // when that one began
}

var errNoAnswerYet = errors.New("it has not answered")

// holds reports whether the node with this key is the last to have answered at the address.
func (e entry) holds(key string) bool { return e.node.GetNodeKey() == key && !e.node.GetGateway() }

// isOtherVersion reports whether a storage node runs at the address, and speaks another version of the protocol.
func (e entry) isOtherVersion() bool {
	return transport.IsOtherVersion(e.err) && e.node != nil && !e.node.GetGateway()
}

// String names an address, with its node if that is known.
func (e entry) String() string {
	if e.node == nil {
		return e.address
	}
	return "node " + e.node.GetNodeKey() + " at " + e.address
}

// probe asks the addresses that are due who they are, and returns what is then known of all of them.
// It waits for each running probe, its own or not, until the time that waitUntil gives.
func (d *Directory) probe(ctx context.Context, addresses []string, due func(entry) bool, waitUntil func(entry) time.Time) []entry {
	d.mu.Lock()
	entries := d.track(addresses)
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
		case <-time.After(time.Until(waitUntil(e))):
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

// track returns the entries of the sorted addresses, and forgets all others. It needs d.mu.
func (d *Directory) track(addresses []string) []*entry {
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

// identify probes an address. Several callers may wait for it, so it has its own deadline.
func (d *Directory) identify(e *entry) {
	ctx, cancel := context.WithTimeout(context.Background(), probeTimeout)
	defer cancel()
	node, err := d.links.Identify(ctx, e.address)
	if node != nil && ident.NodeKey(node.GetNodeKey()) != node.GetNodeKey() {
		node, err = nil, transport.NoAnswer("it calls itself %.80q, which is no node key", node.GetNodeKey())
	}

	d.mu.Lock()
	defer d.mu.Unlock()
	if node != nil {
		e.node = node
	}
	if err == nil {
		if e.err != nil && !e.checked.IsZero() {
			d.log.Info("peer answers", "address", e.address, "node", node.GetNodeKey())
		}
		e.err = nil
	} else {
		d.fail(e, err)
	}
	e.checked = time.Now()
	e.slow = e.checked.Sub(e.started) > transport.Grace
	close(e.probing)
	e.probing = nil
}

// markSilent records that a call got no answer at an address, which is then not used until a probe succeeds.
func (d *Directory) markSilent(address string, err error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if e := d.entries[address]; e != nil {
		d.fail(e, err)
	}
}

// fail records why an address cannot be used. It needs d.mu.
func (d *Directory) fail(e *entry, err error) {
	if e.err == nil || e.checked.IsZero() || transport.IsOtherVersion(e.err) != transport.IsOtherVersion(err) {
		d.log.Warn("peer does not answer", "peer", e.String(), "error", transport.Message(err))
	}
	if !transport.IsOtherVersion(err) {
		e.err = errors.New(transport.Message(err))
		return
	}
	e.err = err
	if e.isOtherVersion() {
		// Such a node cannot tell us of its first volume, nor that it is back after it was forgotten. It corrects
		// this entry once it is upgraded.
		d.roster.Set(e.node.GetNodeKey(), roster.Holding)
	}
}

// OtherVersion returns an error that says so if one of the nodes was last found to speak another version of the protocol.
func (d *Directory) OtherVersion(keys ...string) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, e := range d.entries {
		if e.isOtherVersion() && slices.Contains(keys, e.node.GetNodeKey()) {
			return unreachable(e.node.GetNodeKey(), e.address, e.err)
		}
	}
	return nil
}
