package hostvol

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/durable"
	"github.com/hostpath-csi/hostpath-csi/internal/fault"
	"github.com/hostpath-csi/hostpath-csi/internal/fspath"
	"github.com/hostpath-csi/hostpath-csi/internal/trash"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// Delete removes a volume that is not in use. It succeeds if there is none.
func (m *Manager) Delete(ctx context.Context, id string) error {
	v, err := m.findVolume(id)
	if err == nil {
		err = refuseStatic(v.record(), "deleted")
	}
	if err == nil {
		err = m.change(ctx, v, func(ctx context.Context) error { return m.delete(ctx, v) })
	}
	if errors.Is(err, ErrNotFound) {
		return nil
	}
	return err
}

func (m *Manager) delete(ctx context.Context, v *volume) error {
	m.mu.Lock()
	pinned := v.pins > 0
	m.mu.Unlock()
	if pinned {
		return errPinned
	}
	if rec := v.record(); rec.Phase == state.Ready && rec.Kind == state.Device && !v.replayed.Load() {
		// Since a reboot, the recorded name may be another device's. If replay fails, it is not passed on.
		_ = m.ready(ctx, v)
	}
	if err := m.cfg.Attacher.Release(ctx, m.storageToRelease(v)); err != nil {
		return err
	}
	if _, err := m.pluginOf(v.record()); err != nil {
		return err
	}
	if rec := *v.record(); rec.Phase == state.Ready {
		rec.Phase = state.Deleting
		if err := m.ballast.spend(func() error { return m.save("delete.intent", v, rec) }); err != nil {
			return err
		}
	}
	return m.destroy(ctx, "delete", v)
}

// storageToRelease describes a volume that may not have been replayed. It leaves out a device whose name
// has gone to another volume, whose users must be left alone.
func (m *Manager) storageToRelease(v *volume) Storage {
	s := m.storage(v.record())
	m.mu.Lock()
	defer m.mu.Unlock()
	if owner := m.paths.owners[s.Path]; s.Device && owner != nil && owner != v {
		s.Path = ""
	}
	return s
}

// destroy removes a volume's storage, and then its record.
func (m *Manager) destroy(ctx context.Context, step string, v *volume) error {
	err := m.removeStorage(ctx, step, v)
	if err == nil {
		err = m.forget(step+".record", v)
	}
	if err != nil {
		v.trouble.Store(&Problem{DeleteFailed, "it is being deleted, and that failed: " + err.Error(), true})
	}
	return err
}

func (m *Manager) removeStorage(ctx context.Context, step string, v *volume) error {
	if err := m.affirm(v); err != nil {
		return err
	}
	rec := v.record()
	plugin, err := m.pluginOf(rec)
	if err != nil {
		return err
	}
	req := m.request(rec, rec.Asked, false)
	if !m.stillHolds(v) {
		req.Path = filepath.Join(req.VolumesDir, rec.ID)
	}
	m.unlabel(rec.Disk, rec.ID)
	if !rec.Managed {
		// Its path may outlive it, so after a power cut nothing else would show that its label is outdated.
		_ = durable.Sync(m.disk(rec.Disk).labels.path)
	}
	fault.Point(step + ".plugin.before")
	if err := m.ballast.spend(func() error { return plugin.Delete(ctx, req) }); err != nil {
		return err
	}
	fault.Point(step + ".plugin.after")
	m.wakePurge()
	if parent := filepath.Dir(req.Path); parent != req.VolumesDir {
		if err := durable.Sync(parent); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	if err := m.disk(rec.Disk).syncs.Do(struct{}{}); err != nil {
		return fmt.Errorf("make the removal durable: %w", err)
	}
	return nil
}

// stillHolds reports whether the recorded path leads to this volume's storage and to nothing else, so
// that a plugin may be trusted to remove it.
func (m *Manager) stillHolds(v *volume) bool {
	rec := v.record()
	if rec.Path == "" {
		return false
	}
	m.mu.Lock()
	held := v.path
	m.mu.Unlock()
	now := fspath.Resolve(rec.Path)
	return now == held || rec.Kind != state.Device && m.holdPath(v, now, false) == nil
}

func (m *Manager) wakePurge() {
	select {
	case m.purge <- struct{}{}:
	default:
	}
}

// purgePause lets one look at the trash serve a burst of deletes.
const purgePause = 20 * time.Millisecond

func (m *Manager) purgeLoop() {
	reported := map[*disk]string{}
	for {
		for _, d := range m.disks {
			if d.present() != nil {
				continue
			}
			if err := trash.Purge(m.ctx, d.path(trashDir)); err != nil && m.ctx.Err() == nil && reported[d] != err.Error() {
				reported[d] = err.Error()
				m.log.Warn("the trash could not be emptied, which will be retried", "disk", d.name, "error", err)
			}
		}
		m.ballast.refill()
		time.Sleep(purgePause)
		select {
		case <-m.purge:
		case <-m.closing:
			return
		}
	}
}
