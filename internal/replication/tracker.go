package replication

import (
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/cluster/transport"
	"github.com/hostpath-csi/hostpath-csi/internal/replication/home"
	"github.com/hostpath-csi/hostpath-csi/internal/replication/ownership"
	"github.com/hostpath-csi/hostpath-csi/internal/replication/protocol"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// failoverAfter is how long a primary must have been silent for failover=auto, and to be reported.
const failoverAfter = 60 * time.Second

// tracker is what this run of the driver has observed of one volume's homes. None of it is stored, and a new term
// resets most of it. It calls no other node.
type tracker struct {
	id, node string
	store    *Store
	// receiving counts the deltas that are arriving, during which the primary does not count as silent.
	receiving atomic.Int32

	mu   sync.Mutex
	term ownership.Term // the latest that has been seen
	// current is a moment that is known to have every write up to asOf, which may be later than when it was taken.
	current ownership.Moment
	asOf    time.Time
	// others is what each node has last said of the volume, since the last promotion.
	others map[string]sighting

	// The primary has a contact for each standby, and its last capture.
	contacts map[string]*contact
	taken    home.Captured

	// These are a standby's. heard is when it last heard from a serving primary, silentSince is when its calls to the
	// primary began to fail, and silence is the error of the last such call.
	heard, silentSince time.Time
	silence            error
}

// contact is what the primary knows of one standby. tracker.mu guards all but sent and stall.
type contact struct {
	// asOf is the time up to which the standby has every write, and due is the time that the queued sync must reach.
	asOf, due time.Time
	// err is that of the last sync, and failures counts those in a row.
	err      error
	failures int
	// stalls counts the syncs that were ended for lack of progress since the last good one.
	stalls int
	stall  stallTimer
	link   link
	// isRetry says that the queued sync has failed before.
	isRetry bool
	// sent counts all bytes, and saved those that compression has spared. The copy that is under way began when their
	// sum was sentBefore, and takes about total.
	saved             atomic.Int64
	sent              atomic.Int64
	sentBefore, total int64
}

// sighting is what another node has last said of a volume.
type sighting struct {
	hasRecord bool
	held      heldCopy // zero unless the node is a standby with a usable copy
	diverged  []home.Divergence
}

// heldCopy is a home with the time up to which its copy has every write. Its history is empty if it has no copy.
type heldCopy struct {
	ownership.Home
	asOf time.Time
}

// lockForTerm takes t.mu, which the caller must release. If rec has a later term, the earlier term's observations are
// dropped.
func (t *tracker) lockForTerm(rec *state.Volume) {
	t.mu.Lock()
	if !rec.IsHome() || rec.Replica.View.Term.Compare(t.term) <= 0 {
		return
	}
	term := rec.Replica.View.Term
	if !term.Continues(t.term) && t.term != (ownership.Term{}) {
		// What was up to date in a history that has been left behind is not so in the new one.
		t.current, t.others = ownership.Moment{}, map[string]sighting{}
	}
	t.term, t.taken, t.silentSince, t.silence = term, home.Captured{}, time.Time{}, nil
	t.contacts = map[string]*contact{}
}

// withContact runs fn under t.mu on the contact with a standby, which it makes if need be.
func (t *tracker) withContact(rec *state.Volume, node string, fn func(*contact)) {
	t.lockForTerm(rec)
	defer t.mu.Unlock()
	if t.contacts[node] == nil {
		t.contacts[node] = new(contact)
		if asOf := rec.Replica.Synced[node]; asOf != 0 {
			t.contacts[node].asOf = time.Unix(0, asOf)
		}
	}
	fn(t.contacts[node])
}

// ifContact runs fn under t.mu on the contact with a standby, if there is one in the present term.
func (t *tracker) ifContact(node string, fn func(*contact)) {
	t.lockForTerm(t.store.Records.Record(t.id))
	defer t.mu.Unlock()
	if c := t.contacts[node]; c != nil {
		fn(c)
	}
}

// dropContact forgets a contact, unless a later term has already replaced it.
func (t *tracker) dropContact(node string, c *contact) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.contacts[node] == c {
		delete(t.contacts, node)
	}
}

// lastCapture returns the primary's last capture in a record's term, or the zero value.
func (t *tracker) lastCapture(rec *state.Volume) home.Captured {
	t.lockForTerm(rec)
	defer t.mu.Unlock()
	return t.taken
}

func (t *tracker) noteCapture(taken home.Captured) {
	t.lockForTerm(taken.Record)
	defer t.mu.Unlock()
	t.taken, t.current, t.asOf = taken, taken.Moment(), taken.AsOf
}

// synced returns how far each standby is known to have got, for the record.
func (t *tracker) synced(rec *state.Volume) map[string]int64 {
	synced := map[string]int64{}
	for _, node := range rec.Replica.View.Others(t.node) {
		t.withContact(rec, node, func(c *contact) {
			if !c.asOf.IsZero() {
				synced[node] = c.asOf.UnixNano()
			}
		})
	}
	return synced
}

// lastAsOf returns the time up to which the last moment of a record is known to have every write, or zero.
func (t *tracker) lastAsOf(rec *state.Volume) (asOf time.Time) {
	last := rec.Replica.History.Last()
	if last == (ownership.Moment{}) || rec.Replica.IsLeftBehind() || rec.IsStandby() && t.store.Health.LacksData(rec) {
		return asOf
	}
	if rec.Replica.AsOf != 0 {
		asOf = time.Unix(0, rec.Replica.AsOf)
	}
	t.lockForTerm(rec)
	defer t.mu.Unlock()
	if t.current == last && t.asOf.After(asOf) {
		return t.asOf
	}
	return asOf
}

// heardPrimary notes that the primary serves, and that one of its moments has every write up to a time.
func (t *tracker) heardPrimary(moment ownership.Moment, asOf time.Time) {
	rec := t.store.Records.Record(t.id)
	t.lockForTerm(rec)
	defer t.mu.Unlock()
	t.heard, t.silentSince, t.silence = time.Now(), time.Time{}, nil
	if rec.IsHome() && moment == rec.Replica.History.Last() && (moment != t.current || asOf.After(t.asOf)) {
		t.current, t.asOf = moment, asOf
	}
}

// missedPrimary notes a failure to hear from a serving primary, in a call that began at a time.
func (t *tracker) missedPrimary(rec *state.Volume, began time.Time, cause error) {
	t.lockForTerm(rec)
	defer t.mu.Unlock()
	if t.heard.After(began) || t.term != rec.Replica.View.Term {
		return
	}
	// A primary that ran another version was alive and may have been writing, so that time does not count for a failover.
	if t.silentSince.IsZero() || transport.IsOtherVersion(t.silence) && !transport.IsOtherVersion(cause) {
		t.silentSince = began
	}
	t.silence = cause
}

// silentFor returns how long the primary has been asked in vain, and why the last call has failed.
func (t *tracker) silentFor(rec *state.Volume) (time.Duration, error) {
	t.lockForTerm(rec)
	defer t.mu.Unlock()
	if t.silentSince.IsZero() || t.receiving.Load() > 0 {
		return 0, nil
	}
	return time.Since(t.silentSince), t.silence
}

// isPrimaryFaulty reports whether the primary has answered the last call, and does not serve the volume.
func (t *tracker) isPrimaryFaulty() bool {
	t.lockForTerm(t.store.Records.Record(t.id))
	defer t.mu.Unlock()
	return t.silence != nil && !transport.IsUnanswered(t.silence)
}

func (t *tracker) hearsPrimary() bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.silentSince.IsZero() && time.Since(t.heard) < failoverAfter
}

func (t *tracker) noteSighting(node string, said protocol.Statement) {
	seen := sighting{hasRecord: said.Record != nil || said.Fault != "", diverged: said.Diverged}
	if said.Record.IsStandby() && said.Fault == "" && !said.NoCopy {
		seen.held = heldCopy{said.Record.Replica.Home, said.AsOf}
	}
	if rec := t.store.Records.Record(t.id); rec.IsHome() {
		t.lockForTerm(rec)
		defer t.mu.Unlock()
		t.others[node] = seen
	}
}

func (t *tracker) forgetSighting(node string) {
	t.mu.Lock()
	defer t.mu.Unlock()
	delete(t.others, node)
}

// unsurveyed returns the answering nodes that are no homes, and have yet to say that they have nothing of the volume.
// It forgets the nodes that do not answer, so that they are surveyed again when they are back.
func (t *tracker) unsurveyed(rec *state.Volume, answering []string) []string {
	t.lockForTerm(rec)
	defer t.mu.Unlock()
	maps.DeleteFunc(t.others, func(node string, _ sighting) bool { return !slices.Contains(answering, node) })
	return slices.DeleteFunc(slices.Clone(answering), func(node string) bool {
		seen, isSeen := t.others[node]
		return rec.Replica.View.HasHome(node) || isSeen && !seen.hasRecord && len(seen.diverged) == 0
	})
}

// divergedElsewhere returns the divergence snapshots of the nodes that are no longer homes.
func (t *tracker) divergedElsewhere(rec *state.Volume) (found []home.Divergence) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, node := range slices.Sorted(maps.Keys(t.others)) {
		if !rec.Replica.View.HasHome(node) {
			found = append(found, t.others[node].diverged...)
		}
	}
	return found
}

// newestCopy returns the copy whose promotion would lose the least: this standby's, or that of one which has replied.
func (t *tracker) newestCopy(rec *state.Volume) heldCopy {
	newest := heldCopy{rec.Replica.Home, t.lastAsOf(rec)}
	if t.store.Health.LacksData(rec) {
		newest.History = nil
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, node := range slices.Sorted(maps.Keys(t.others)) {
		switch other := t.others[node].held; {
		case other.View.Term != rec.Replica.View.Term:
		case other.IsAheadOf(newest.Home):
			newest = other
		case other.History.Last() == newest.History.Last() && other.asOf.After(newest.asOf):
			newest.asOf = other.asOf
		}
	}
	return newest
}
