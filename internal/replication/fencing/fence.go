package fencing

import (
	"context"
	"fmt"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/replication/ownership"
	"github.com/hostpath-csi/hostpath-csi/internal/schedule/queue"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// Interval is how often the leases are compared with the clock. A timer for each end would not count the time for
// which the machine sleeps.
const Interval = 200 * time.Millisecond

// fenceVerdict is what is to become of a volume's writes.
type fenceVerdict int

const (
	allow  fenceVerdict = iota
	hold                // until the lease is renewed
	refuse              // for good, since another node has been promoted
)

// judge needs l.mu.
func (l *Leases) judge(e *leaseEntry, rec *state.Volume) fenceVerdict {
	switch {
	case !rec.IsHome():
		return allow
	case rec.Replica.Role != ownership.Primary && e.isHeld, rec.Replica.Role == ownership.Deposed && l.isFenced(rec):
		return refuse
	case rec.Replica.Role == ownership.Primary && l.isFenced(rec) && !e.Allows(l.cfg.Memory.Now()):
		return hold
	}
	return allow
}

func (l *Leases) verdict(id string) (verdict fenceVerdict) {
	l.with(id, func(e *leaseEntry, rec *state.Volume) { verdict = l.judge(e, rec) })
	return verdict
}

// checkFences queues the volumes whose writes are held, or are to be.
func (l *Leases) checkFences() {
	for _, id := range l.ids() {
		l.with(id, func(e *leaseEntry, rec *state.Volume) {
			if e.isHeld || l.judge(e, rec) != allow {
				l.fences.Add(id)
			}
		})
	}
}

// fence brings a volume's filesystem in line with its lease. A hold is made again and again, in case someone thaws it.
func (l *Leases) fence(ctx context.Context, id string) (_ time.Duration, err error) {
	mounts, log := l.cfg.Mounts, l.cfg.Log
	verdict, wasHeld, isAllowed := allow, false, false
	isMounted := mounts.IsMounted(id)
	l.with(id, func(e *leaseEntry, rec *state.Volume) {
		judged := l.judge(e, rec)
		if wasHeld, isAllowed = e.isHeld, judged == allow; isMounted {
			verdict = judged
		}
		e.isHeld = e.isHeld || verdict != allow
	})
	switch verdict {
	case hold:
		err = mounts.HoldWrites(ctx, id)
	case refuse:
		err = mounts.RefuseWrites(ctx, id)
	case allow:
		if !wasHeld {
			return queue.Never, nil
		}
		if !isAllowed {
			// The volume has been unstaged, but a container that hangs in a write still has the filesystem.
			err = mounts.RefuseWrites(ctx, id)
		}
		if err == nil {
			err = mounts.AllowWrites(ctx, id)
		}
		if err == nil {
			l.with(id, func(e *leaseEntry, _ *state.Volume) { e.isHeld = false })
			log.Info("a volume's writes are no longer held", "id", id)
		}
	}
	if !wasHeld {
		log.Warn("a volume's writes are held, since its lease has ended or another node has been promoted", "id", id)
	}
	l.cfg.Replicas.NoteHold(id, err)
	return queue.Never, err
}

// Problem returns one for a mounted volume whose lease has ended.
func (l *Leases) Problem(id string) (problem *volume.Problem) {
	l.with(id, func(e *leaseEntry, rec *state.Volume) {
		if e.isHeld && l.judge(e, rec) == hold {
			problem = volume.NewImpairment(volume.WritesHeld, "its writes are held: %s", whyHeld(id))
		}
	})
	return problem
}

func whyHeld(id string) string {
	return fmt.Sprintf("neither the operator nor all of its standbys have renewed its lease, so another node may have taken over: let this node reach them, or if you are sure that none has, run \"hostpath-csi volume modify %s --param failover=manual\"", id)
}
