package hostvol

import (
	"maps"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/ident"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// index finds volumes or snapshots. Manager.mu guards it.
type index[T comparable] struct {
	byID   map[string]T
	byName map[string]T
}

func newIndex[T comparable](size int) index[T] {
	return index[T]{make(map[string]T, size), make(map[string]T, size)}
}

func (x index[T]) add(id, name string, item T) {
	x.byID[id] = item
	if name != "" {
		x.byName[name] = item
	}
}

func (x index[T]) remove(id, name string) {
	delete(x.byID, id)
	delete(x.byName, name)
}

// volume is a record with what is known of it in this run.
type volume struct {
	// rec is replaced, never changed, so that readers need no lock.
	rec      atomic.Pointer[state.Volume]
	gone     atomic.Bool
	replayed atomic.Bool
	inDoubt  atomic.Bool             // the state file may differ from rec on whether it is ready
	trouble  atomic.Pointer[Problem] // why the last replay, mount or delete failed
	ungrown  atomic.Pointer[Problem] // why the filesystem last failed to grow
	// unreplayed is why the last replay failed, if the volume is used nonetheless because its directory is in place.
	unreplayed atomic.Pointer[Problem]

	// These are as of the last replay, and guarded by the volume's lock.
	root     rootID
	answered string // the plugin's path, whether or not it was accepted

	// Guarded by Manager.mu.
	pins     int // copies that are reading it
	reserved int64
	path     string // what it holds in Manager.paths

	whole  atomic.Pointer[wholeness]
	walk   walkCache
	copies copyHistory
}

func (v *volume) record() *state.Volume { return v.rec.Load() }

// walkCache holds the last measurement of a directory.
type walkCache struct {
	mu            sync.Mutex
	bytes, inodes int64
	freshUntil    time.Time
	running       chan struct{}
}

// snapshot is a record with its readers.
type snapshot struct {
	rec     atomic.Pointer[state.Snapshot]
	inDoubt atomic.Bool // as for a volume

	// Guarded by Manager.mu.
	pins     int
	doomed   bool
	reserved int64
}

func (s *snapshot) record() *state.Snapshot { return s.rec.Load() }

// acknowledged reports whether a caller can know of the record. One whose delete failed stays visible.
func acknowledged(phase state.Phase) bool { return phase == state.Ready || phase == state.Deleting }

func isLeaving(phase state.Phase) bool { return phase == state.Deleting || phase == state.Abandoned }

func (m *Manager) findVolume(id string) (*volume, error) {
	local, err := m.local("volume", id)
	if err != nil {
		return nil, err
	}
	m.mu.Lock()
	v := m.volumes.byID[local]
	m.mu.Unlock()
	if v == nil || !acknowledged(v.record().Phase) {
		return nil, notFound("volume", id)
	}
	return v, nil
}

func (m *Manager) volumeNamed(name string) *volume {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.volumes.byName[name]
}

func (m *Manager) volumeList() []*volume {
	m.mu.Lock()
	defer m.mu.Unlock()
	return slices.Collect(maps.Values(m.volumes.byID))
}

func (m *Manager) snapshotList() []*snapshot {
	m.mu.Lock()
	defer m.mu.Unlock()
	return slices.Collect(maps.Values(m.snapshots.byID))
}

// Get returns a volume.
func (m *Manager) Get(id string) (Volume, error) {
	v, err := m.findVolume(id)
	if err != nil {
		return Volume{}, err
	}
	return m.describe(v.record()), nil
}

// Holds reports whether a volume has the name, even one that is still being made or removed.
func (m *Manager) Holds(name string) bool { return m.volumeNamed(name) != nil }

// HoldsAny reports whether there is a volume or a snapshot.
func (m *Manager) HoldsAny() bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	return len(m.volumes.byID)+len(m.snapshots.byID) > 0
}

// List returns the volumes after an ID, in the order of their IDs. A limit of 0 means all.
func (m *Manager) List(afterID string, limit int) []Volume {
	var records []*state.Volume
	for _, v := range m.volumeList() {
		if rec := v.record(); acknowledged(rec.Phase) {
			records = append(records, rec)
		}
	}
	return page(m.key, records, afterID, limit, func(r *state.Volume) string { return r.ID }, m.describe)
}

func page[R, T any](nodeKey string, records []R, afterID string, limit int, localID func(R) string, describe func(R) T) []T {
	type keyed struct {
		id     string
		record R
	}
	var after []keyed
	for _, r := range records {
		if id := ident.Join(localID(r), nodeKey); id > afterID {
			after = append(after, keyed{id, r})
		}
	}
	slices.SortFunc(after, func(a, b keyed) int { return strings.Compare(a.id, b.id) })
	if limit > 0 && len(after) > limit {
		after = after[:limit]
	}
	items := make([]T, len(after))
	for i, k := range after {
		items[i] = describe(k.record)
	}
	return items
}

func (m *Manager) describe(rec *state.Volume) Volume {
	return Volume{
		ID: ident.Join(rec.ID, m.key), Name: rec.Name, Namespace: rec.Namespace, Claim: rec.Claim,
		Plugin: rec.Plugin, Parameters: maps.Clone(rec.Parameters), Disk: rec.Disk, Path: m.realPath(rec),
		Bytes: rec.Bytes, Enforced: rec.Enforced, Block: rec.Block, Filesystem: rec.Filesystem, Shared: rec.Shared,
		Source: sourceOf(rec), Created: time.Unix(0, rec.Created), Ungrown: isUngrown(rec),
	}
}

func sourceOf(rec *state.Volume) Source {
	return Source{Snapshot: rec.FromSnapshot, Volume: rec.FromVolume}
}

func isUngrown(rec *state.Volume) bool {
	return rec.Kind != state.Directory && rec.FilesystemBytes < rec.Bytes
}
