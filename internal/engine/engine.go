package engine

import (
	"context"
	"fmt"
	"io"
	"sync"

	"github.com/hashicorp/go-hclog"

	"github.com/hostpath-csi/hostpath-csi/internal/copy/transfer"
	"github.com/hostpath-csi/hostpath-csi/internal/engine/health"
	"github.com/hostpath-csi/hostpath-csi/internal/engine/live"
	"github.com/hostpath-csi/hostpath-csi/internal/engine/room"
	"github.com/hostpath-csi/hostpath-csi/internal/engine/snapshots"
	"github.com/hostpath-csi/hostpath-csi/internal/engine/views"
	"github.com/hostpath-csi/hostpath-csi/internal/engine/volumes"
	"github.com/hostpath-csi/hostpath-csi/internal/engine/work"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/watchdog"
	"github.com/hostpath-csi/hostpath-csi/internal/records"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/backing"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/disk"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/plugins"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/snapshotter"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

// Engine is one node's volumes and snapshots. It and its groups of operations are safe for concurrent use.
type Engine struct {
	handle           Handle
	groups           *snapshots.Groups
	deletedSnapshots *snapshots.Deleted
	maintenance      *maintenance

	closing  sync.Once
	closeErr error
}

// Handle is what replication, backups and schedules are built from. Each of their types keeps only the parts that it
// uses, and each part guards its own state.
type Handle struct {
	NodeKey string
	Log     hclog.Logger
	Work    *work.Worker
	Chores  *work.Chores

	// The records, with their locks, pins and commits.
	Store     *records.Store
	Volumes   *live.Volumes
	Snapshots *live.Snapshots

	// The storage.
	Disks        *disk.Set
	Plugins      *plugins.Registry
	Backings     *backing.Node
	Snapshotters snapshotter.Set
	Copier       *transfer.Copier
	Attacher     volume.Attacher
	Room         *room.Keeper

	// The operations.
	Ops         *volumes.Operations
	SnapshotOps *snapshots.Snapshots
	Views       *views.Views
	Health      *health.Health
}

// Start begins replay and the maintenance. Call it once, when Config.Remote can be used, and before any change.
func (e *Engine) Start() { e.maintenance.start() }

// Close waits for work under way until ctx ends, interrupts what is left, and releases the state. It unmounts
// nothing. Later calls return what the first did.
func (e *Engine) Close(ctx context.Context) error {
	e.closing.Do(func() {
		e.handle.Work.Stop(ctx)
		var hung error
		if e.closeErr, hung = watchdog.Ask(new(watchdog.Guard), watchdog.ShortWait, e.handle.Store.Close); hung != nil {
			e.closeErr = fmt.Errorf("the state file was left open, since its disk %w", hung)
		}
	})
	return e.closeErr
}

// Handle returns the engine's parts, for those that stand on it. Calls that come from users need only the methods below.
func (e *Engine) Handle() Handle { return e.handle }

// Lifetime ends when Close begins.
func (e *Engine) Lifetime() context.Context { return e.handle.Work.Lifetime() }

// Log returns the engine's logger.
func (e *Engine) Log() hclog.Logger { return e.handle.Log }

// NodeKey returns the node's topology value, which ends the ID of all that it makes.
func (e *Engine) NodeKey() string { return e.handle.NodeKey }

// Volumes returns the operations that make, find, change and remove volumes.
func (e *Engine) Volumes() *volumes.Volumes { return e.handle.Ops.Volumes }

// Sources returns the operations that find what a new volume can be made from.
func (e *Engine) Sources() *volumes.Sources { return e.handle.Ops.Sources }

// Mounts returns the operations that bring volumes to workloads.
func (e *Engine) Mounts() *volumes.Mounts { return e.handle.Ops.Mounts }

// Reverts returns the operation that puts a snapshot's content back.
func (e *Engine) Reverts() *volumes.Reverts { return e.handle.Ops.Reverts }

// Owners returns the operations that say which tenant a volume belongs to.
func (e *Engine) Owners() *volumes.Owners { return e.handle.Ops.Owners }

// Deleted returns the operations on volumes that are deleted but not yet purged.
func (e *Engine) Deleted() *volumes.Deleted { return e.handle.Ops.Deleted }

// Inline returns the operations on volumes that last only for as long as their pods.
func (e *Engine) Inline() *volumes.Inline { return e.handle.Ops.Inline }

// Snapshots returns the operations on snapshots.
func (e *Engine) Snapshots() *snapshots.Snapshots { return e.handle.SnapshotOps }

// DeletedSnapshots returns the operations on snapshots that are kept for an undelete.
func (e *Engine) DeletedSnapshots() *snapshots.Deleted { return e.deletedSnapshots }

// Groups returns the operations on group snapshots.
func (e *Engine) Groups() *snapshots.Groups { return e.groups }

// Exports returns the operations that stream volumes and snapshots, and that read and mount the files of snapshots.
func (e *Engine) Exports() *views.Views { return e.handle.Views }

// Health returns the operations that tell how volumes, disks, plugins and the state are.
func (e *Engine) Health() *health.Health { return e.handle.Health }

// HoldsAny reports whether there is a volume or a snapshot.
func (e *Engine) HoldsAny() bool { return e.handle.Volumes.Len()+e.handle.Snapshots.Len() > 0 }

// Replaying returns how many volumes still await their replay since the start.
func (e *Engine) Replaying() int { return int(e.maintenance.replaying.Load()) }

// Fingerprint checks every plugin now.
func (e *Engine) Fingerprint() { e.maintenance.fingerprint() }

// Backup writes a consistent copy of the state file.
func (e *Engine) Backup(w io.Writer) error { return e.handle.Store.Backup(w) }
