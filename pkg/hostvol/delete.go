package hostvol

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"slices"
	"strings"

	"github.com/hostpath-csi/hostpath-csi/internal/durable"
	"github.com/hostpath-csi/hostpath-csi/internal/fault"
	"github.com/hostpath-csi/hostpath-csi/internal/fspath"
	"github.com/hostpath-csi/hostpath-csi/internal/tree"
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

func (m *Manager) checkUnpinned(v *volume) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	if v.pins > 0 {
		return errPinned
	}
	return nil
}

// delete begins a delete, or takes up one that was interrupted or has failed.
func (m *Manager) delete(ctx context.Context, v *volume) (err error) {
	defer func() {
		if err != nil && v.record().Phase == state.Deleting {
			v.trouble.Store(&Problem{DeleteFailed, "it is being deleted, and that failed: " + err.Error(), true})
		}
	}()
	if err := m.checkUnpinned(v); err != nil {
		return err
	}
	rec := v.record()
	if isExternal(rec) && rec.Phase == state.Ready && len(m.cfg.Attacher.Mounts(rec.ID)) == 0 && (!v.replayed.Load() || !m.undisturbed(v)) {
		// Only the plugin knows where the storage is now: the data directory may have moved, and since a reboot
		// a device's name may be another's. What it finds is judged below.
		_ = m.ready(ctx, v)
	}
	if _, err := m.pluginOf(v.record()); err != nil {
		return err
	}
	path, err := m.pathToDelete(v)
	if err != nil {
		return err
	}
	s := m.storageToRelease(v)
	if s.External && !s.Device {
		if s.Path = ""; path != "" {
			s.Path = fspath.Resolve(path)
		}
	}
	if err := m.cfg.Attacher.Release(ctx, s); err != nil {
		return err
	}
	if rec := *v.record(); rec.Phase == state.Ready {
		rec.Phase = state.Deleting
		if err := m.ballast.spend(func() error { return m.save("delete.intent", v, rec) }); err != nil {
			return err
		}
	}
	return m.destroy(ctx, "delete", v, path)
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

// createdPath returns the path that a plugin is told to delete: the recorded one, unless that is unknown or is a
// device's name that this run has not confirmed. Then the plugin is left to find the volume by its ID.
func (m *Manager) createdPath(v *volume) string {
	rec := v.record()
	m.mu.Lock()
	held := v.path
	m.mu.Unlock()
	if rec.Path == "" || rec.Kind == state.Device && fspath.Resolve(rec.Path) != held {
		return m.entryPath(rec.Disk, volumesDir, rec.ID)
	}
	return rec.Path
}

// sighting is what was found at one of the places where a plugin's directory may be.
type sighting struct {
	path     string
	found    finding
	answered bool // the plugin now says that the volume is here
}

// pathToDelete returns the path for the plugin's delete, or nothing if that must not be run and nothing is left of
// the volume. It refuses if the delete might remove other data, or might miss the volume's.
func (m *Manager) pathToDelete(v *volume) (string, error) {
	rec := v.record()
	if isExternal(rec) && rec.Unconfirmed {
		return "", unconfirmed(rec).err()
	}
	if !isExternal(rec) || rec.Kind != state.Directory {
		return m.createdPath(v), nil
	}
	look := func(path string) sighting { return sighting{path, m.findRecorded(v, path), path == v.answered} }
	sightings := []sighting{look(rec.Path)}
	for _, path := range []string{rec.RealPath, v.answered} {
		if filepath.IsAbs(path) && path != rec.Path {
			sightings = append(sightings, look(path))
		}
	}
	// A delete that is resumed has no replay to say that the volumes directory has moved.
	if at := strings.LastIndex(rec.Path, "/"+volumesDir+"/"); at >= 0 && sightings[0].found == absent {
		if moved := look(m.disk(rec.Disk).dir + rec.Path[at:]); moved.found != taken {
			sightings = append(sightings, moved)
		}
	}
	return chooseForDelete(sightings)
}

// chooseForDelete is the decision of pathToDelete. The recorded path comes first.
func chooseForDelete(sightings []sighting) (string, error) {
	first := func(wanted finding) int {
		return slices.IndexFunc(sightings, func(s sighting) bool { return s.found == wanted })
	}
	const wayOut = "run \"hostpath-csi volume forget\" to drop the record and keep the files"
	own := first(ours)
	elsewhere := slices.IndexFunc(sightings, func(s sighting) bool { return s.found == taken || s.answered && s.found == empty })
	switch other := first(foreign); {
	case other >= 0:
		return "", ErrPrecondition.Errorf("%q is not the directory that held its data, or cannot be read, so it was not deleted: if what is there may go, run \"hostpath-csi volume accept\" and delete again; or %s",
			sightings[other].path, wayOut)
	case own >= 0 && elsewhere >= 0:
		return "", ErrPrecondition.Errorf("its data is at %q, but its plugin would now delete %q: make the plugin find the data again, or %s",
			sightings[own].path, sightings[elsewhere].path, wayOut)
	case own >= 0:
		return sightings[own].path, nil
	case first(taken) >= 0:
		return "", nil
	}
	return sightings[0].path, nil
}

// destroy has the plugin remove the storage at path, unless that is empty, and then removes the record.
func (m *Manager) destroy(ctx context.Context, step string, v *volume, path string) error {
	if err := m.removeStorage(ctx, step, v, path); err != nil {
		return err
	}
	if err := m.dropLeftover(v.record().ID); err != nil {
		return err
	}
	return m.forget(step+".record", v)
}

func (m *Manager) removeStorage(ctx context.Context, step string, v *volume, path string) error {
	if err := m.affirm(v); err != nil {
		return err
	}
	rec := v.record()
	plugin, err := m.pluginOf(rec)
	if err != nil {
		return err
	}
	if rec.Phase == state.Deleting {
		m.writeTombstone(rec)
	}
	if path == "" {
		m.log.Warn("its path now leads to another volume, so the plugin's delete was not run", "name", rec.Name, "id", rec.ID, "path", rec.Path)
		return nil
	}
	req := m.request(rec, rec.Asked, false)
	req.Path = path
	run := func() error { return m.ballast.spend(func() error { return plugin.Delete(ctx, req) }) }
	fault.Point(step + ".plugin.before")
	err = run()
	// The volume can no longer be mounted to lift what "chattr" has protected, and plugins don't think of it.
	if err != nil && isExternal(rec) && rec.Kind == state.Directory && m.findRecorded(v, path) == ours && tree.UnlockAll(ctx, fspath.Resolve(path)) {
		err = run()
	}
	if err != nil {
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
