package replica

import (
	"cmp"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/engine"
	"github.com/hostpath-csi/hostpath-csi/internal/ownership"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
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
	// total is about how much the copy that is under way takes, of which sent less sentBefore has gone.
	total, sentBefore int64
	// due is the time up to which the background is to sync it, and syncing says that a goroutine is at that.
	due     time.Time
	syncing bool
	retry   chan struct{} // ends the pause after a failure
}

const (
	// A standby lags if it is this many intervals and lagMargin behind, or so many syncs have failed in a row.
	lagIntervals, lagMargin, failuresToReport = 3, time.Minute, 5
	// failoverAfter is how long a primary must have been silent for failover=auto, and to be reported.
	failoverAfter = 60 * time.Second
)

// enter forgets what was learnt in another term than a record's. f.state is held.
func (f *follower) enter(rec *state.Volume) {
	if term := rec.Replica.View.Term; term.Compare(f.term) > 0 {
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
		found = f.engine.Moments(rec).Moments // Until it has answered, it may hold any of them.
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
		for _, node := range rec.Replica.View.Others(f.node) {
			f.with(rec, node, func(c *contact) { bases = append(bases, c.bases...) })
		}
		return bases
	}
	f.state.Lock()
	bases = slices.Clone(f.bases)
	f.state.Unlock()
	if bases == nil {
		return f.engine.Moments(rec).Moments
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
	if last == (ownership.Moment{}) {
		return asOf
	}
	if rec.Replica.AsOf != 0 {
		asOf = time.Unix(0, rec.Replica.AsOf)
	}
	f.state.Lock()
	defer f.state.Unlock()
	if f.current == last && f.asOf.After(asOf) {
		return f.asOf
	}
	return asOf
}

// heardPrimary notes that the primary serves, and that a moment of its has every write up to a time.
func (f *follower) heardPrimary(moment ownership.Moment, asOf time.Time) {
	rec := f.engine.Record(f.id)
	f.state.Lock()
	defer f.state.Unlock()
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

// heardFrom ends the pause of a sync with a standby that has shown itself again.
func (f *follower) heardFrom(m Message) {
	if m.Record == nil || m.Fault != "" {
		return
	}
	f.state.Lock()
	defer f.state.Unlock()
	if c := f.contacts[m.Record.Replica.Node]; c != nil && c.err != nil {
		select {
		case c.retry <- struct{}{}:
		default:
		}
	}
}

// Status implements engine.Follower.
func (s *Service) Status(rec *state.Volume) (homes []volume.Home, problem *volume.Problem) {
	f, view := s.follower(wholeID(rec)), rec.Replica.View
	homes = []volume.Home{{Node: view.Term.Primary, Role: volume.PrimaryHome}}
	if silent, cause := f.silentFor(rec); rec.IsStandby() && cause != nil {
		if homes[0].Err = cause; silent > failoverAfter {
			problem = volume.NewImpairment(volume.PrimarySilent, "its primary, node %q, has not served it for %s (%v): bring that back, or if it is lost, %s", view.Term.Primary, silent.Round(time.Second), cause, f.howToPromote(rec))
		}
	}
	for _, node := range view.Others(view.Term.Primary) {
		home := volume.Home{Node: node, Role: volume.StandbyHome}
		if node == view.Arriving {
			home.Role = volume.ArrivingHome
		}
		if node == s.node {
			home.AsOf = f.lastAsOf(rec)
		} else if rec.Replica.Role == ownership.Primary {
			problem = cmp.Or(problem, f.describeStandby(rec, &home))
		}
		homes = append(homes, home)
	}
	return homes, problem
}

// describeStandby fills in what the primary knows of a standby, and returns the problem if that lags.
func (f *follower) describeStandby(rec *state.Volume, home *volume.Home) *volume.Problem {
	var failures int
	f.state.Lock()
	if f.enter(rec); f.contacts[home.Node] != nil {
		c := f.contacts[home.Node]
		home.AsOf, home.Err, home.SentBytes, failures = c.asOf, c.err, c.sent.Load(), c.failures
	}
	f.state.Unlock()

	behind := "has no copy that is known to be whole"
	if !home.AsOf.IsZero() {
		behind = "is " + time.Since(home.AsOf).Round(time.Second).String() + " behind"
	}
	isLate := !home.AsOf.IsZero() && time.Since(home.AsOf) > lagIntervals*volume.ReplicationOf(rec).SyncInterval+lagMargin
	switch {
	case home.Err != nil && (isLate || failures >= failuresToReport):
		return volume.NewImpairment(volume.StandbyLagging, "its standby on node %q %s, and its sync fails: %v; if that node is gone for good, run \"hostpath-csi volume standby remove\"", home.Node, behind, home.Err)
	case isLate:
		return volume.NewImpairment(volume.StandbyLagging, "its standby on node %q %s, since its sync takes so long: raise --sync-bandwidth, or look at the network and the two disks", home.Node, behind)
	}
	return nil
}

// howToPromote says what a promotion of this standby would lose, and how it is done.
func (f *follower) howToPromote(rec *state.Volume) string {
	asOf := f.lastAsOf(rec)
	if len(rec.Replica.History) == 0 {
		return fmt.Sprintf("promote another standby or restore a backup, since node %q has no copy yet", f.node)
	}
	return fmt.Sprintf("run \"hostpath-csi volume promote %s %s\", whose copy is %s old: what was written after %s is then left behind",
		f.id, f.node, time.Since(asOf).Round(time.Second), asOf.UTC().Format(time.RFC3339))
}
