package hostvol

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"
	"strings"

	"github.com/hostpath-csi/hostpath-csi/internal/ident"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// Leftover is a failed creation whose storage was not deleted, because it may hold someone's data.
// The same request is given the same ID again, so retries leave no more of it.
type Leftover struct {
	ID      string
	Name    string
	Plugin  string
	Path    string // empty if the plugin gave no usable answer
	Failure string
}

// Leftovers lists the failed creations whose storage may still exist.
func (m *Manager) Leftovers() (list []Leftover) {
	m.mu.Lock()
	records := slices.Collect(maps.Values(m.leftovers))
	m.mu.Unlock()
	slices.SortFunc(records, func(a, b *state.Volume) int { return strings.Compare(a.ID, b.ID) })
	for _, rec := range records {
		if !m.isOutdated(rec) {
			list = append(list, Leftover{ident.Join(rec.ID, m.key), rec.Name, rec.Plugin, rec.Path, rec.Failure})
		}
	}
	return list
}

// isOutdated reports whether a leftover's directory has been removed, or its storage has become a volume's.
func (m *Manager) isOutdated(leftover *state.Volume) bool {
	m.mu.Lock()
	same, owner := m.volumes.byID[leftover.ID], m.paths.owners[leftover.RealPath]
	m.mu.Unlock()
	isReady := func(v *volume) bool { return v != nil && v.record().Phase == state.Ready }
	// A device's name proves nothing, since it may be given out again.
	return isReady(same) || leftover.Kind == state.Directory && (isReady(owner) || findEmpty(leftover.RealPath) == absent)
}

// keepLeftover turns the record of a failed creation into that of a leftover, which frees its name.
func (m *Manager) keepLeftover(v *volume, failure string) error {
	rec := *v.record()
	rec.Phase, rec.Claimed, rec.Failure = state.Abandoned, false, failure
	if err := m.setLeftover(rec.ID, &rec); err != nil {
		return err
	}
	m.log.Warn("left the storage of a failed create alone", "name", rec.Name, "id", rec.ID, "plugin", rec.Plugin, "path", rec.Path)
	return m.forget("rollback.record", v)
}

// leftoverID returns the ID that an earlier try of the same request left storage under, if any. Manager.mu is held.
func (m *Manager) leftoverID(rec *state.Volume) string {
	for id, old := range m.leftovers {
		if old.Name == rec.Name && old.Namespace == rec.Namespace && old.Plugin == rec.Plugin && old.Disk == rec.Disk &&
			maps.Equal(old.Parameters, rec.Parameters) && m.volumes.byID[id] == nil {
			return id
		}
	}
	return ""
}

// dropLeftover removes the record of a leftover, if there is one.
func (m *Manager) dropLeftover(id string) error {
	m.mu.Lock()
	known := m.leftovers[id] != nil
	m.mu.Unlock()
	if !known {
		return nil
	}
	return m.setLeftover(id, nil)
}

// setLeftover stores the record of a leftover, or removes it for nil.
func (m *Manager) setLeftover(id string, rec *state.Volume) error {
	m.headerMu.Lock()
	defer m.headerMu.Unlock()
	header := m.header
	header.Leftovers = slices.DeleteFunc(slices.Clone(header.Leftovers), func(old *state.Volume) bool { return old.ID == id })
	if rec != nil {
		header.Leftovers = append(header.Leftovers, rec)
	}
	if err := m.ballast.spend(func() error {
		return write("leftover.record", func() error { return m.store.PutHeader(header) })
	}); err != nil {
		return err
	}
	m.header = header
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.leftovers[id] = rec; rec == nil {
		delete(m.leftovers, id)
	}
	return nil
}

// Forget removes the record of a leftover, or of a plugin's volume that is not mounted, and leaves its storage
// as it is. That is the way out where a delete is refused or cannot succeed.
func (m *Manager) Forget(ctx context.Context, id string) error {
	local, err := m.local("volume", id)
	if err != nil {
		return err
	}
	m.mu.Lock()
	leftover := m.leftovers[local]
	m.mu.Unlock()
	v, err := m.findVolume(id)
	if leftover != nil && errors.Is(err, ErrNotFound) {
		_, err = exclusive(ctx, m, &m.volumeLocks, leftover.Name, func(context.Context) (struct{}, error) {
			return struct{}{}, m.dropLeftover(local)
		})
		return err
	}
	if err != nil {
		return err
	}
	return m.change(ctx, v, func(context.Context) error {
		rec := v.record()
		if !isExternal(rec) {
			return ErrPrecondition.Errorf("only the volumes of executable plugins can be forgotten: delete it instead")
		}
		if mounts := m.cfg.Attacher.Mounts(rec.ID); len(mounts) > 0 {
			return ErrPrecondition.Errorf("it is still mounted at %q: stop the workload, then try again", mounts[0])
		}
		if err := cmp.Or(m.checkUnpinned(v), m.dropLeftover(rec.ID)); err != nil {
			return err
		}
		if err := m.forget("forget.record", v); err != nil {
			return err
		}
		m.writeTombstone(rec)
		return nil
	})
}
