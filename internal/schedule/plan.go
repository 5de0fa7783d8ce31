package schedule

import (
	"crypto/sha256"
	"encoding/binary"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

const (
	// MinBackoff is the pause after a first failure. It doubles with each further one.
	MinBackoff = 10 * time.Second
	// MaxBackoff is the longest pause, unless the schedule's shortest period is less.
	MaxBackoff = 15 * time.Minute
	// ClockCheckInterval is how late a jump of the clock may be noticed.
	ClockCheckInterval = 5 * time.Minute
	// longestStagger bounds how far into its period a volume's snapshot is put off.
	longestStagger = 45 * time.Minute
)

// stagger returns how long after the start of each period a volume's snapshot is due. It follows from the ID, so it
// is the same after a restart. The last quarter of the shortest period is left for a snapshot that is late.
func stagger(id string, s volume.Schedule) time.Duration {
	sum := sha256.Sum256([]byte(id))
	return time.Duration(binary.BigEndian.Uint64(sum[:]) % uint64(min(s.Shortest()/4*3, longestStagger)))
}

// UntilDue returns how long it is until a volume's next snapshot or backup, given when the last was taken.
func UntilDue(id string, s volume.Schedule, w volume.Warmup, last time.Time) time.Duration {
	now := time.Now()
	next := due(s, stagger(id, s), last, now)
	if again := w.Retake(last); !again.IsZero() && again.Before(next) {
		next = again
	}
	return next.Sub(now)
}

// due returns when the next snapshot is to be taken, given when the last was.
func due(s volume.Schedule, offset time.Duration, last, now time.Time) time.Time {
	var earliest time.Time
	for _, r := range s {
		next := r.Period.Next(last)
		// A whole period has been missed, or the clock has been set back. In both cases, one snapshot is due now.
		if current := r.Period.Start(now); current.After(next) || current.Before(r.Period.Start(last)) {
			return now
		}
		next = next.Add(offset)
		if earliest.IsZero() || next.Before(earliest) {
			earliest = next
		}
	}
	return earliest
}

// Surplus returns the snapshots or backups that no rule of a schedule keeps. The caller gives them newest first, by the
// order in which they were taken. The newest is always kept. Each rule keeps the first snapshot of each of the last
// periods that have one, up to its count. Periods without a snapshot do not count, so an outage or a jump of the clock
// removes no extra snapshots. A snapshot from before warmupEnd is kept only if its period has no later one.
func Surplus[T any](s volume.Schedule, warmupEnd time.Time, snapshots []T, created func(T) time.Time) (unwanted []T) {
	periods := make([]int, len(s)) // how many each rule has kept
	for i, snapshot := range snapshots {
		kept := i == 0
		for j, r := range s {
			isSamePeriod := func(other int) bool {
				return other >= 0 && other < len(snapshots) && r.Period.Start(created(snapshot)).Equal(r.Period.Start(created(snapshots[other])))
			}
			isFirst := !isSamePeriod(i+1) || created(snapshots[i+1]).Before(warmupEnd)
			isReplaced := created(snapshot).Before(warmupEnd) && isSamePeriod(i-1)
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
