// Package history has every home of a volume keep all of its snapshots.
//
// Each node looks after its own: it asks all others what they have,
// fetches what it lacks, and removes what should be gone. That is done after each sync that finds two homes' lists to
// differ, so that the standby already has most of a new snapshot's blocks, and otherwise by the clock.
//
// A node removes its copy on one of four kinds of evidence. A node that is silent only makes the others keep more.
//
//   - Another node has a tombstone which says that the snapshot was deleted.
//   - The schedule no longer keeps it, counting the snapshots of all nodes together.
//   - It is a scheduled one, and its volume has been deleted everywhere.
//   - This node is no home of the volume any more, and each home has a sound copy.
package history

import (
	"context"
	"time"

	"github.com/hashicorp/go-hclog"

	"github.com/hostpath-csi/hostpath-csi/internal/replication/home"
	"github.com/hostpath-csi/hostpath-csi/internal/replication/protocol"
	"github.com/hostpath-csi/hostpath-csi/internal/schedule/queue"
	"github.com/hostpath-csi/hostpath-csi/internal/support/keylock"
	"github.com/hostpath-csi/hostpath-csi/internal/support/pause"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// A node looks at a volume's snapshots once in the shortest period of its schedule, within these bounds.
const (
	shortestWait = 5 * time.Second
	LongestWait  = 10 * time.Minute
)

// Config is what a Follower is made of.
type Config struct {
	Node      string // this node's key
	Snapshots Snapshots
	Fetcher   Fetcher
	Replicas  Replicas
	Peers     protocol.Dialer
	Log       hclog.Logger
}

// Snapshots are this node's snapshots of volumes that have, or have had, other homes.
type Snapshots interface {
	// WithShared returns the volumes that have snapshots here, and may have them elsewhere too.
	WithShared() []string
	// Records returns those of a volume, the oldest first. IsSound tells whether nothing is known to be wrong with one's data.
	Records(id string) []*state.Snapshot
	IsSound(rec *state.Snapshot) bool
	// RemovalOf tells whether this node has had the snapshot with a UUID, and why it has it no more.
	RemovalOf(id string) (why state.Removal, hasHad bool)
	// Amend commits the name, the owner and the time of a delete from another node's record, if that is the later.
	Amend(ctx context.Context, theirs *state.Snapshot) error
	Remove(ctx context.Context, rec *state.Snapshot, why state.Removal) error
}

// Fetcher copies snapshots to this node.
type Fetcher interface {
	// Fetch makes this home's copy of another node's snapshot.
	Fetch(ctx context.Context, id string, theirs *state.Snapshot, from home.Holder) error
}

// Replicas is the rest of replication.
type Replicas interface {
	// Record returns a volume's record in any role, or nil. The caller must not change it.
	Record(id string) *state.Volume
	// CanFetch reports whether this node is a home that is ready for a volume's snapshots.
	CanFetch(id string) bool
	// Poll returns what each node that answers says of a volume, this one included. It also asks the needed nodes.
	Poll(ctx context.Context, id string, req protocol.Request, needed ...string) map[string]protocol.Reply
	// HaveAllAnswered reports whether a poll has reached every node that can hold volumes.
	HaveAllAnswered(ctx context.Context, replies map[string]protocol.Reply) bool
	// NoteHistory records how the fetching and the removing of a volume's snapshots have ended.
	NoteHistory(id string, notFetched, notRemoved error)
}

// Follower looks after one node's snapshots of the volumes that have, or have had, other homes.
type Follower struct {
	cfg Config
	// following has a lock for each volume, which is held while its snapshots are fetched or removed.
	following keylock.Set
	looks     *queue.Queue[string]
}

// New returns a follower that has not been started.
func New(cfg Config) *Follower {
	f := &Follower{cfg: cfg}
	f.looks = queue.New(queue.Config[string]{
		Run: func(ctx context.Context, id string) (time.Duration, error) { return f.follow(ctx, id, nil) }, MinBackoff: shortestWait, MaxBackoff: LongestWait,
	})
	return f
}

// Start begins the background work, which goes on until ctx ends.
func (f *Follower) Start(ctx context.Context) {
	f.looks.Start(ctx)
	go func() {
		for known := map[string]bool{}; pause.For(ctx, shortestWait); {
			now := map[string]bool{}
			for _, id := range f.cfg.Snapshots.WithShared() {
				if now[id] = true; !known[id] {
					f.Queue(id)
				}
			}
			known = now
		}
	}()
}

// Queue has a volume's snapshots looked at soon.
func (f *Follower) Queue(id string) { f.looks.Add(id) }

// Follow looks at a volume's snapshots now. It returns once this home has all that a needed node has, or any that answers.
func (f *Follower) Follow(ctx context.Context, id string, needed ...string) error {
	_, err := f.follow(ctx, id, needed)
	return err
}
