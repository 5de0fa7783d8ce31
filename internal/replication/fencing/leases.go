package fencing

import (
	"context"
	"crypto/rand"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/replication/lease"
	"github.com/hostpath-csi/hostpath-csi/internal/replication/ownership"
	"github.com/hostpath-csi/hostpath-csi/internal/schedule/queue"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// startGrace is how long after a start a lease lasts at least, so that there is time to have it renewed.
const startGrace = lease.Reaction

// longestBackoff bounds the wait before the leases are saved again, after a failure.
const longestBackoff = 30 * time.Second

// Stamp is a time that only the run of the driver that made it can read.
type Stamp struct {
	Run string
	At  lease.Instant
}

// Leases has this node's lease or promise for each of its volumes with failover=auto.
type Leases struct {
	cfg    Config
	run    string
	fences *queue.Queue[string]
	chores *queue.Queue[leaseChore]

	mu      sync.Mutex
	token   string
	heard   lease.Instant // when the operator was last heard, or else the start
	isHeard bool
	entries map[string]*leaseEntry
}

// leaseChore is periodic work for all leases. Each has a run of its own, so that a disk or a peer that hangs delays no other.
type leaseChore int

const (
	renewing leaseChore = iota
	fencing
	saving
)

// leaseEntry is one volume's. Leases.mu guards it.
type leaseEntry struct {
	lease.Lease
	term      ownership.Term
	promise   lease.Promise
	promoting int  // counts the promotions under way, during which no promise is made
	isHeld    bool // its writes have been held, or refused for good
}

// New returns leases that have not been started.
func New(cfg Config) *Leases {
	l := &Leases{cfg: cfg, run: rand.Text(), heard: cfg.Memory.Now(), entries: map[string]*leaseEntry{}}
	l.fences = queue.New(queue.Config[string]{Run: l.fence, MinBackoff: Interval, MaxBackoff: time.Second})
	l.chores = queue.New(queue.Config[leaseChore]{Run: l.doChore, MaxBackoff: longestBackoff})
	return l
}

// Start takes up the leases of the last run, which a restart does not end.
func (l *Leases) Start(ctx context.Context) {
	saved, now := l.cfg.Memory.Load(), l.cfg.Memory.Now()
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.cfg.HasOperator {
		l.token = saved.Token
	}
	for _, id := range l.cfg.Records.IDs() {
		isHeld := l.cfg.Mounts.IsHeld(id)
		if e := l.entry(id, l.cfg.Records.Record(id), isHeld); e != nil {
			e.Lease, e.isHeld = saved.Lease(id, now), isHeld
			if !isHeld && l.cfg.Mounts.IsMounted(id) {
				e.End = max(e.End, now+startGrace)
			}
		}
	}
	l.fences.Start(ctx)
	l.chores.Start(ctx)
}

func (l *Leases) doChore(ctx context.Context, chore leaseChore) (next time.Duration, err error) {
	switch next = lease.Interval; chore {
	case renewing:
		l.renew(ctx, l.ids())
	case fencing:
		next = Interval
		l.checkFences()
	case saving:
		if err = l.cfg.Memory.Save(l.snapshot()); err != nil {
			l.cfg.Log.Warn("the leases could not be saved, so a restart may hold writes for a moment", "error", err)
		}
	}
	if len(l.ids()) == 0 {
		next = queue.Never
	}
	return next, err
}

func (l *Leases) ids() []string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return slices.Collect(maps.Keys(l.entries))
}

func (l *Leases) snapshot() lease.Saved {
	l.mu.Lock()
	defer l.mu.Unlock()
	saved := lease.Saved{Token: l.token}
	for _, id := range slices.Sorted(maps.Keys(l.entries)) {
		saved.Add(id, l.entries[id].Lease)
	}
	return saved
}

// FailsOver reports whether a volume may be promoted without a person.
func FailsOver(rec *state.Volume) bool {
	return rec.IsHome() && rec.Deleted == 0 && !rec.Replica.OneStream && rec.Replica.View.Standbys() > 0 && volume.ReplicationOf(rec).AutoFailover
}

// entry returns a volume's entry in line with its record, or nil if it needs none. l.mu is held.
func (l *Leases) entry(id string, rec *state.Volume, orAnyway bool) *leaseEntry {
	e, now := l.entries[id], l.cfg.Memory.Now()
	if !FailsOver(rec) && !orAnyway && (e == nil || !e.isHeld && e.promoting == 0) {
		delete(l.entries, id)
		return nil
	}
	if e == nil {
		// A workload may be writing already. Its standbys count their promises from when they hear of this.
		e = &leaseEntry{Lease: lease.Lease{End: now + lease.Length}, promise: lease.Promise(now)}
		l.entries[id] = e
		for _, chore := range []leaseChore{renewing, fencing, saving} {
			l.chores.RunAfter(chore, Interval)
		}
	}
	if rec.IsHome() && rec.Replica.View.Term != e.term {
		e.term, e.promise = rec.Replica.View.Term, lease.Promise(now)
		e.Exempt = e.Exempt && e.term.Primary == l.cfg.Node
	}
	return e
}

// with runs fn under l.mu on a volume's entry and record, if it has an entry.
func (l *Leases) with(id string, fn func(*leaseEntry, *state.Volume)) {
	l.mu.Lock()
	defer l.mu.Unlock()
	rec := l.cfg.Records.Record(id)
	if e := l.entry(id, rec, false); e != nil {
		fn(e, rec)
	}
}

// Review gives a volume a lease if it needs one now, or drops one that it needs no more.
func (l *Leases) Review(id string) { l.with(id, func(*leaseEntry, *state.Volume) {}) }

// Ask returns the present time and the node's token, as a question to the operator.
func (l *Leases) Ask() (_ Stamp, token string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return Stamp{l.run, l.cfg.Memory.Now()}, l.token
}

// Renewal is the operator's answer to Ask.
type Renewal struct {
	Asked Stamp
	// Token is empty to renew nothing.
	Token string
	// Since is the token of the question. Unless DoubtsAll is set, only the volumes in Doubts have been revoked since.
	Since     string
	Doubts    []string
	DoubtsAll bool
}

// Renew takes in the operator's answer.
func (l *Leases) Renew(r Renewal) {
	asked, token := r.Asked, r.Token
	l.mu.Lock()
	defer l.mu.Unlock()
	now := l.cfg.Memory.Now()
	if asked.Run != l.run || asked.At > now {
		return
	}
	if l.heard, l.isHeard = now, true; token == "" || !l.cfg.HasOperator || token != l.token && r.Since != l.token {
		return
	}
	for id, e := range l.entries {
		if token != l.token && l.token != "" && (r.DoubtsAll || slices.Contains(r.Doubts, id)) {
			e.Lease = e.Doubt(now)
		}
		e.Lease = e.Renewed(asked.At)
	}
	if token != l.token {
		l.token = token
		l.chores.RunNow(renewing)
		l.chores.RunNow(saving)
	}
}

// IsOperatorExpected reports whether the node was told that an operator runs.
func (l *Leases) IsOperatorExpected() bool { return l.cfg.HasOperator }

// OperatorSilence returns how long no operator has been heard, and whether one has been since the start.
func (l *Leases) OperatorSilence() (_ time.Duration, isHeard bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.cfg.Memory.Now() - l.heard, l.isHeard
}

// Describe reports whether a volume's writes are held when its lease ends, and whether its term is in doubt.
func (l *Leases) Describe(id string) (isFenced, isDoubted bool) {
	l.with(id, func(e *leaseEntry, rec *state.Volume) { isFenced, isDoubted = l.isFenced(rec), e.Doubted })
	return isFenced, isDoubted
}

// isFenced is false for what has no filesystem of its own to freeze. l.mu is held.
func (l *Leases) isFenced(rec *state.Volume) bool {
	return l.token != "" && FailsOver(rec) && rec.Filesystem != "" && !rec.Block
}

// Promotion says on whose word a standby is promoted.
type Promotion struct {
	// IsAutomatic is false for a person's, who need not wait for a lease.
	IsAutomatic bool
	// Revoked is from the operator's order, or zero for a promotion by a mount.
	Revoked Stamp
}

// DuringPromotion runs a promotion if the primary's lease allows it, and makes no promise meanwhile.
func (l *Leases) DuringPromotion(id string, by Promotion, promote func() error) (err error) {
	var entry *leaseEntry
	l.with(id, func(e *leaseEntry, rec *state.Volume) {
		now, isOrdered := l.cfg.Memory.Now(), by.Revoked != Stamp{}
		switch {
		case !by.IsAutomatic:
		case isOrdered && (by.Revoked.Run != l.run || lease.IsOutdated(by.Revoked.At, e.promise, e.Lease)):
			err = ErrOutdatedOrder
		case !e.promise.HasRunOut(now):
			err = volume.ErrPending.Errorf("its primary's lease has not run out yet")
		case !isOrdered && l.isFenced(rec):
			err = volume.ErrPending.Errorf("the operator may still be renewing its primary's lease")
		}
		if err == nil {
			entry = e
			e.promoting++
		}
	})
	if err != nil {
		return err
	}
	err = promote()
	if entry != nil {
		l.mu.Lock()
		defer l.mu.Unlock()
		if entry.promoting--; err == nil {
			entry.Doubted, entry.Exempt = false, by.Revoked == Stamp{}
			l.chores.RunNow(saving)
		}
	}
	return err
}

// ErrOutdatedOrder refuses an order of the operator's from before the standby's last promise.
var ErrOutdatedOrder = volume.ErrInvalid.Errorf("the standby has heard its primary, or has started, since the operator decided on the failover")
