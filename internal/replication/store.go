package replication

import (
	"context"
	"io"

	"github.com/hostpath-csi/hostpath-csi/internal/copy/blocks"
	"github.com/hostpath-csi/hostpath-csi/internal/replication/fencing"
	"github.com/hostpath-csi/hostpath-csi/internal/replication/history"
	"github.com/hostpath-csi/hostpath-csi/internal/replication/home"
	"github.com/hostpath-csi/hostpath-csi/internal/replication/ownership"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/moments"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// Store is all that the service needs of its own node, by job. A method that changes something has made the change
// durable when it returns, and no method calls another node.
type Store struct {
	Records   Records
	Health    Health
	Moments   Moments
	Sender    Sender
	Receiver  Receiver
	Placement Placement
	Mounts    Mounts
	Snapshots Snapshots
	History   History
	Verifier  Verifier
	Volumes   Volumes
	Contents  Contents
	Leases    fencing.Memory
}

// Records reads and commits what this node knows of each volume's homes.
type Records interface {
	// Observe has the service told of each replicated volume: now, and whenever one changes.
	Observe(home.Observer)
	// IDs returns the volumes that have ever had another home.
	IDs() []string
	// Record returns a volume's record in any role, or nil. The caller must not change it.
	Record(id string) *state.Volume
	// Named returns the ID of the volume that holds a name, or nothing.
	Named(name string) string
	// Locate tells what this node has of a volume, and looks for a tombstone if asked to.
	Locate(id string, tombstone bool) volume.Whereabouts
	// IsDurable reports whether a record is durable, so that other nodes may hear of it.
	IsDurable(rec *state.Volume) bool
	// Prepare gives a volume its first ownership.Home, unless it has one.
	Prepare(ctx context.Context, id string) error
	// MeetOtherGeneration is Prepare for a volume of which another node has a copy from before or after a restore.
	MeetOtherGeneration(ctx context.Context, id string, theirs ownership.Term) error
	// ChangeHomes commits a step of the primary that adds or removes homes.
	ChangeHomes(ctx context.Context, id string, added home.Addition, step func(ownership.Home) (ownership.Home, error)) error
	// Learn commits another home's view and settings, if they are later than this node's.
	Learn(ctx context.Context, id string, theirs *state.Volume) error
	// Leave commits a step towards the end of this home, and drops the copy once it is a former one.
	Leave(ctx context.Context, id string, step func(ownership.Home) ownership.Home) error
}

// Health tells whether this node's storage is fit for a role. Each error is the reason why it is not.
type Health interface {
	// Fault covers the record and the storage, and StorageFault only the storage.
	Fault(ctx context.Context, id string) error
	StorageFault(id string) error
	// LacksData reports whether this node is certain to have no copy.
	LacksData(rec *state.Volume) bool
	// CheckInstant and CheckRoomToShare tell whether a primary can have standbys.
	CheckInstant(rec *state.Volume) error
	CheckRoomToShare(ctx context.Context, id string) error
	// CheckTakeOver tells whether a standby could mount the volume and serve its writes.
	CheckTakeOver(ctx context.Context, rec *state.Volume) error
}

// Moments lists, holds and removes the snapshots that syncs build on, in either role.
type Moments interface {
	Moments(rec *state.Volume) moments.Contents
	// CountBases counts the bookmarks too.
	CountBases(rec *state.Volume) int
	// IsTracked reports whether this node syncs a volume by its changed blocks, and not by clones.
	IsTracked(rec *state.Volume) bool
	// Hold has each of some nodes hold just the given moments. Held returns those that any of some nodes holds.
	Hold(rec *state.Volume, nodes []string, wanted []ownership.Moment)
	Held(rec *state.Volume, nodes []string) []ownership.Moment
	// Prune keeps only the last moment and those that another home holds.
	Prune(ctx context.Context, id string) error
}

// Sender is the primary's side of a sync and of a handover.
type Sender interface {
	// Capture takes a moment, unless the last one still has every write.
	Capture(ctx context.Context, id string, o home.CaptureOptions) (home.Captured, error)
	// Measure estimates how many bytes Send writes.
	Measure(ctx context.Context, t home.Captured, d home.Delta) int64
	Send(ctx context.Context, t home.Captured, d home.Delta, w io.Writer) error
	// Backlog, Compare and Draft are for a tracked volume. Backlog finds the base among a standby's moments, Compare makes
	// one of them a base by its checksums, and Draft is Capture for changes that are sent ahead of a moment.
	Backlog(rec *state.Volume, theirs []ownership.Moment) home.Backlog
	Compare(ctx context.Context, id, node string, m ownership.Moment, theirs home.Checksums) error
	Draft(ctx context.Context, id, node string, d home.Delta) (home.Captured, error)
	// HandOver gives up the right to mount. It fails with volume.ErrInUse unless the volume has been idle since Capture.
	HandOver(ctx context.Context, id string, to ownership.Report) error
}

// Receiver is the standby's side of a sync, of a handover and of a promotion.
type Receiver interface {
	// Receive applies what Sender.Send has written, and commits it only if it is whole.
	Receive(ctx context.Context, id string, theirs *state.Volume, s home.Shipment, stream io.Reader) error
	// Demote makes an ordinary standby of a deposed primary or a diverged copy, after saving as a snapshot what the
	// primary's history lacks. NeedsDemotion reports whether there is anything to do.
	Demote(ctx context.Context, id string) error
	NeedsDemotion(rec *state.Volume) bool
	// Promote grants this node the right to mount, unless the term is no longer from.
	Promote(ctx context.Context, id string, from ownership.Term) error
	// TakeOver makes this node the primary, if it has been granted that right.
	TakeOver(ctx context.Context, id string) (tookOver bool, _ error)
}

// Placement brings volumes to this node and between its disks.
type Placement interface {
	// Join makes this node a standby that has no copy yet. CheckJoin tells whether it would succeed.
	Join(ctx context.Context, a home.Arrival) error
	CheckJoin(ctx context.Context, a home.Arrival) error
	// Arrive makes this node a standby from one stream of the whole volume. CheckArrive tells whether it would succeed.
	Arrive(ctx context.Context, a home.Arrival, s home.Shipment, stream io.Reader) error
	CheckArrive(ctx context.Context, a home.Arrival, content volume.Content) error
	// MoveToDisk moves a volume to another disk of this node.
	MoveToDisk(ctx context.Context, id, disk string) error
	// Discard deletes for good a new volume that could not get its standbys.
	Discard(ctx context.Context, id string) error
}

// Mounts tells what is mounted on this node.
type Mounts interface {
	fencing.Mounts
	// CheckUnmounted returns volume.ErrInUse if a volume is staged or published.
	CheckUnmounted(id string) error
	IsPublished(id string) bool
	// Unstage takes off the stages of a volume that is not published.
	Unstage(ctx context.Context, id string) error
}

// Snapshots are this node's snapshots of volumes that have, or have had, other homes.
type Snapshots interface {
	history.Snapshots
	Divergences(id string) []home.Divergence
}

// History copies snapshots between nodes and between disks.
type History interface {
	history.Fetcher
	// Send writes what Fetch reads.
	Send(ctx context.Context, snapshotID string, part home.Part, w io.Writer) error
	// Gather brings this node's snapshots of an image to the disk that the volume is on.
	Gather(ctx context.Context, id string) error
}

// Verifier reads what this node has of a volume, and finds what is not as it should be.
type Verifier interface {
	// Snapshots returns the damage in this node's snapshots, and Image how much of a primary's image has changed untracked.
	Snapshots(ctx context.Context, id string, pace blocks.Pace) ([]string, error)
	Image(ctx context.Context, id string, pace blocks.Pace) (missedBytes int64, _ error)
	// Standby compares the primary's copy with what WriteChecksums writes on a standby. It returns nil if they are the same.
	Standby(ctx context.Context, id string, held ownership.Moment, theirs home.Checksums, pace blocks.Pace) (*home.Difference, error)
	WriteChecksums(ctx context.Context, id string, m ownership.Moment, pace blocks.Pace, w io.Writer) error
	// KeepCopy takes a snapshot of a standby's copy, and Resend has the primary's next sync send what that differs in.
	KeepCopy(ctx context.Context, id string) (name string, _ error)
	Resend(ctx context.Context, id string, d *home.Difference) error
	// Note commits that a verification has ended.
	Note(ctx context.Context, id string, hasDiffered bool) error
}

// Volumes are the volumes of which this node is the primary, as their users see them.
type Volumes interface {
	Get(id string) (volume.Volume, error)
	Expand(ctx context.Context, id string, size volume.Range) (volume.Volume, error)
	ExpandFilesystem(ctx context.Context, id string, size volume.Range) (volume.Volume, error)
}

// Contents describes a volume that is to be copied as a whole.
type Contents interface {
	Describe(from volume.Source) (volume.Content, error)
}
