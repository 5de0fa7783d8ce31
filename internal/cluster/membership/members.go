package membership

import (
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/api/wire"
	"github.com/hostpath-csi/hostpath-csi/internal/cluster/peerpb"
	"github.com/hostpath-csi/hostpath-csi/internal/cluster/roster"
	"github.com/hostpath-csi/hostpath-csi/internal/cluster/transport"
)

const (
	// announceEvery is how often a node that holds anything looks for peers that it has not told so.
	announceEvery = 2 * time.Second
	// emptyAfter is how long a node must have been empty before it says so, which spares a node whose one
	// volume comes and goes from calling every peer each time.
	emptyAfter = 30 * time.Second
	// exchangeTimeout bounds what a peer that hangs can add to a call.
	exchangeTimeout = 2 * time.Second
)

// members keeps the roster up to date with this node and with its peers.
type members struct {
	roster.Roster
	directory *Directory
	holdsAny  func() bool // nil on a gateway

	announced atomic.Bool // the peers that answered know that this node holds something

	mu        sync.Mutex        // held for a round of calls
	told      map[string]uint64 // by a peer's instance, the revision of this node's entry that it has
	exchanged time.Time
}

// Start loads the roster from a file, and keeps the peers told of whether this node holds anything until ctx ends.
// It tells them once more then, which the returned function waits for.
func (d *Directory) Start(ctx context.Context, rosterFile string) (wait func()) {
	m := d.members
	if err := m.Load(rosterFile); err != nil {
		d.log.Warn("the list of known nodes is lost, and will be learnt again from the peers", "error", err)
	}
	var running sync.WaitGroup
	running.Go(func() { m.announceLoop(ctx) })
	return running.Wait
}

func (m *members) announceLoop(ctx context.Context) {
	for lastHeld := (time.Time{}); ; {
		if m.holdsAny() {
			lastHeld = time.Now()
		}
		if m.holdsAny() || time.Since(lastHeld) > emptyAfter {
			m.announce(ctx)
		}
		select {
		case <-time.After(announceEvery):
		case <-ctx.Done():
			last, cancel := context.WithTimeout(context.WithoutCancel(ctx), transport.Grace)
			defer cancel()
			m.announce(last)
			return
		}
	}
}

// AfterCreate tells the peers of this node's first volume before its creator hears of it.
func (d *Directory) AfterCreate(ctx context.Context) {
	if m := d.members; !m.announced.Load() && m.holdsAny() {
		m.announce(ctx)
	}
}

// updateOwnEntry sets this node's entry to whether it holds anything, whatever other nodes have said of it.
func (m *members) updateOwnEntry() roster.Entry {
	if m.holdsAny == nil {
		return roster.Entry{}
	}
	key, standing := m.directory.self.GetNodeKey(), roster.Empty
	if m.holdsAny() {
		standing = roster.Holding
	} else {
		m.announced.Store(false)
	}
	m.Set(key, standing)
	return m.Get(key)
}

// announce calls the peers that have not heard this node's entry as it is. A node that has never held anything calls nobody.
func (m *members) announce(ctx context.Context) {
	m.mu.Lock()
	defer m.mu.Unlock()
	// A peer may answer that this node is forgotten, which it then contradicts.
	for range 2 {
		own := m.updateOwnEntry()
		if own.Revision == 0 {
			return
		}
		r := m.directory.probeAll(ctx, failedAndStale, shortWait)
		m.exchangeWith(ctx, r, func(e entry) bool { return m.told[e.node.GetInstance()] != own.Revision })
		if m.updateOwnEntry().Revision == own.Revision {
			m.announced.Store(own.Standing == roster.Holding)
			return
		}
	}
}

// refresh exchanges rosters with every node that has answered a round of probes, unless that has been done since a moment.
func (m *members) refresh(ctx context.Context, r round, since time.Time) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.exchanged.Before(since) {
		m.exchanged = time.Now()
		m.exchangeWith(ctx, r, func(entry) bool { return true })
	}
}

// exchangeWith returns the nodes that have stored this roster, and those that have not. It needs m.mu.
func (m *members) exchangeWith(ctx context.Context, r round, wanted func(entry) bool) (stored, failed []string) {
	ctx, cancel := context.WithTimeout(ctx, exchangeTimeout)
	defer cancel()
	own, told := m.updateOwnEntry(), map[string]uint64{}
	peers := map[string]entry{}
	var keys []string
	for _, e := range r.entries {
		if e.err != nil || e.node.GetGateway() {
			continue
		}
		key, instance := e.node.GetNodeKey(), e.node.GetInstance()
		m.SeenAt(key, e.address)
		told[instance] = m.told[instance]
		if _, again := peers[key]; !again && instance != m.directory.self.GetInstance() && wanted(e) {
			peers[key], keys = e, append(keys, key)
		}
	}
	req := encodeRoster(m.All())
	req.From = own.Key
	answers, errs := transport.Each(keys, func(key string) (*peerpb.Roster, error) {
		answer := &peerpb.Roster{}
		return answer, m.directory.links.Invoke(transport.AddressTo(ctx, key), peers[key].address, peerpb.Peer_ExchangeRosters_FullMethodName, req, answer)
	})
	for i, key := range keys {
		m.Merge(decodeRoster(answers[i]))
		m.SeenAt(key, peers[key].address)
		if errs[i] == nil {
			told[peers[key].node.GetInstance()] = own.Revision
		}
		if errs[i] == nil && !answers[i].GetUnsaved() {
			stored = append(stored, key)
		} else {
			failed = append(failed, key)
		}
	}
	m.told = told
	m.updateOwnEntry()
	_ = m.save()
	return stored, failed
}

func (m *members) save() error {
	err := m.Save()
	if err != nil {
		m.directory.log.Debug("the list of known nodes is kept only in memory", "error", err)
	}
	return err
}

// ExchangeRosters merges a peer's roster into this node's, and returns the result.
func (d *Directory) ExchangeRosters(theirs *peerpb.Roster) *peerpb.Roster {
	m := d.members
	entries := decodeRoster(theirs)
	m.Merge(entries)
	if i := slices.IndexFunc(entries, func(e roster.Entry) bool { return e.Key == theirs.GetFrom() }); i >= 0 {
		m.SeenAt(entries[i].Key, entries[i].Address)
	}
	m.updateOwnEntry()
	unsaved := m.save() != nil
	answer := encodeRoster(m.All())
	answer.Unsaved = unsaved
	return answer
}

func encodeRoster(entries []roster.Entry) *peerpb.Roster {
	encoded := &peerpb.Roster{}
	for _, e := range entries {
		encoded.Entries = append(encoded.Entries, &peerpb.RosterEntry{Key: e.Key, Standing: int32(e.Standing), Revision: e.Revision, Address: wire.Text(e.Address)})
	}
	return encoded
}

func decodeRoster(encoded *peerpb.Roster) (entries []roster.Entry) {
	for _, e := range encoded.GetEntries() {
		entries = append(entries, roster.Entry{Key: e.GetKey(), Standing: roster.Standing(e.GetStanding()), Revision: e.GetRevision(), Address: e.GetAddress()})
	}
	return entries
}

// errMissing is what is said of a node that holds something and is no longer discovered.
var errMissing = errors.New("it is missing: it holds volumes or snapshots, and discovery no longer lists it; " +
	"bring it back, or if it is gone for good, run \"hostpath-csi node forget\"")

// missing returns the nodes that hold something, and that a round of probes has found neither answering nor silent.
func (m *members) missing(r round) []roster.Entry {
	return slices.DeleteFunc(m.All(), func(known roster.Entry) bool {
		return known.Standing != roster.Holding || slices.Contains(r.keys, known.Key) ||
			slices.ContainsFunc(r.entries, func(e entry) bool { return e.err != nil && m.keyOf(e) == known.Key })
	})
}

// keyOf returns the node that was last seen at an address, also before this instance started.
func (m *members) keyOf(e entry) string {
	if e.node != nil {
		return e.node.GetNodeKey()
	}
	var key string
	for _, known := range m.All() {
		// An address may have passed from one node to another, and then one that holds something is preferred.
		if known.Address == e.address && (key == "" || known.Standing == roster.Holding) {
			key = known.Key
		}
	}
	return key
}
