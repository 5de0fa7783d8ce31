package volume

import (
	"fmt"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/replication/ownership"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// Homes tells where a volume is kept, as one of its homes knows it.
type Homes struct {
	// Role is this node's: an ownership.Role.
	Role string
	// Epoch counts how often the right to mount has passed, and Promotions how often without consent.
	Epoch, Promotions uint64
	SyncInterval      time.Duration
	// All has the primary first. It is empty for a volume that has never had another home.
	All []Home
	// Leaving is a home that is being replaced, or nothing.
	Leaving string
	// Diverged counts the snapshots of histories that were left behind: this node's, and on the primary also those of
	// nodes that are no longer homes.
	Diverged int
}

// Home is one node that keeps a volume.
type Home struct {
	Node string
	Role HomeRole
	// AsOf is the time up to which a standby is known to have every write. It is zero if that is not known, or if it
	// has no whole copy yet.
	AsOf time.Time
	// Err is why the last call to the node, or the last sync, has failed.
	Err error
	// SentBytes is what this node has sent to it since the start.
	SentBytes int64
}

// HomeRole is what users are told of a home.
type HomeRole string

// The roles that users are told of.
const (
	PrimaryHome  HomeRole = "primary"
	StandbyHome  HomeRole = "standby"
	ArrivingHome HomeRole = "arriving" // the target of a move that has not ended
)

// RefuseStandby returns an error for the record of a standby, for work that only the primary does.
func RefuseStandby(rec *state.Volume) error {
	if !rec.IsStandby() {
		return nil
	}
	return ErrUnavailable.Errorf("node %q is only its standby, and its primary is node %q: try again when that answers, or if it is lost, %s",
		rec.Replica.Node, rec.Replica.View.Term.Primary, HowToPromote(rec))
}

// HowToPromote returns the advice for a volume whose primary is lost, as far as a home's record alone tells it.
func HowToPromote(rec *state.Volume) string {
	id, view := rec.WholeID(), rec.Replica.View
	if others := view.Others(view.Term.Primary); len(others) == 1 && !rec.Replica.IsLeftBehind() {
		return fmt.Sprintf("run \"hostpath-csi volume promote %s %s\"", id, others[0])
	}
	return fmt.Sprintf("see which home has the newest copy with \"hostpath-csi volume inspect %s\", and give that to \"hostpath-csi volume promote\"", id)
}

// IfDataIsGone returns what to do about a volume whose data is not where its record says, and will not come back.
func IfDataIsGone(rec *state.Volume) string {
	const lastResort = "go on from a snapshot or a backup, or delete the volume, which leaves its snapshots"
	switch {
	case !rec.IsHome():
		return lastResort
	case len(rec.Replica.View.Homes) == 1:
		return lastResort + ", and any copy that a move has left, which can then be undeleted"
	case rec.Replica.View.Term.Primary != rec.Replica.Node:
		return fmt.Sprintf("have its primary send a new copy with \"hostpath-csi volume sync %s\"", rec.WholeID())
	}
	return "go on with a standby's copy: " + HowToPromote(rec)
}

// DivergenceProblem returns the problem of a snapshot with writes that are not part of the volume's history.
func DivergenceProblem(node, snapshotName, snapshotID string) *Problem {
	return NewImpairment(HistoryDiverged, "writes on node %q that a promotion, a restore or an older disk has left behind are kept in snapshot %q: take what you need from it with \"hostpath-csi volume create NAME --from %s\", then run \"hostpath-csi snapshot delete %[3]s\"",
		node, snapshotName, snapshotID)
}

// Presence is what a node has of a volume. The numbers are part of the peer protocol, and a higher one is the better
// place for a call.
type Presence int32

// The presences.
const (
	Unknown     Presence = iota // no record, and no tombstone either, or none was looked for
	MovedAway                   // a tombstone says that it lives on elsewhere
	DeletedHere                 // a tombstone says that it was deleted
	OldCopy                     // a move has left a copy, which is kept as a deleted volume
	AsStandby
	AsPrimary
)

// HasLeft reports whether the node once had the volume, which has since moved to another.
func (p Presence) HasLeft() bool { return p == MovedAway || p == OldCopy }

// Whereabouts is one node's answer to the question where a volume is.
type Whereabouts struct {
	Presence   Presence
	Primary    string // as far as the node knows
	Replicated bool   // it has, or has had, other homes
	// LeftIn is set with OldCopy, to the last term that the node knows of. The copy has no write of that term.
	LeftIn ownership.Term
	// Tombstone is set with DeletedHere, unless the volume never had another home or an earlier release deleted it.
	Tombstone *ownership.Tombstone
}
