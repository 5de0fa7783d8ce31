// Package fencing keeps a primary with failover=auto from writing once a standby may have been promoted. It has this node's
// lease or promise for each such volume. The package lease has the rules, renew.go asks for renewals, and fence.go holds
// the writes.
package fencing

import (
	"context"

	"github.com/hashicorp/go-hclog"

	"github.com/hostpath-csi/hostpath-csi/internal/replication/lease"
	"github.com/hostpath-csi/hostpath-csi/internal/replication/protocol"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// Config is what Leases is made of.
type Config struct {
	Node string // this node's key
	// HasOperator says that the node was told that an operator runs. Without that, or until one is heard, nothing is fenced.
	HasOperator bool
	Memory      Memory
	Records     Records
	Mounts      Mounts
	Replicas    Replicas
	Peers       protocol.Dialer
	Log         hclog.Logger
}

// Memory keeps what the leases need across a restart.
type Memory interface {
	// Now reads a monotonic clock that goes on through a restart of the driver, and while the machine sleeps.
	Now() lease.Instant
	// Load returns what was saved. After a reboot, that lacks the ends.
	Load() lease.Saved
	Save(lease.Saved) error
}

// Records has the volumes that have ever had another home.
type Records interface {
	IDs() []string
	// Record returns a volume's record in any role, or nil. The caller must not change it.
	Record(id string) *state.Volume
}

// Mounts stops the writes to what is mounted on this node.
type Mounts interface {
	IsMounted(id string) bool
	// HoldWrites makes a mounted volume's writes wait until AllowWrites, and RefuseWrites makes them fail. IsHeld is true
	// from either until AllowWrites, also after a restart.
	HoldWrites(ctx context.Context, id string) error
	RefuseWrites(ctx context.Context, id string) error
	AllowWrites(ctx context.Context, id string) error
	IsHeld(id string) bool
}

// Replicas is the rest of replication.
type Replicas interface {
	// MayPromise reports whether this node is a home, and knows of no fault of the primary's.
	MayPromise(id string) bool
	// Confirm has this node ask the other homes for news of a volume, in the background.
	Confirm(id string)
	// NoteHold records how the holding or the release of a volume's writes has ended.
	NoteHold(id string, err error)
}
