package hostvol

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"slices"

	"github.com/hostpath-csi/hostpath-csi/internal/fspath"
	"github.com/hostpath-csi/hostpath-csi/internal/ident"
)

// Mount stages or publishes a volume. Neither depends on the other having been done.
func (m *Manager) Mount(ctx context.Context, id string, access Access, target Target) error {
	v, err := m.findVolume(id)
	if err != nil {
		return err
	}
	if err := m.describe(v.record()).Supports(access); err != nil {
		return ErrPrecondition.Errorf("volume %q: %s", v.record().Name, err.Error()) // CSI gives this another code here.
	}
	if target.Path, err = m.resolveTarget(target.Path); err != nil {
		return err
	}
	return m.change(ctx, v, func(ctx context.Context) error {
		// A replay may bring a plugin's filesystem back. If not, the failure says more than the replay's error.
		err := m.ready(ctx, v)
		if problem, readable := m.storageFailure(v.record()); problem != nil && (!readable || !target.onlyReads()) {
			return problem.err()
		}
		if err != nil {
			return err
		}
		// After one failure, only a stage or an expansion tries again, or the first use: it can be slow.
		if v.ungrown.Load() == nil || target.Staging || len(m.cfg.Attacher.Mounts(v.record().ID)) == 0 {
			if err := m.growFilesystem(ctx, v); err != nil {
				m.log.Error("mounting a volume whose filesystem could not be grown", "name", v.record().Name, "id", id, "error", err)
			}
		}
		err = m.ballast.spend(func() error { return m.cfg.Attacher.Mount(ctx, m.storage(v.record()), target) })
		if errors.Is(err, ErrUnmountable) {
			v.trouble.Store(&Problem{MountFailed, err.Error(), true})
		} else if err == nil {
			v.trouble.Store(nil)
		}
		return err
	})
}

// onlyReads reports whether no workload will write through the target.
func (t Target) onlyReads() bool { return t.Staging || t.ReadOnly || slices.Contains(t.Flags, "ro") }

// Unmount undoes Mount. It waits for no plugin, and works for a volume that the manager doesn't know.
func (m *Manager) Unmount(ctx context.Context, id string, target Target) error {
	path, err := m.resolveTarget(target.Path)
	if err != nil {
		// Nothing was ever mounted there, and it is not the caller's to remove.
		m.log.Warn("left a target alone", "id", id, "error", err)
		return nil
	}
	target.Path = path
	local, _, _ := ident.Split(id)
	s := Storage{ID: local, Name: id}
	if v, err := m.findVolume(id); err == nil {
		s = m.storageToRelease(v)
	}
	return about("volume", s.Name, m.cfg.Attacher.Unmount(ctx, s, target))
}

// resolveTarget returns the one name of a target, whatever links lead to it, unless a mount there would
// hide the driver's data or a volume's.
func (m *Manager) resolveTarget(path string) (string, error) {
	if !filepath.IsAbs(path) {
		return "", ErrInvalid.Errorf("target %q is not an absolute path", path)
	}
	path = fspath.Resolve(path)
	if err := m.checkOutsideDriver(path, true); err != nil {
		return "", err
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.paths.owners[path] != nil || m.paths.below[path] > 0 {
		return "", ErrInvalid.Errorf("target %q is or holds a volume's own path: use another directory", path)
	}
	return path, nil
}

// Mounts returns the targets at which a volume is staged or published.
func (m *Manager) Mounts(id string) ([]string, error) {
	v, err := m.findVolume(id)
	if err != nil {
		return nil, err
	}
	return m.cfg.Attacher.Mounts(v.record().ID), nil
}

// CheckMounted returns ErrNotFound unless the volume is at path.
func (m *Manager) CheckMounted(id, path string) error {
	v, err := m.findVolume(id)
	if err != nil {
		return err
	}
	rec := v.record()
	// For raw block, the kubelet names a link of its own making.
	if rec.Block {
		if _, err := os.Lstat(path); err == nil {
			return nil
		}
	}
	// A look at a filesystem that hangs would keep the target busy, and so keep it from being unmounted.
	if slices.Contains(m.cfg.Attacher.Mounts(rec.ID), fspath.Resolve(path)) {
		return nil
	}
	return ErrNotFound.Errorf("volume %q is not mounted at %q: give a path where it is staged or published", rec.Name, path)
}
