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
	identity, err := m.cfg.readIdentity()
	if err == nil {
		err = m.cfg.checkStateIsThere(identity)
	}
	if err != nil {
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
	if err := m.cfg.writeIdentity(contents.Header); err != nil {
		return err
	}
	if err := m.prepareDisks(contents); err != nil {
		return err
	}
	m.setFloors()
	m.stateWatch.opened, _ = os.Stat(m.cfg.statePath())
	m.ballast = &ballast{path: filepath.Join(m.cfg.DataDir, ballastFile)}
	if contents.Volumes, err = m.dropBuried(contents.Volumes); err != nil {
		return err
	}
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
	if err := l.checkIdentity(header); err != nil {
		return err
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
	if m.header = header; slices.Equal(known, header.Disks) {
		return nil
	}
	m.header.Disks = known
	return m.store.PutHeader(m.header)
}

// dropBuried removes the records of volumes that their disks know to be deleted. There are such if an old copy
// of the state was put back by hand.
func (m *Manager) dropBuried(records []*state.Volume) (kept []*state.Volume, err error) {
	logs := map[string]labelLog{}
	for _, rec := range records {
		if d := m.disk(rec.Disk); d != nil && !rec.Managed && logs[d.name].labels == nil {
			logs[d.name] = d.labels.read()
		}
		if !logs[rec.Disk].buried(rec) {
			kept = append(kept, rec)
			continue
		}
		m.log.Warn("dropped the record of a volume that had been deleted", "name", rec.Name, "id", rec.ID)
		if err := m.ballast.spend(func() error { return m.store.DeleteVolume(rec.ID) }); err != nil {
			return nil, err
		}
	}
	return kept, nil
}

func (m *Manager) indexRecords(contents state.Contents) {
	m.volumes, m.snapshots = newIndex[*volume](len(contents.Volumes)), newIndex[*snapshot](len(contents.Snapshots))
	for _, rec := range contents.Volumes {
		v := new(volume)
		m.adopt(v, rec)
		m.volumes.add(rec.ID, rec.Name, v)
		// Devices are numbered anew at each boot, so theirs are held only once replay has confirmed them.
		if rec.Kind == state.Directory {
			// A restore by the first release could leave two records with one path. It is the later one's.
			if earlier := m.paths.owners[rec.RealPath]; earlier != nil {
				m.paths.hold(earlier, "")
			}
			m.paths.hold(v, rec.RealPath)
		}
	}
	m.leftovers = map[string]*state.Volume{}
	for _, rec := range contents.Header.Leftovers {
		m.leftovers[rec.ID] = rec
	}
	for _, rec := range contents.Snapshots {
		s := new(snapshot)
		m.adoptSnapshot(s, rec)
		m.snapshots.add(rec.ID, rec.Name, s)
	}
}
