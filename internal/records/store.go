package records

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"slices"
	"sync"
	"time"

	"github.com/hashicorp/go-hclog"

	"github.com/hostpath-csi/hostpath-csi/internal/linux/filesystem"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/watchdog"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/disk"
	"github.com/hostpath-csi/hostpath-csi/internal/support/fault"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// Store is the open state of a running driver.
type Store struct {
	dataDir *disk.DataDir
	disks   *disk.Set
	log     hclog.Logger
	nodeKey string

	dirLock io.Closer
	db      *state.Store
	opened  fs.FileInfo // of the state file
	checks  watchdog.Guard

	tables    []anyTable    // set before any use
	unchecked map[risk]bool // set before any use
	Leftovers *Leftovers
	removals  removals

	// These have the IDs of volumes with several homes as their keys; see homes.go. The record of an unverified one
	// could not be compared with its disk's log, and that of an unlogged one could not be written there.
	unverified, unlogged sync.Map
	compacting           map[string]*sync.RWMutex // by disk
	interrupted          map[string]func() Logged // by disk
	absentAtStart        []string                 // the names of disks; set before any use
}

// Change is one record's part of a commit. Entry.Put and Entry.Remove make one.
type Change struct {
	transition transition // zero for the header
	write      state.Change
	disk       string // of the record
	wasHome    bool   // the removed record is that of a volume with other homes
	ended      func(failure error)
}

// Commit makes all of the changes, or none: in the state file first, and then in memory, in what the disks have
// promised and in their record logs. The caller holds the lock of each entry. step names the fault points.
func (s *Store) Commit(step string, changes ...Change) (err error) {
	writes, usesBallast := make([]state.Change, len(changes)), true
	for i, c := range changes {
		if writes[i] = c.write; c.write.Header != nil {
			continue
		}
		rule, err := ruleFor(c.transition, c.write.Snapshot != nil)
		if err != nil {
			return err
		}
		usesBallast = usesBallast && rule.usesBallast
	}
	write := func() error {
		if err := fault.Error(step + ".before"); err != nil {
			return err
		}
		if err := s.db.Commit(writes...); err != nil {
			return volume.AsNoRoom(err)
		}
		return fault.Error(step + ".after")
	}
	if usesBallast {
		err = s.dataDir.Ballast.Spend(write)
	} else if err = write(); volume.IsFull(err) && !slices.ContainsFunc(changes, s.isBesideState) {
		// What is made on another disk adds nothing but its record to the full one.
		err = s.dataDir.Ballast.Spend(write)
	}
	for _, c := range changes {
		c.ended(err)
	}
	return err
}

// isBesideState reports whether a change is to a record whose storage may be on the state's own filesystem.
func (s *Store) isBesideState(c Change) bool {
	d := s.disks.Named(c.disk)
	return d == nil || c.transition.to == removed || d.Holds(s.dataDir.Path)
}

// Has reports whether a volume, a snapshot or a leftover has a UUID.
func (s *Store) Has(id string) bool {
	return s.Leftovers.ByID(id) != nil || slices.ContainsFunc(s.tables, func(t anyTable) bool {
		_, found := t.summaryOf(id)
		return found
	})
}

// ID returns the state's, which no other installation of the driver has.
func (s *Store) ID() string { return s.Leftovers.header.Load().ID }

// NewMeta returns the Meta of a record that is born here and now.
func (s *Store) NewMeta(maker state.Maker) state.Meta {
	return state.Meta{Format: state.Format(), BornOn: s.nodeKey, Maker: maker}
}

// Backup writes a consistent copy of the state file.
func (s *Store) Backup(w io.Writer) error {
	// A restore takes a volume of the backup that is not in its disk's log for one that was deleted since.
	for _, d := range s.disks.All() {
		if d.Usable(watchdog.ShortWait) == nil {
			_, _ = watchdog.Ask(new(watchdog.Guard), watchdog.LongWait, d.Log.Sync)
		}
	}
	return s.db.Backup(w)
}

// Close releases the state.
func (s *Store) Close() error {
	if s.Leftovers != nil {
		s.noteAbsentDisks(s.Leftovers.header.Load().Disks)
	}
	return errors.Join(s.db.Close(), s.dirLock.Close())
}

// statePatience is how long the state's disk may take to answer before it counts as failed. Probes have deadlines.
const statePatience = 3 * time.Second

// Problem returns why changes cannot be recorded, or nil if they can. Teardown records none, and goes on.
func (s *Store) Problem() *volume.Problem {
	err, hung := watchdog.Ask(&s.checks, statePatience, s.check)
	if hung != nil {
		err = fmt.Errorf("the disk of %s %w", s.dataDir.Path, hung)
	}
	if err == nil {
		return nil
	}
	return volume.NewProblem(volume.StateFailed,
		"no change can be recorded, since %v: volumes can still be unmounted; look for the cause in the kernel's log, repair the disk, then restart the driver", err)
}

func (s *Store) check() error {
	if err := filesystem.Check(s.dataDir.Path); err != nil {
		return fmt.Errorf("the filesystem of %s %w", s.dataDir.Path, err)
	}
	// Commits would go on succeeding, into a file that the next start cannot find.
	if now, err := os.Stat(s.dataDir.StatePath); errors.Is(err, fs.ErrNotExist) || err == nil && !os.SameFile(now, s.opened) {
		return fmt.Errorf("state file %s has been removed, replaced or unmounted", s.dataDir.StatePath)
	}
	// A full disk is a problem of its own, and deletes must still reach this node to fix it.
	if err := s.db.LastFailure(); err == nil || volume.IsFull(err) {
		return nil
	}
	if err := s.db.TryWriting(); err != nil && !volume.IsFull(err) {
		return fmt.Errorf("the driver could not %w", err)
	}
	return nil
}
