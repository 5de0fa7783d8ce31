package membership

import (
	"context"
	"errors"
	"slices"
	"sync"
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

// Start loads the roster from a file, and keeps the peers told of whether this node holds anything until ctx ends.
// It tells them once more then, which the returned function waits for.
func (d *Directory) Start(ctx context.Context, rosterFile string) (wait func()) {
	if d.holdsAny == nil {
		return func() {}
	}
	if err := d.roster.Load(rosterFile); err != nil {
		d.log.Warn("the list of known nodes is lost, and will be learnt again from the peers", "error", err)
	}
	var running sync.WaitGroup
	running.Go(func() { d.announceLoop(ctx) })
	return running.Wait
}

func (d *Directory) announceLoop(ctx context.Context) {
	for lastHeld := (time.Time{}); ; {
		if d.holdsAny() {
			lastHeld = time.Now()
		}
		if d.holdsAny() || time.Since(lastHeld) > emptyAfter {
			d.announce(ctx)
		}
		select {
		case <-time.After(announceEvery):
		case <-ctx.Done():
			last, cancel := context.WithTimeout(context.WithoutCancel(ctx), transport.Grace)
			defer cancel()
			d.announce(last)
			return
		}
	}
}

// AfterCreate tells the peers of this node's first volume before its creator hears of it.
func (d *Directory) AfterCreate(ctx context.Context) {
	if d.holdsAny != nil && !d.announced.Load() && d.holdsAny() {
		d.announce(ctx)
	}
}

// updateOwnEntry sets this node's entry to whether it holds anything, whatever other nodes have said of it.
func (d *Directory) updateOwnEntry() roster.Entry {
	if d.holdsAny == nil {
		return roster.Entry{}
	}
	key, standing := d.self.GetNodeKey(), roster.Empty
	if d.holdsAny() {
		standing = roster.Holding
	} else {
		d.announced.Store(false)
	}
	d.roster.Set(key, standing)
	return d.roster.Get(key)
}

// announce calls the peers that have not heard this node's entry as it is. A node that has never held anything calls nobody.
func (d *Directory) announce(ctx context.Context) {
	d.exchanging.Lock()
	defer d.exchanging.Unlock()
	// A peer may answer that this node is forgotten, which it then contradicts.
	for range 2 {
		own := d.updateOwnEntry()
		if own.Revision == 0 {
			return
		}
		r := d.probeAll(ctx, failedAndStale, shortWait)
		d.exchangeWith(ctx, r, func(e entry) bool { return d.told[e.node.GetInstance()] != own.Revision })
		if d.updateOwnEntry().Revision == own.Revision {
			d.announced.Store(own.Standing == roster.Holding)
			return
		}
	}
}

// refreshRoster exchanges rosters with every node that has answered a round of probes, unless that has been done since
// a moment.
func (d *Directory) refreshRoster(ctx context.Context, r round, since time.Time) {
	d.exchanging.Lock()
	defer d.exchanging.Unlock()
	if d.exchanged.Before(since) {
		d.exchanged = time.Now()
		d.exchangeWith(ctx, r, everyEntry)
	}
}

// exchangeWith returns the nodes that have stored this roster, and those that have not. It needs d.exchanging.
func (d *Directory) exchangeWith(ctx context.Context, r round, wanted func(entry) bool) (stored, failed []string) {
	ctx, cancel := context.WithTimeout(ctx, exchangeTimeout)
	defer cancel()
	own, told := d.updateOwnEntry(), map[string]uint64{}
	peers := map[string]entry{}
	var keys []string
	for _, e := range r.entries {
		if e.err != nil || e.node.GetGateway() {
			continue
		}
		key, instance := e.node.GetNodeKey(), e.node.GetInstance()
		d.roster.SeenAt(key, e.address)
		told[instance] = d.told[instance]
		if _, again := peers[key]; !again && instance != d.self.GetInstance() && wanted(e) {
			peers[key], keys = e, append(keys, key)
		}
	}
	req := encodeRoster(d.roster.All())
	req.From = own.Key
	answers, errs := transport.Each(keys, func(key string) (*peerpb.Roster, error) {
		answer := &peerpb.Roster{}
		return answer, d.links.Invoke(transport.AddressTo(ctx, key), peers[key].address, peerpb.Peer_ExchangeRosters_FullMethodName, req, answer)
	})
	for i, key := range keys {
		d.roster.Merge(decodeRoster(answers[i]))
		d.roster.SeenAt(key, peers[key].address)
		if errs[i] == nil {
			told[peers[key].node.GetInstance()] = own.Revision
		}
		if errs[i] == nil && !answers[i].GetUnsaved() {
			stored = append(stored, key)
		} else {
			failed = append(failed, key)
		}
	}
	d.told = told
	d.updateOwnEntry()
	_ = d.saveRoster()
	return stored, failed
}

func (d *Directory) saveRoster() error {
	err := d.roster.Save()
	if err != nil {
		d.log.Debug("the list of known nodes is kept only in memory", "error", err)
	}
	return err
}

// ExchangeRosters merges a peer's roster into this node's, and returns the result.
func (d *Directory) ExchangeRosters(theirs *peerpb.Roster) *peerpb.Roster {
	entries := decodeRoster(theirs)
	d.roster.Merge(entries)
	if i := slices.IndexFunc(entries, func(e roster.Entry) bool { return e.Key == theirs.GetFrom() }); i >= 0 {
		d.roster.SeenAt(entries[i].Key, entries[i].Address)
	}
	d.updateOwnEntry()
	unsaved := d.saveRoster() != nil
	answer := encodeRoster(d.roster.All())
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

// missingNodes returns the nodes that hold something, and that a round of probes has found neither answering nor silent.
func (d *Directory) missingNodes(r round) []roster.Entry {
	return slices.DeleteFunc(d.roster.All(), func(known roster.Entry) bool {
		return known.Standing != roster.Holding || slices.Contains(r.keys, known.Key) ||
			slices.ContainsFunc(r.entries, func(e entry) bool { return e.err != nil && d.keyOf(e) == known.Key })
	})
}

// keyOf returns the node that was last seen at an address, also before this instance started.
func (d *Directory) keyOf(e entry) string {
	if e.node != nil {
		return e.node.GetNodeKey()
	}
	var key string
	for _, known := range d.roster.All() {
		// An address may have passed from one node to another, and then one that holds something is preferred.
		if known.Address == e.address && (key == "" || known.Standing == roster.Holding) {
			key = known.Key
		}
	}
	return key
}
