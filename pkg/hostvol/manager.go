package hostvol

import (
	"context"
	"io"

	"github.com/hostpath-csi/hostpath-csi/internal/engine"
	"github.com/hostpath-csi/hostpath-csi/internal/schedule"
)

// Manager is one node's volumes and snapshots. It is safe for concurrent use.
type Manager engine.Engine

// Open checks and loads a node's state, or makes its first.
func Open(cfg Config) (*Manager, error) {
	full, err := cfg.forEngine()
	if err != nil {
		return nil, err
	}
	e, err := engine.Open(full)
	return (*Manager)(e), err
}

func (m *Manager) engine() *engine.Engine { return (*engine.Engine)(m) }

// Start begins replay, the maintenance and the volumes' schedules. Call it once, when Remote can be used, and before
// any change.
func (m *Manager) Start() {
	e := m.engine()
	e.Start()
	schedule.Start(e.Lifetime(), schedule.Config{Volumes: e.Schedules(), Snapshots: e.Snapshots(), Log: e.Log()})
}

// Close waits for work under way until ctx ends, interrupts what is left, and releases the state. It unmounts
// nothing, and may be called again.
func (m *Manager) Close(ctx context.Context) error { return m.engine().Close(ctx) }

// NodeKey returns the node's topology value, which ends each of its IDs.
func (m *Manager) NodeKey() string { return m.engine().NodeKey() }

// Backup writes a consistent copy of the state file.
func (m *Manager) Backup(w io.Writer) error { return m.engine().Backup(w) }

// Replaying returns how many volumes still await their replay since the start.
func (m *Manager) Replaying() int { return m.engine().Replaying() }

// Fingerprint checks every plugin now, and drops those that are gone and have no volumes.
func (m *Manager) Fingerprint() { m.engine().Fingerprint() }

// Create makes a volume, or returns the one of that name if it matches.
func (m *Manager) Create(ctx context.Context, spec Spec) (Volume, error) {
	return m.engine().Volumes().Create(ctx, spec)
}

// Room returns nil if Create would take on the spec now, and otherwise the reason.
func (m *Manager) Room(spec Spec) error { return m.engine().Volumes().Room(spec) }

// Capacity returns the room for new volumes with these parameters.
func (m *Manager) Capacity(parameters map[string]string, access Access) (Capacity, error) {
	return m.engine().Volumes().Capacity(parameters, access)
}

// Get returns a volume.
func (m *Manager) Get(id string) (Volume, error) { return m.engine().Volumes().Get(id) }

// Holds reports whether a volume has the name, even one that is still being made or removed.
func (m *Manager) Holds(name string) bool { return m.engine().Volumes().Holds(name) }

// List returns the volumes after an ID, in the order of their IDs. A limit of 0 means all.
func (m *Manager) List(afterID string, limit int) []Volume {
	return m.engine().Volumes().List(afterID, limit)
}

// Expand makes a volume's storage at least as large as size asks. Its filesystem follows at ExpandFilesystem or the
// next Mount.
func (m *Manager) Expand(ctx context.Context, id string, size Range) (Volume, error) {
	return m.engine().Volumes().Expand(ctx, id, size)
}

// ExpandFilesystem is Expand, and then grows the filesystem and the loop devices to match.
func (m *Manager) ExpandFilesystem(ctx context.Context, id string, size Range) (Volume, error) {
	return m.engine().Volumes().ExpandFilesystem(ctx, id, size)
}

// Accept makes whatever the plugin now answers with the volume's data.
func (m *Manager) Accept(ctx context.Context, id string) error {
	return m.engine().Volumes().Accept(ctx, id, false)
}

// Delete removes a volume that is not in use. It succeeds if there is none.
func (m *Manager) Delete(ctx context.Context, id string) error {
	return m.engine().Volumes().Delete(ctx, id)
}

// Mount stages or publishes a volume. Neither depends on the other having been done.
func (m *Manager) Mount(ctx context.Context, id string, access Access, target Target) error {
	return m.engine().Mounts().Mount(ctx, id, access, target)
}

// Unmount undoes Mount. It waits for no plugin, and works for a volume that the manager doesn't know.
func (m *Manager) Unmount(ctx context.Context, id string, target Target) error {
	return m.engine().Mounts().Unmount(ctx, id, target)
}

// Mounts returns the targets at which a volume is staged or published.
func (m *Manager) Mounts(id string) ([]string, error) { return m.engine().Mounts().Targets(id) }

// CheckMounted returns ErrNotFound unless the volume is at path.
func (m *Manager) CheckMounted(id, path string) error { return m.engine().Mounts().Check(id, path) }

// CreateSnapshot snapshots a volume, or returns the snapshot of that name if it is of that volume. If that takes
// long it returns ErrPending and carries on.
func (m *Manager) CreateSnapshot(ctx context.Context, name, volumeID string, parameters map[string]string) (Snapshot, error) {
	return m.engine().Snapshots().Create(ctx, name, volumeID, parameters)
}

// DeleteSnapshot removes a snapshot. It succeeds if there is none.
func (m *Manager) DeleteSnapshot(ctx context.Context, id string) error {
	return m.engine().Snapshots().Delete(ctx, id)
}

// GetSnapshot returns a snapshot.
func (m *Manager) GetSnapshot(id string) (Snapshot, error) { return m.engine().Snapshots().Get(id) }

// HoldsSnapshot is Holds for snapshots.
func (m *Manager) HoldsSnapshot(name string) bool { return m.engine().Snapshots().Holds(name) }

// ListSnapshots is List for snapshots: of one volume, or of all if volumeID is empty.
func (m *Manager) ListSnapshots(volumeID, afterID string, limit int) []Snapshot {
	return m.engine().Snapshots().List(volumeID, afterID, limit)
}

// Describe tells another node what a source on this one holds.
func (m *Manager) Describe(from Source) (Content, error) { return m.engine().Exports().Describe(from) }

// Send writes a source as a tar stream: of its files, or of its one image.
func (m *Manager) Send(ctx context.Context, from Source, w io.Writer) error {
	return m.engine().Exports().Send(ctx, from, w)
}

// Export writes a volume's files as a tar stream, or for raw block its one image. Unless fuzzy, it fails if it
// cannot get them as they were at one instant.
func (m *Manager) Export(ctx context.Context, volumeID string, fuzzy bool, w io.Writer) error {
	return m.engine().Exports().Export(ctx, Source{Volume: volumeID}, fuzzy, w)
}

// Health returns what is wrong with a volume, which is nothing if it is well.
func (m *Manager) Health(id string) ([]Problem, error) { return m.engine().Health().OfVolume(id) }

// Usage returns a volume's own figures, at once. Where they take a walk, they may lag behind.
func (m *Manager) Usage(id string) (Usage, error) { return m.engine().Health().Usage(id) }

// Disks returns the state of each disk.
func (m *Manager) Disks() []DiskStatus { return m.engine().Health().Disks() }

// Plugins returns the built-in plugins, and the others that have been healthy or have volumes.
func (m *Manager) Plugins() []PluginStatus { return m.engine().Health().Plugins() }

// Strays lists what lies among the volumes and snapshots without a record. The driver never removes it.
func (m *Manager) Strays() []string { return m.engine().Health().Strays() }
