package volume

import (
	"time"

	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// A workload is given startTime to put its first files into a new volume, and slowStartTime if it is slow to start.
const startTime, slowStartTime = 30 * time.Second, 10 * time.Minute

// Warmup is the time in which a new volume is still empty, or holds half of a new database. A schedule takes its first
// snapshot or backup at once all the same, and takes it again at Started and at End. The zero value is a volume that
// had its data from the beginning.
type Warmup struct {
	// Unused says that the volume has never been mounted.
	Unused bool
	// A copy from before Started does not count as recent. It is zero if the first mount is not known.
	Started time.Time
	// A copy from before End stands for its period only until there is a later one.
	End time.Time
}

// WarmupOf returns that of a volume.
func WarmupOf(rec *state.Volume) (w Warmup) {
	switch {
	case !BeginsEmpty(rec):
	case rec.Unused:
		w.Unused = true
	case rec.FirstUsed != 0:
		used := time.Unix(0, rec.FirstUsed)
		w.Started, w.End = used.Add(startTime), used.Add(slowStartTime)
	default:
		w.End = time.Unix(0, rec.Created).Add(slowStartTime)
	}
	return w
}

// BeginsEmpty reports whether a volume was created without data.
func BeginsEmpty(rec *state.Volume) bool {
	return SourceOf(rec) == Source{} && !rec.FromArchive && !rec.Borrowed
}

// Retake returns when a copy that was taken at some time is to be taken again, or zero if it need not be.
func (w Warmup) Retake(taken time.Time) time.Time {
	for _, at := range []time.Time{w.Started, w.End} {
		if taken.Before(at) {
			return at
		}
	}
	return time.Time{}
}
