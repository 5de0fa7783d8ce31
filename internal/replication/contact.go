package replication

import (
	"slices"
	"sync/atomic"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/engine"
	"github.com/hostpath-csi/hostpath-csi/internal/replication/ownership"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// contact is what the primary has learnt of one standby in this run and term.
type contact struct {
	// bases are the moments that the standby may hold, and that a delta could build on.
	bases []ownership.Moment
	asOf  time.Time
	// err is that of the last sync, and failures counts those in a row.
	err      error
	failures int
	sent     atomic.Int64
	// stalls counts the syncs that were ended for lack of progress since the last good one.
	stalls int
	stall  stallTimer
	// total is about how much the copy that is under way takes, of which sent less sentBefore has gone.
	total, sentBefore int64
	// due is the time up to which the background is to sync it, and syncing says that a goroutine is at that.
	due     time.Time
	syncing bool
	retry   chan struct{} // ends the pause after a failure
}

// failoverAfter is how long a primary must have been silent for failover=auto, and to be reported.
const failoverAfter = 60 * time.Second

// enter forgets what was learnt in another term than a record's. f.state is held.
func (f *follower) enter(rec *state.Volume) {
	if term := rec.Replica.View.Term; term.Compare(f.term) > 0 {
		if !term.Continues(f.term) && f.term != (ownership.Term{}) {
			// What was up to date in a history that has been left behind is not so in the new one.
			f.current, f.others = ownership.Moment{}, map[string]sighting{}
		}
		f.term, f.taken, f.silentSince, f.silence = term, engine.Taken{}, time.Time{}, nil
		f.contacts = map[string]*contact{}
	}
}

// with runs fn on the contact with a standby, under f.state.
func (f *follower) with(rec *state.Volume, node string, fn func(*contact)) {
	f.state.Lock()
	f.enter(rec)
	c := f.contacts[node]
	f.state.Unlock()
	var found []ownership.Moment
	if c == nil {
		found = f.store.Moments.Moments(rec).Moments // Until it has answered, it may hold any of them.
	}

	f.state.Lock()
	defer f.state.Unlock()
	if c = f.contacts[node]; c == nil {
		c = &contact{bases: found, retry: make(chan struct{}, 1)}
		if asOf := rec.Replica.Synced[node]; asOf != 0 {
			c.asOf = time.Unix(0, asOf)
		}
		f.contacts[node] = c
	}
	fn(c)
}

// neededBases returns the moments to keep beside the last.
func (f *follower) neededBases() (bases []ownership.Moment) {
	rec, err := f.record()
	if err != nil {
		return nil
	}
	if !rec.IsStandby() {
		return f.basesOfOthers(rec, f.node)
	}
	f.state.Lock()
	bases = slices.Clone(f.bases)
	f.state.Unlock()
	if bases == nil {
		return f.store.Moments.Moments(rec).Moments
	}
	return bases
}

// basesOfOthers returns the moments that the primary keeps for its standbys but one.
func (f *follower) basesOfOthers(rec *state.Volume, but string) (bases []ownership.Moment) {
	for _, node := range rec.Replica.View.Others(f.node) {
		if node != but {
			f.with(rec, node, func(c *contact) { bases = append(bases, c.bases...) })
		}
	}
	return bases
}

func (f *follower) keepBases(bases []ownership.Moment) {
	f.state.Lock()
	defer f.state.Unlock()
	f.bases = slices.Clone(bases)
}

// synced returns how far each standby is known to have got, for the record.
func (f *follower) synced(rec *state.Volume) map[string]int64 {
	synced := map[string]int64{}
	for _, node := range rec.Replica.View.Others(f.node) {
		f.with(rec, node, func(c *contact) {
			if !c.asOf.IsZero() {
				synced[node] = c.asOf.UnixNano()
			}
		})
	}
	return synced
}

// lastAsOf returns the time up to which the last moment of a record is known to have every write, or zero.
func (f *follower) lastAsOf(rec *state.Volume) (asOf time.Time) {
	last := rec.Replica.History.Last()
	if last == (ownership.Moment{}) || rec.Replica.IsLeftBehind() || rec.IsStandby() && f.store.Health.LacksData(rec) {
		return asOf
	}
	if rec.Replica.AsOf != 0 {
		asOf = time.Unix(0, rec.Replica.AsOf)
	}
	f.state.Lock()
	defer f.state.Unlock()
	if f.enter(rec); f.current == last && f.asOf.After(asOf) {
		return f.asOf
	}
	return asOf
}

// heardPrimary notes that the primary serves, and that a moment of its has every write up to a time.
func (f *follower) heardPrimary(moment ownership.Moment, asOf time.Time) {
	rec := f.store.Records.Record(f.id)
	f.state.Lock()
	defer f.state.Unlock()
	if rec.IsHome() {
		f.enter(rec)
	}
	f.heard, f.silentSince, f.silence = time.Now(), time.Time{}, nil
	if rec != nil && moment == rec.Replica.History.Last() && (moment != f.current || asOf.After(f.asOf)) {
		f.current, f.asOf = moment, asOf
	}
}

// missedPrimary notes a failure to hear from a primary that serves, in a call that began at a time.
func (f *follower) missedPrimary(rec *state.Volume, began time.Time, cause error) {
	f.state.Lock()
	defer f.state.Unlock()
	if f.enter(rec); f.heard.After(began) || f.term != rec.Replica.View.Term {
		return
	}
	if f.silence = cause; f.silentSince.IsZero() {
		f.silentSince = began
	}
}

// silentFor returns how long the primary has been asked in vain, and why the last call has failed.
func (f *follower) silentFor(rec *state.Volume) (time.Duration, error) {
	f.state.Lock()
	defer f.state.Unlock()
	if f.enter(rec); f.silentSince.IsZero() || f.receiving.Load() > 0 {
		return 0, nil
	}
	return time.Since(f.silentSince), f.silence
}

func (f *follower) hearsPrimary() bool {
	f.state.Lock()
	defer f.state.Unlock()
	return f.silentSince.IsZero() && time.Since(f.heard) < failoverAfter
}

// heardFrom ends the pause of a sync with a standby that has shown itself again, and starts one for a standby that has
// lost its copy.
func (f *follower) heardFrom(m Message) {
	if m.Fault != "" {
		return
	}
	f.state.Lock()
	defer f.state.Unlock()
	if c := f.contacts[m.Record.Replica.Node]; c != nil && c.err != nil {
		select {
		case c.retry <- struct{}{}:
		default:
		}
	} else if c != nil && m.NoCopy && !c.asOf.IsZero() {
		c.asOf = time.Time{}
		f.wake()
	}
}
