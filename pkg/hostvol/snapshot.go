package hostvol

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"
	"strconv"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/ident"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// snapshotPatience is how long a caller is kept waiting. Nomad holds one lock for the whole cluster meanwhile.
const snapshotPatience = 20 * time.Second

var errSnapshotPending = ErrPending.Errorf("it is still being copied: repeat the request to get the result")

func parseConsistency(parameters map[string]string) (fuzzy bool, err error) {
	for _, key := range slices.Sorted(maps.Keys(parameters)) {
		switch value := parameters[key]; {
		case key != "consistency":
			return false, ErrInvalid.Errorf("snapshots have no parameter %q: they take only consistency", key)
		case value != "fuzzy" && value != "strict":
			return false, ErrInvalid.Errorf("parameter consistency is %q: give strict or fuzzy", value)
		}
	}
	return parameters["consistency"] == "fuzzy", nil
}

// CreateSnapshot snapshots a volume, or returns the snapshot of that name if it is of that volume. If that
// takes long it returns ErrPending and carries on.
func (m *Manager) CreateSnapshot(ctx context.Context, name, volumeID string, parameters map[string]string) (Snapshot, error) {
	if err := ident.CheckName(name); err != nil {
		return Snapshot{}, ErrInvalid.Errorf("%w", err)
	}
	fuzzy, err := parseConsistency(parameters)
	if err != nil {
		return Snapshot{}, about("snapshot", name, err)
	}
	caller, cancel := context.WithTimeout(ctx, snapshotPatience)
	defer cancel()
	made, err := exclusive(caller, m, &m.snapshotLocks, name, func(ctx context.Context) (Snapshot, error) {
		return retell(caller, m, attempt{"snapshot", name, volumeID + strconv.FormatBool(fuzzy)}, func() (Snapshot, error) {
			return m.createSnapshot(ctx, name, volumeID, fuzzy)
		})
	})
	if errors.Is(err, context.DeadlineExceeded) && caller.Err() != nil && ctx.Err() == nil {
		err = errSnapshotPending
	}
	return made, about("snapshot", name, err)
}

func (m *Manager) createSnapshot(ctx context.Context, name, volumeID string, fuzzy bool) (Snapshot, error) {
	if s := m.snapshotNamed(name); s != nil {
		if rec := s.record(); rec.Phase == state.Ready {
			existing := m.describeSnapshot(rec)
			if existing.VolumeID != volumeID || rec.Fuzzy != fuzzy {
				return Snapshot{}, ErrExists.Errorf("it already exists, of volume %s or with other parameters: choose another name", existing.VolumeID)
			}
			return existing, m.affirmSnapshot(s)
		}
		if err := m.discardSnapshot(ctx, s); err != nil {
			return Snapshot{}, err
		}
	}
	src, err := m.pinSource(ctx, Source{Volume: volumeID})
	if err != nil {
		return Snapshot{}, err
	}
	defer src.close()
	src.fuzzy = fuzzy
	s, err := m.capture(ctx, name, src, false)
	if err != nil {
		return Snapshot{}, err
	}
	rec := *s.record()
	rec.Phase = state.Ready
	if err := m.saveSnapshot("snapshot.ready", s, rec); err != nil {
		m.abandonSnapshot(s)
		return Snapshot{}, err
	}
	return m.describeSnapshot(&rec), nil
}

// DeleteSnapshot removes a snapshot. It succeeds if there is none.
func (m *Manager) DeleteSnapshot(ctx context.Context, id string) error {
	s, err := m.findSnapshot(id)
	if errors.Is(err, ErrNotFound) {
		return nil
	}
	if err != nil {
		return err
	}
	name := s.record().Name
	_, err = exclusive(ctx, m, &m.snapshotLocks, name, func(ctx context.Context) (struct{}, error) {
		if m.snapshotNamed(name) != s {
			return struct{}{}, nil
		}
		return struct{}{}, m.deleteSnapshot(ctx, s)
	})
	return about("snapshot", name, err)
}

func (m *Manager) deleteSnapshot(ctx context.Context, s *snapshot) error {
	rec := *s.record()
	if _, err := m.usableDisk(rec.Disk); err != nil {
		return err
	}
	// A restore pins without taking the snapshot's lock, so it is shut out in the same step as it is looked for.
	doom := func(doomed bool) (pinned bool) {
		m.mu.Lock()
		defer m.mu.Unlock()
		s.doomed = doomed && s.pins == 0
		return s.pins > 0
	}
	if doom(true) {
		return errPinned
	}
	rec.Phase = state.Deleting
	if err := m.ballast.spend(func() error { return m.saveSnapshot("snapshot.delete.intent", s, rec) }); err != nil {
		doom(false)
		return err
	}
	return m.discardSnapshot(ctx, s)
}

// GetSnapshot returns a snapshot.
func (m *Manager) GetSnapshot(id string) (Snapshot, error) {
	s, err := m.findSnapshot(id)
	if err != nil {
		return Snapshot{}, err
	}
	return m.describeSnapshot(s.record()), nil
}

// HoldsSnapshot reports whether a snapshot has the name, even one that is still being made or removed.
func (m *Manager) HoldsSnapshot(name string) bool { return m.snapshotNamed(name) != nil }

// ListSnapshots is List for snapshots: of one volume, or of all if volumeID is empty.
func (m *Manager) ListSnapshots(volumeID, afterID string, limit int) []Snapshot {
	var records []*state.Snapshot
	for _, s := range m.snapshotList() {
		if rec := s.record(); acknowledged(rec.Phase) && (volumeID == "" || volumeID == ident.Join(rec.VolumeID, m.key)) {
			records = append(records, rec)
		}
	}
	return page(m.key, records, afterID, limit, func(r *state.Snapshot) string { return r.ID }, m.describeSnapshot)
}

func (m *Manager) findSnapshot(id string) (*snapshot, error) {
	local, err := m.local("snapshot", id)
	if err != nil {
		return nil, err
	}
	m.mu.Lock()
	s := m.snapshots.byID[local]
	m.mu.Unlock()
	if s == nil || !acknowledged(s.record().Phase) {
		return nil, notFound("snapshot", id)
	}
	return s, nil
}

func (m *Manager) snapshotNamed(name string) *snapshot {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.snapshots.byName[name]
}

func (m *Manager) describeSnapshot(rec *state.Snapshot) Snapshot {
	return Snapshot{ID: ident.Join(rec.ID, m.key), Name: rec.Name, VolumeID: ident.Join(rec.VolumeID, m.key), Bytes: cmp.Or(rec.LeastBytes, rec.Bytes), Created: time.Unix(0, rec.Created)}
}
