// Package records keeps the records of volumes and snapshots: in memory, in the state file and in the disks' record
// logs. It alone writes those, and what the disks have promised, so the four cannot drift apart.
//
// A Table holds the records of one kind, each in an Entry. Whoever has an entry's lock may change it, by giving
// Store.Commit a Change. The table of transitions in this file says which changes are possible.
package records

import (
	"fmt"

	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// removed stands for the phase of a record that is no more.
const removed state.Phase = "removed"

// transition is a change from one phase to another. Every record begins as Creating, at first only in memory.
type transition struct{ from, to state.Phase }

// rule is what a transition brings with it.
type rule struct {
	// usesBallast lets it go ahead on a full disk. That is for all but what makes a new volume or snapshot.
	usesBallast bool
	// snapshotsOnly refuses it for a volume.
	snapshotsOnly bool
}

// transitions are the only changes that a record can go through.
var transitions = map[transition]rule{
	{state.Creating, state.Creating}:  {},                  // the intent, or a step of the creation, is recorded
	{state.Creating, state.Ready}:     {},                  // the storage is whole and durable
	{state.Creating, state.Abandoned}: {usesBallast: true}, // the creation has failed, and what it made is to be removed
	{state.Creating, removed}:         {usesBallast: true}, // it has made nothing, or what it made is gone or stays as a leftover

	{state.Ready, state.Ready}:    {usesBallast: true}, // an intent begins or ends, the volume is modified, kept as deleted or undeleted, or its storage has moved
	{state.Ready, state.Deleting}: {usesBallast: true}, // a delete has found it unused and ours
	{state.Ready, removed}:        {usesBallast: true}, // it is forgotten, and its storage stays

	{state.Deleting, state.Deleting}: {usesBallast: true}, // an uncertain write is repeated
	{state.Deleting, removed}:        {usesBallast: true}, // the storage is gone

	{state.Abandoned, state.Abandoned}: {usesBallast: true}, // an uncertain write is repeated
	{state.Abandoned, removed}:         {usesBallast: true}, // the storage is gone, or stays as a leftover

	// The state is an old copy, and the record log shows that the snapshot has been copied here again since.
	{state.Deleting, state.Ready}:  {usesBallast: true, snapshotsOnly: true},
	{state.Abandoned, state.Ready}: {usesBallast: true, snapshotsOnly: true},
}

func ruleFor(t transition, isSnapshot bool) (rule, error) {
	r, allowed := transitions[t]
	if !allowed || r.snapshotsOnly && !isSnapshot {
		return r, fmt.Errorf("a record cannot go from %s to %s: please report this with the driver's log", t.from, t.to)
	}
	return r, nil
}

// IsListed reports whether callers can know of a record in a phase. One whose delete has failed stays listed.
func IsListed(phase state.Phase) bool { return phase == state.Ready || phase == state.Deleting }

// IsLeaving reports whether a record's storage is to be removed.
func IsLeaving(phase state.Phase) bool { return phase == state.Deleting || phase == state.Abandoned }

// leavesUncertain reports whether a failed write may have changed what the next start takes for ready. A commit
// can fail after it has reached the disk, but one that finds no room doesn't get that far.
func (t transition) leavesUncertain(failure error) bool {
	return !volume.IsFull(failure) && (t.from == state.Ready) != (t.to == state.Ready)
}
