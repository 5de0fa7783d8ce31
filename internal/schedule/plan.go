package schedule

import (
	"crypto/sha256"
	"encoding/binary"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

// longestStagger bounds how far into its period a volume's snapshot is put off.
const longestStagger = 45 * time.Minute

// stagger returns how long after the start of each period a volume's snapshot is due. It follows from the ID, so it
// is the same after a restart. The last quarter of the shortest period is left for a snapshot that is late.
func stagger(id string, s volume.Schedule) time.Duration {
	sum := sha256.Sum256([]byte(id))
	return time.Duration(binary.BigEndian.Uint64(sum[:]) % uint64(min(s.Shortest()/4*3, longestStagger)))
}

// UntilDue returns how long it is until a volume's next snapshot or backup, given when the last was taken, or zero if
// there is none.
func UntilDue(id string, s volume.Schedule, w volume.Warmup, last time.Time) time.Duration {
	if last.IsZero() {
		return 0
	}
	now := time.Now()
	next := due(s, stagger(id, s), last, now)
	if again := w.Retake(last); !again.IsZero() && again.Before(next) {
		next = again
	}
	return next.Sub(now)
}

// The pause after a failure doubles between these, but is never longer than the schedule's shortest period.
const firstRetry, longestRetry = 10 * time.Second, 15 * time.Minute

// NextPause returns how long to wait after a failure, given the pause before it, or 0.
func NextPause(last time.Duration, s volume.Schedule) time.Duration {
	return min(max(2*last, firstRetry), longestRetry, s.Shortest())
}

// due returns when the next snapshot is to be taken, given when the last was, or zero if there is none.
func due(s volume.Schedule, offset time.Duration, last, now time.Time) time.Time {
	var earliest time.Time
	for _, r := range s {
		next := r.Period.Next(last)
		// A whole period has been missed, or the clock has been set back. Either is made up once, and at once.
		if current := r.Period.Start(now); current.After(next) || current.Before(r.Period.Start(last)) {
			return now
		}
		if next = next.Add(offset); earliest.IsZero() || next.Before(earliest) {
			earliest = next
		}
	}
	return earliest
}

// Surplus returns the snapshots or backups that no part of a schedule keeps. They are given in the order of their taking, the
// last first. Each part keeps the first snapshot of each of the last periods that have one, up to its count. Since
// periods without a snapshot do not count, no outage and no jump of the clock makes more of them go. A snapshot from
// before the volume had settled stands for its period only if that has no later one.
func Surplus[T any](s volume.Schedule, settled time.Time, snapshots []T, created func(T) time.Time) (unwanted []T) {
	periods := make([]int, len(s)) // how many each part has kept
	for i, snapshot := range snapshots {
		kept := i == 0
		for j, r := range s {
			isSamePeriod := func(other int) bool {
				return other >= 0 && other < len(snapshots) && r.Period.Start(created(snapshot)).Equal(r.Period.Start(created(snapshots[other])))
			}
			isFirst := !isSamePeriod(i+1) || created(snapshots[i+1]).Before(settled)
			isReplaced := created(snapshot).Before(settled) && isSamePeriod(i-1)
			if isFirst && !isReplaced && periods[j] < r.Count {
				kept, periods[j] = true, periods[j]+1
			}
		}
		if !kept {
			unwanted = append(unwanted, snapshot)
		}
	}
	return unwanted
}
