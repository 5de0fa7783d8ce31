package hostvol

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/google/uuid"
	"golang.org/x/sys/unix"

	"github.com/hostpath-csi/hostpath-csi/internal/durable"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// load takes the state, changing nothing until all that could refuse the start has passed.
func (m *Manager) load() (err error) {
	if m.disks, err = m.cfg.newDisks(); err != nil {
		return err
	}
	if err := m.checkStatics(); err != nil {
		return err
	}
	if m.dirLock, err = m.cfg.lock(); err != nil {
		return err
	}
	contents, err := m.openState()
	if err != nil {
		return err
	}
	if err := m.checkPluginsPresent(contents.Volumes); err != nil {
		return err
	}
	if err := m.prepareDisks(contents); err != nil {
		return err
	}
	m.ballast = &ballast{path: filepath.Join(m.cfg.DataDir, ballastFile)}
	m.indexRecords(contents)
	m.addStatics()
	known := func(id string) bool { return m.volumes.byID[id] != nil }
	if err := m.ballast.spend(func() error { return m.cfg.Attacher.Recover(m.ctx, known) }); err != nil {
		return err
	}
	m.ballast.refill()
	return nil
}

// lock keeps other drivers and recovery commands out of the data directory. bbolt's own lock would not
// cover the making or replacing of its file.
func (l Layout) lock() (*os.File, error) {
	if err := durable.MkdirAll(l.DataDir); err != nil {
		return nil, fmt.Errorf("make the data directory: %w", err)
	}
	dir, err := os.Open(l.DataDir)
	if err != nil {
		return nil, fmt.Errorf("open the data directory: %w", err)
	}
	// A killed driver's lock lasts until its last system call has returned.
	for deadline := time.Now().Add(2 * time.Second); ; time.Sleep(10 * time.Millisecond) {
		err = unix.Flock(int(dir.Fd()), unix.LOCK_EX|unix.LOCK_NB)
		if err == nil {
			return dir, nil
		}
		if time.Now().After(deadline) {
			_ = dir.Close()
			return nil, fmt.Errorf("state file %s %w: stop that driver, or give this one another --data-dir", l.statePath(), state.ErrLocked)
		}
	}
}

func (m *Manager) openState() (contents state.Contents, err error) {
	path := m.cfg.statePath()
	vet := func(header state.Header) error { return m.cfg.vet(header, m.disks) }
	m.store, contents, err = state.Open(path, vet)
	if !errors.Is(err, fs.ErrNotExist) {
		return contents, err
	}
	for _, d := range m.disks {
		if found, err := d.readMarker(); found != nil || err != nil {
			return contents, fmt.Errorf("state file %s is missing or empty, but disk %q at %s has been used: mount the data directory, or run \"hostpath-csi state restore\" or \"hostpath-csi state rebuild\"",
				path, d.name, d.dir)
		}
	}
	if err := state.Write(path, state.Contents{Header: state.Header{ID: uuid.NewString(), NodeID: m.cfg.NodeID}}); err != nil {
		return contents, fmt.Errorf("make state file %s: %w", path, err)
	}
	m.store, contents, err = state.Open(path, vet)
	return contents, err
}

// vet refuses a state that is not this node's or not these disks'.
func (l Layout) vet(header state.Header, disks []*disk) error {
	if header.NodeID != l.NodeID {
		return fmt.Errorf("state file %s belongs to node %q, not %q: use --node-id %s, since the node is part of every volume's ID",
			l.statePath(), header.NodeID, l.NodeID, header.NodeID)
	}
	for _, d := range disks {
		d.expect(header)
		// A marker that cannot be read makes only its own disk unusable.
		if found, _ := d.readMarker(); found != nil && found.State != header.ID {
			return fmt.Errorf("state file %s does not belong to disk %q at %s, which was marked by node %q with another state: bring back that state, or take the disk away",
				l.statePath(), d.name, d.dir, found.Node)
		}
	}
	return nil
}

func (m *Manager) checkPluginsPresent(records []*state.Volume) error {
	if !m.cfg.StrictRestore {
		return nil
	}
	for _, rec := range records {
		if _, err := m.plugins.find(rec.Plugin); err != nil {
			return fmt.Errorf("volume %q cannot be restored, and --strict-restore is set: %w", rec.Name, err)
		}
	}
	return nil
}

// prepareDisks marks the disks that are new, and forgets those that are neither configured nor used.
func (m *Manager) prepareDisks(contents state.Contents) error {
	header := contents.Header
	known := slices.DeleteFunc(slices.Clone(header.Disks), func(name string) bool {
		return m.disk(name) == nil &&
			!slices.ContainsFunc(contents.Volumes, func(v *state.Volume) bool { return v.Disk == name }) &&
			!slices.ContainsFunc(contents.Snapshots, func(s *state.Snapshot) bool { return s.Disk == name })
	})
	for _, d := range m.disks {
		if !slices.Contains(known, d.name) {
			if found, err := d.readMarker(); found == nil && err == nil {
				if err := d.mark(); err != nil {
					return err
				}
			}
			known = append(known, d.name)
		}
		err := d.present()
		if err == nil {
			err = d.makeDirs()
		}
		if err != nil {
			m.log.Error("a disk is unavailable, and so are its volumes", "disk", d.name, "error", err)
		}
	}
	if slices.Equal(known, header.Disks) {
		return nil
	}
	header.Disks = known
	return m.store.PutHeader(header)
}

func (m *Manager) indexRecords(contents state.Contents) {
	m.volumes, m.snapshots = newIndex[*volume](len(contents.Volumes)), newIndex[*snapshot](len(contents.Snapshots))
	for _, rec := range contents.Volumes {
		v := new(volume)
		m.adopt(v, rec)
		m.volumes.add(rec.ID, rec.Name, v)
		// Devices are numbered anew at each boot, so theirs are held only once replay has confirmed them.
		if rec.Kind == state.Directory {
			m.paths.hold(v, rec.RealPath)
		}
	}
	for _, rec := range contents.Snapshots {
		s := new(snapshot)
		m.adoptSnapshot(s, rec)
		m.snapshots.add(rec.ID, rec.Name, s)
	}
}
