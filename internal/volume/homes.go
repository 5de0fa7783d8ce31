package volume

import (
	"time"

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
	// Diverged counts this node's snapshots of histories that a promotion has left behind.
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
	return ErrUnavailable.Errorf("node %q is only its standby, and its primary is node %q: try again when that answers, or if it is lost, run \"hostpath-csi volume promote\"",
		rec.Replica.Node, rec.Replica.View.Term.Primary)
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
	Presence Presence
	Primary  string // as far as the node knows
	Travels  bool   // it has, or has had, other homes
}
