package records

import (
	"slices"

	"github.com/hostpath-csi/hostpath-csi/internal/disk"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/internal/watchdog"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// The right to mount a volume with several homes must never come back with an old copy of the state. So each change
// of such a record is synced to its disk's log before it shows, and a start takes the later of the two.

// catchUpHomes brings the records of volumes with several homes, and the disks' logs, up to date with each other.
func (s *Store) catchUpHomes(contents *state.Contents) error {
	logs := map[string]Logged{}
	for _, d := range s.disks.All() {
		if d.Usable(watchdog.ShortWait) == nil && d.HasHadMoments() {
			logs[d.Name] = ReadLog(d, func(string) bool { return true })
		}
	}
	var changes []state.Change
	contents.Volumes = slices.DeleteFunc(contents.Volumes, func(rec *state.Volume) bool {
		hasLeft := logs[rec.Disk].saysMoved(rec)
		if hasLeft {
			s.log.Warn("dropped the record of a volume that had been moved", "name", rec.Name, "id", rec.ID)
			changes = append(changes, state.Change{DeleteVolume: rec.ID})
		}
		return hasLeft
	})
	if len(changes) > 0 {
		if err := s.dataDir.Ballast.Spend(func() error { return s.db.Commit(changes...) }); err != nil {
			return err
		}
	}
	for name, logged := range logs {
		if err := s.takeLaterHomes(contents, s.disks.Named(name), logged); err != nil {
			return err
		}
	}
	for _, rec := range contents.Volumes {
		if rec.Replica != nil && rec.Phase == state.Ready {
			s.checkAgainstLog(rec, logs[rec.Disk])
		}
	}
	return nil
}

func (s *Store) takeLaterHomes(contents *state.Contents, d *disk.Disk, logged Logged) error {
	known := map[string]*state.Volume{}
	for _, rec := range contents.Volumes {
		if logged.Volumes[rec.ID] != nil {
			known[rec.ID] = rec
		}
	}
	for id, later := range logged.Volumes {
		rec := known[id]
		switch {
		case later.Replica == nil, rec != nil && !isLaterHome(later, rec), rec == nil && later.Managed && !d.HasVolume(id):
			continue
		case rec == nil:
			rec = &state.Volume{Deleted: 1} // It holds no name so far.
			contents.Volumes = append(contents.Volumes, rec)
		}
		if err := s.takeLater(contents, rec, later); err != nil {
			return err
		}
	}
	return nil
}

// isLaterHome compares a log's record of a volume with several homes with the state's. Revisions count only within
// one stay on the node.
func isLaterHome(logged, rec *state.Volume) bool {
	switch {
	case rec.Phase != state.Ready:
		return false
	case rec.Replica != nil && rec.Replica.Copy != logged.Replica.Copy:
		return logged.Replica.View.Supersedes(rec.Replica.View)
	}
	return logged.Revision > rec.Revision
}

// saysMoved reports whether a volume has left the disk since its record was written. The record of a standby may be
// of a later stay, whose line a crash has kept from the log; it gives no right, and so stays.
func (l Logged) saysMoved(rec *state.Volume) bool {
	left, hasLeft := l.Moved[rec.ID]
	isLater := rec.Replica != nil && rec.Replica.Copy == left.Copy && rec.Revision > left.Revision
	return hasLeft && rec.Phase == state.Ready && !rec.IsStandby() && !isLater
}

// checkAgainstLog notes whether a record is known to be no older than its disk's log, and has the log catch up.
func (s *Store) checkAgainstLog(rec *state.Volume, logged Logged) {
	known := logged.Volumes[rec.ID]
	if !logged.Whole || logged.saysMoved(rec) || known != nil && known.Replica != nil && isLaterHome(known, rec) {
		s.unverified.Store(rec.ID, true)
		return
	}
	if known == nil || known.Revision != rec.Revision {
		s.logHome(s.disks.Named(rec.Disk), Volumes.logLine(rec))
	}
	s.unverified.Delete(rec.ID)
}

// logHome syncs a record of a volume with several homes to its disk's log, or notes that it is missing there.
func (s *Store) logHome(d *disk.Disk, line disk.Line) {
	if d != nil && s.appendDurably(d, line) {
		s.unlogged.Delete(line.ID)
	} else {
		s.unlogged.Store(line.ID, true)
	}
}

// setLogged syncs a record to its disk's log, and only then has set make it show. No compaction runs in between,
// which would put the record that still shows in its place.
func (s *Store) setLogged(d *disk.Disk, line disk.Line, set func()) {
	if d != nil {
		s.compacting[d.Name].RLock()
		defer s.compacting[d.Name].RUnlock()
	}
	s.logHome(d, line)
	set()
}

// IsLogged reports whether a volume's record is known to agree with its disk's log. Until then, it may not be used,
// and its other homes may not be told of it.
func (s *Store) IsLogged(id string) bool {
	_, isUnverified := s.unverified.Load(id)
	_, isUnlogged := s.unlogged.Load(id)
	return !isUnverified && !isUnlogged
}

// EnsureLogged tries again to make IsLogged true, for a record whose lock is held.
func (s *Store) EnsureLogged(rec *state.Volume) error {
	if rec.Replica == nil || s.IsLogged(rec.ID) {
		return nil
	}
	d, err := s.disks.Usable(rec.Disk)
	if err != nil {
		return err
	}
	if _, isUnverified := s.unverified.Load(rec.ID); isUnverified {
		s.checkAgainstLog(rec, ReadLog(d, func(id string) bool { return id == rec.ID }))
	} else {
		s.logHome(d, Volumes.logLine(rec))
	}
	if !s.IsLogged(rec.ID) {
		return volume.ErrPrecondition.Errorf("its record and the record log of disk %q cannot be brought to agree on its primary: make that disk writable, then restart the driver", rec.Disk)
	}
	return nil
}

// IsUnverified reports whether a volume's disk may have a later record than the state. No new one may be written
// until EnsureLogged has ruled that out, since it would take the later one's place.
func (s *Store) IsUnverified(id string) bool {
	_, is := s.unverified.Load(id)
	return is
}

// Fate tells what the disks' logs say of a volume that has no record.
func (s *Store) Fate(id string) volume.Presence {
	fate := volume.Unknown
	for _, d := range s.disks.All() {
		if d.Usable(watchdog.ShortWait) != nil {
			continue
		}
		logged := ReadLog(d, func(other string) bool { return other == id })
		if _, hasMoved := logged.Moved[id]; hasMoved {
			fate = volume.MovedAway
		} else if logged.Deleted[id] {
			return volume.DeletedHere
		}
	}
	return fate
}
