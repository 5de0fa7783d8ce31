package records

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"sync"

	"github.com/hashicorp/go-hclog"

	"github.com/hostpath-csi/hostpath-csi/internal/linux/watchdog"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/disk"
	"github.com/hostpath-csi/hostpath-csi/internal/volume/ident"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// Open takes a node's state, or makes its first, and returns the records for its tables. It changes nothing until
// all that could refuse the start has passed, the caller's vet included.
func Open(dataDir *disk.DataDir, disks *disk.Set, log hclog.Logger, vet func(state.Contents) error) (*Store, state.Contents, error) {
	s := &Store{dataDir: dataDir, disks: disks, log: log, compacting: map[string]*sync.RWMutex{}, interrupted: map[string]func() Logged{}}
	for _, d := range disks.All() {
		s.compacting[d.Name] = new(sync.RWMutex)
		s.interrupted[d.Name] = sync.OnceValue(func() Logged { return ReadLog(d, s.isInterrupted) })
	}
	err := dataDir.CheckStateIsThere()
	if err == nil {
		s.dirLock, err = dataDir.Lock()
	}
	if err != nil {
		return nil, state.Contents{}, err
	}
	contents, err := s.openFile(func(c state.Contents) error {
		if err := dataDir.Vet(c.Header, disks); err != nil {
			return err
		}
		if err := c.Upgrade(); err != nil {
			return err
		}
		if err := s.refuseDroppedDisks(c); err != nil {
			return err
		}
		return vet(c)
	})
	if err != nil {
		return nil, contents, errors.Join(err, s.dirLock.Close())
	}
	if err := s.prepare(&contents); err != nil {
		return nil, contents, errors.Join(err, s.Close())
	}
	return s, contents, nil
}

func (s *Store) openFile(vet func(state.Contents) error) (contents state.Contents, err error) {
	path := s.dataDir.StatePath
	open := func() (err error) {
		s.db, contents, err = state.OpenIf(path, vet)
		return err
	}
	// A migration needs room for a second copy of the file.
	if err := s.dataDir.Ballast.Spend(open); !errors.Is(err, fs.ErrNotExist) {
		return contents, err
	}
	for _, d := range s.disks.All() {
		if found, err := d.Marker.Read(); errors.Is(err, watchdog.ErrHung) {
			return contents, fmt.Errorf("state file %s is missing or empty, and a new one is made only if no disk has been used: %w", path, err)
		} else if found != nil || err != nil {
			return contents, fmt.Errorf("state file %s is missing or empty, but disk %q at %s has been used: mount the data directory, or run \"hostpath-csi state restore\" or \"hostpath-csi state rebuild\"",
				path, d.Name, d.Dir)
		}
	}
	first := state.Contents{Header: s.dataDir.NewHeader()}
	// A first start that is refused, as for a pool that does not fit, leaves no state behind.
	if err := vet(first); err != nil {
		return contents, err
	}
	if err := state.Write(path, first); err != nil {
		return contents, fmt.Errorf("make state file %s: %w", path, err)
	}
	err = open()
	return contents, err
}

func (s *Store) prepare(contents *state.Contents) error {
	s.nodeKey = ident.NodeKey(contents.Header.NodeID)
	s.opened, _ = os.Stat(s.dataDir.StatePath)
	if err := contents.Upgrade(); err != nil {
		return err
	}
	if err := s.dataDir.WriteIdentity(contents.Header); err != nil {
		return err
	}
	if err := s.prepareDisks(contents); err != nil {
		return err
	}
	s.noteAbsentDisks(contents.Header.Disks)
	start := catchUp{s, contents}
	if err := start.lengthenOlderImages(); err != nil {
		return err
	}
	if err := start.homes(); err != nil {
		return err
	}
	s.Leftovers = &Leftovers{store: s}
	s.Leftovers.header.Store(new(contents.Header))
	if err := start.volumes(); err != nil {
		return err
	}
	if err := start.snapshots(); err != nil {
		return err
	}
	return s.dropDeleted(contents)
}

// prepareDisks marks the disks that are new, and forgets those that are neither configured nor used.
func (s *Store) prepareDisks(contents *state.Contents) error {
	known, err := s.disks.Prepare(slices.DeleteFunc(slices.Clone(contents.Header.Disks), func(name string) bool {
		return s.disks.Named(name) == nil && !disk.IsUsed(*contents, name)
	}), s.log)
	if err != nil || slices.Equal(known, contents.Header.Disks) {
		return err
	}
	contents.Header.Disks = known
	return s.db.PutHeader(contents.Header)
}

// dropDeleted removes the records of volumes that their disks know to be deleted. There are such if an old copy
// of the state was put back by hand.
func (s *Store) dropDeleted(contents *state.Contents) error {
	for _, d := range s.disks.All() {
		suspects := map[string]bool{}
		for _, rec := range contents.Volumes {
			if rec.Disk == d.Name && !rec.Managed {
				suspects[rec.ID] = true
			}
		}
		if len(suspects) == 0 || d.Usable(watchdog.ShortWait) != nil {
			continue
		}
		logged := ReadLog(d, func(id string) bool { return suspects[id] })
		var drops []state.Change
		contents.Volumes = slices.DeleteFunc(contents.Volumes, func(rec *state.Volume) bool {
			if logged.SaysDeleted(rec) {
				s.log.Warn("dropped the record of a volume that had been deleted", "name", rec.Name, "id", rec.ID)
				drops = append(drops, state.Change{DeleteVolume: rec.ID})
			}
			return logged.SaysDeleted(rec)
		})
		if len(drops) > 0 {
			if err := s.dataDir.Ballast.Spend(func() error { return s.db.Commit(drops...) }); err != nil {
				return err
			}
		}
	}
	return nil
}
