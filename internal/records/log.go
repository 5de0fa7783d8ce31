package records

import (
	"maps"
	"slices"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/linux/fspath"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/disk"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// Logged is what a disk's record log says, in the current format.
type Logged struct {
	Volumes   map[string]*state.Volume
	Snapshots map[string]*state.Snapshot
	Deleted   map[string]bool
	Moved     map[string]disk.Departure // those of the deleted that live on elsewhere

	// Complete says that the log is there and could be read to its end.
	Complete bool
	// Newer says that a later release has written some of it, which this one may misread.
	Newer bool
}

// ReadLog returns what a disk's log says of the wanted IDs.
func ReadLog(d *disk.Disk, wanted func(id string) bool) Logged {
	lines, err := d.Log.Read(wanted)
	l := Logged{Volumes: map[string]*state.Volume{}, Snapshots: map[string]*state.Snapshot{}, Deleted: map[string]bool{}, Moved: map[string]disk.Departure{}, Complete: err == nil}
	contents := state.Contents{Header: state.Header{NodeID: d.Marker.Expected().Node}}
	for id, line := range lines {
		switch line.Kind {
		case disk.Tombstone:
			l.Deleted[id] = true
			if left, is := line.Departure(); is {
				l.Moved[id] = left
			}
		case disk.VolumeLine:
			if rec, err := state.Decode[state.Volume](line.Data); err == nil {
				l.Volumes[id], contents.Volumes, l.Newer = rec, append(contents.Volumes, rec), l.Newer || rec.Format > state.Format()
			}
		case disk.SnapshotLine:
			if rec, err := state.Decode[state.Snapshot](line.Data); err == nil {
				l.Snapshots[id], contents.Snapshots, l.Newer = rec, append(contents.Snapshots, rec), l.Newer || rec.Format > state.Format()
			}
		}
	}
	l.Complete = contents.Upgrade() == nil && l.Complete
	return l
}

// LogOfInterrupted returns what a disk's log says of the volumes that are Creating, and of the snapshots that are not
// Ready. It is for what the last run had begun, so the log is read only once.
func (s *Store) LogOfInterrupted(d *disk.Disk) Logged { return s.interrupted[d.Name]() }

func (s *Store) isInterrupted(id string) bool {
	return slices.ContainsFunc(s.tables, func(t anyTable) bool {
		of, _ := t.summaryOf(id)
		return of.phase == state.Creating || of.removal != nil && IsLeaving(of.phase)
	})
}

// SaysDeleted reports whether a volume was deleted after its record was written. Built-in volumes are judged by their
// data instead: format 1 also has a tombstone for a creation that was begun anew.
func (l Logged) SaysDeleted(rec *state.Volume) bool {
	if _, hasMoved := l.Moved[rec.ID]; hasMoved {
		return l.saysMoved(rec)
	}
	return rec.Phase == state.Ready && !rec.Managed && l.Deleted[rec.ID]
}

// HasHalfCopy reports whether the last word on a volume is that a move to the disk had begun, and what lies under its
// ID was made then. A copy that becomes whole is logged before anyone hears of it, so this has never been the volume.
func (l Logged) HasHalfCopy(d *disk.Disk, id string) bool {
	left, hasLeft := l.Moved[id]
	if !l.Complete || !hasLeft || !left.IsArrival() {
		return false
	}
	// An operator may have put a whole copy there by hand, long after a move that failed.
	info, err := fspath.Stat(d.VolumePath(id))
	after := time.Unix(0, info.Birth).Sub(time.Unix(left.At, 0))
	return err == nil && after > -time.Second && after < arrivalTime
}

// arrivalTime is how soon after NoteArrival the storage of the copy is made, at the latest.
const arrivalTime = 10 * time.Second

// NoteArrival says on a disk that a volume's copy is about to be made there, for the day that the state is lost meanwhile.
func (s *Store) NoteArrival(d *disk.Disk, rec *state.Volume) error {
	if err := d.NoteMoments(); err != nil {
		return err
	}
	copyName := "restored"
	if rec.Replica != nil {
		copyName = rec.Replica.Copy
	}
	// Without the line, a half copy would be kept and reported.
	s.appendDurably(d, disk.NewDeparture(rec.ID, disk.Departure{Copy: copyName, At: time.Now().Unix()}))
	return nil
}

// writeTombstone says on a record's disk that it is deleted. Where its missing data does not say so too, the
// tombstone is made to survive a full disk and a power cut.
func (s *Store) writeTombstone(of summary) {
	d, line := s.disks.Named(of.disk), withLastHome(disk.NewTombstone(of.id, time.Now()), of.replica)
	switch {
	case d == nil:
	case of.removal != nil:
		s.writeSnapshotTombstone(d, of)
	case of.replica != nil && !of.replica.View.HasHome(of.replica.Node):
		s.writeDeparture(of)
	case of.meta.Maker == state.Pod:
		_ = d.Log.Append(disk.NewBriefTombstone(of.id, time.Now()))
	case !of.outlivesDelete:
		_ = d.Log.Append(line)
	default:
		s.appendDurably(d, line)
	}
}

// writeDeparture says on a record's disk that the volume lives on elsewhere.
func (s *Store) writeDeparture(of summary) {
	if d := s.disks.Named(of.disk); d != nil {
		s.appendDurably(d, disk.NewDeparture(of.id, disk.Departure{Copy: of.replica.Copy, Revision: of.meta.Revision, At: time.Now().Unix()}))
	}
}

// appendDurably adds a line to a disk's log so that it survives a full disk and a power cut, and reports whether it has.
func (s *Store) appendDurably(d *disk.Disk, line disk.Line) bool {
	err := s.dataDir.Ballast.Spend(func() error {
		if err := d.Log.Append(line); err != nil {
			return err
		}
		return d.Log.Sync()
	})
	if err != nil {
		d.Log.NoteMissed()
		s.log.Warn("a change could not be noted on its disk, which will be retried; a recovery would miss it until then", "id", line.ID, "error", err)
	}
	return err == nil
}

// anyTable is a Table, of whatever kind.
type anyTable interface {
	readyOn(diskName string) map[string]func() disk.Line
	summaryOf(id string) (_ summary, found bool)
}

// CompactLog brings a disk's record log up to date with the state, and drops its outdated lines.
func (s *Store) CompactLog(d *disk.Disk) {
	defer s.forgetRemovals()
	s.compacting[d.Name].Lock()
	defer s.compacting[d.Name].Unlock()
	err := d.Log.Compact(time.Now(), func() disk.Current {
		ready := map[string]func() disk.Line{}
		for _, table := range s.tables {
			maps.Copy(ready, table.readyOn(d.Name))
		}
		maps.DeleteFunc(ready, func(id string, _ func() disk.Line) bool { return s.IsUnverified(id) })
		ids := slices.Sorted(maps.Keys(ready))
		return disk.Current{
			Has: func(id string) bool { return ready[id] != nil },
			Lines: func(yield func(disk.Line) bool) {
				for _, id := range ids {
					if !yield(ready[id]()) {
						return
					}
				}
			},
			Keeps: func(line disk.Line) bool { return hasData(d, line) },
		}
	})
	if err != nil {
		s.log.Warn("the record log could not be brought up to date", "disk", d.Name, "error", err)
	}
}

// hasData reports whether the storage that a line of the log describes may still be there.
func hasData(d *disk.Disk, line disk.Line) bool {
	if line.Kind == disk.SnapshotLine {
		rec, err := state.Decode[state.Snapshot](line.Data)
		return err != nil || !fspath.IsAbsent(d.PathOf(rec))
	}
	rec, err := state.Decode[state.Volume](line.Data)
	if err != nil || rec.Managed {
		return d.HasVolume(line.ID)
	}
	return !fspath.IsAbsent(rec.RealPath)
}
