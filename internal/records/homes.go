package records

import (
	"bytes"
	"encoding/json"
	"slices"

	"github.com/hostpath-csi/hostpath-csi/internal/linux/watchdog"
	"github.com/hostpath-csi/hostpath-csi/internal/replication/ownership"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/disk"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/moments"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// The right to mount a volume with several homes must never come back with an old copy of the state. So each change
// of such a record is synced to its disk's log before it shows, and a start takes the later of the two.

// wentBack reports whether a volume's disk is from an earlier time than its record, as when an older pool file has been
// put back. A moment or its trace is durable before it is recorded, so a crash never leaves both the log and the disk without it.
func (s *Store) wentBack(rec *state.Volume, logged Logged) bool {
	known, last := logged.Volumes[rec.ID], rec.Replica.History.Last()
	if known != nil && rec.IsHome() && rec.Replica.Kept && (known.Replica == nil || !known.Replica.Kept) {
		return true // The disk is from before the divergence snapshot. After a mere crash, that is taken once more.
	}
	if known == nil || !rec.IsHome() || rec.Replica.OneStream || last == (ownership.Moment{}) || known.Replica != nil && known.Replica.History.Last() == last {
		return false
	}
	return !moments.Of(s.disks.Named(rec.Disk), rec.ID).WasTaken(last)
}

// isLaterHome compares a log's record of a volume with several homes with the state's. Revisions count only within
// one stay on the node.
func isLaterHome(logged, rec *state.Volume) bool {
	switch {
	case rec.Replica == nil:
		return rec.Phase == state.Ready // A record never loses its homes.
	case rec.Replica.Copy != logged.Replica.Copy:
		return logged.Replica.View.Supersedes(rec.Replica.View)
	}
	return rec.Phase == state.Ready && logged.Revision > rec.Revision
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
	if !logged.Complete || logged.contradicts(rec) || s.wentBack(rec, logged) {
		s.unverified.Store(rec.ID, true)
		return
	}
	if known := logged.Volumes[rec.ID]; known == nil || known.Revision != rec.Revision {
		s.logHome(s.disks.Named(rec.Disk), Volumes.logLine(rec), known == nil || !hasSameRight(known.Replica, rec.Replica))
	}
	s.unverified.Delete(rec.ID)
}

// contradicts reports whether a log knows of a later change to a volume's homes than a record does.
func (l Logged) contradicts(rec *state.Volume) bool {
	known := l.Volumes[rec.ID]
	return l.saysMoved(rec) || known != nil && known.Replica != nil && isLaterHome(known, rec)
}

// hasSameRight reports whether two records agree on who may mount their volume. If they do, it harms nothing that the
// log has only the earlier one, as when its disk is full.
func hasSameRight(a, b *state.Replica) bool {
	return a != nil && b != nil && a.Copy == b.Copy && a.Role == b.Role && a.View.Term == b.View.Term
}

// logHome syncs a record of a volume with several homes to its disk's log. If that fails for one that is vital, the
// volume is unlogged.
func (s *Store) logHome(d *disk.Disk, line disk.Line, isVital bool) {
	if d != nil && s.appendDurably(d, line) {
		s.unlogged.Delete(line.ID)
	} else if isVital {
		s.unlogged.Store(line.ID, true)
	}
}

// setLogged is logHome, and only then has set make the record show. No compaction runs in between, which would put the
// record that still shows in its place.
func (s *Store) setLogged(d *disk.Disk, line disk.Line, isVital bool, set func()) {
	if d != nil {
		s.compacting[d.Name].RLock()
		defer s.compacting[d.Name].RUnlock()
	}
	s.logHome(d, line, isVital)
	set()
}

// IsUnverified reports whether the disk of a volume with several homes may have a later record than the state.
func (s *Store) IsUnverified(id string) bool {
	_, is := s.unverified.Load(id)
	return is
}

// IsLogged reports whether a volume's record is known to agree with its disk's log on who may mount it. Until then, it
// may not be used, and its other homes may not be told of it.
func (s *Store) IsLogged(id string) bool {
	_, isUnlogged := s.unlogged.Load(id)
	return !isUnlogged && !s.IsUnverified(id)
}

// EnsureVerified makes sure that a disk which was absent at the start has no later record of a volume. That comes
// before any new one is written, which would take its place. The record's lock is held.
func (s *Store) EnsureVerified(rec *state.Volume) error {
	isPlainSuspect := rec.Replica == nil && slices.Contains(s.absentAtStart, rec.Disk)
	if !isPlainSuspect && (rec.Replica == nil || !s.IsUnverified(rec.ID)) {
		return nil
	}
	d, err := s.disks.Usable(rec.Disk)
	switch {
	case isPlainSuspect && (err != nil || !d.HasHadMoments()):
		return nil // Whoever needs the disk finds that it is absent.
	case err != nil:
		return err
	}
	logged := ReadLog(d, func(id string) bool { return id == rec.ID })
	if !isPlainSuspect {
		s.checkAgainstLog(rec, logged)
	}
	if logged.contradicts(rec) || s.IsUnverified(rec.ID) {
		return volume.ErrPrecondition.Errorf("disk %q was absent at the start, and may know better than the state where its primary is: restart the driver", rec.Disk)
	}
	return nil
}

// EnsureLogged tries again to make IsLogged true, for a record whose lock is held.
func (s *Store) EnsureLogged(rec *state.Volume) error {
	if err := s.EnsureVerified(rec); err != nil || rec.Replica == nil || s.IsLogged(rec.ID) {
		return err
	}
	d, err := s.disks.Usable(rec.Disk)
	if err != nil {
		return err
	}
	s.logHome(d, Volumes.logLine(rec), true)
	if !s.IsLogged(rec.ID) {
		return volume.ErrPrecondition.Errorf("a change of its primary could not be noted on disk %q: free some space there, or repair it", rec.Disk)
	}
	return nil
}

// homeMark stands between the time of a tombstone and the last home that it carries.
const homeMark = " home "

// withLastHome adds to the tombstone of a volume with other homes what they need to tell whether it concerns them.
func withLastHome(tombstone disk.Line, replica *state.Replica) disk.Line {
	if replica != nil {
		text, _ := json.Marshal(replica.Home) // A home always encodes.
		tombstone.Data = slices.Concat(tombstone.Data, []byte(homeMark), text)
	}
	return tombstone
}

// Tombstone tells what the disks' logs say of a volume that has no record. The tombstone is nil unless the volume was
// deleted after it has had other homes.
func (s *Store) Tombstone(id string) (presence volume.Presence, latest *ownership.Tombstone) {
	for _, d := range s.disks.All() {
		if d.Usable(watchdog.ShortWait) != nil {
			continue
		}
		lines, _ := d.Log.Read(func(other string) bool { return other == id }) // What cannot be read is no evidence.
		line := lines[id]
		if line.Kind != disk.Tombstone {
			continue
		}
		if _, hasMoved := line.Departure(); hasMoved {
			presence = max(presence, volume.MovedAway)
			continue
		}
		presence = volume.DeletedHere
		var found ownership.Tombstone
		if _, text, _ := bytes.Cut(line.Data, []byte(homeMark)); json.Unmarshal(text, &found) == nil && (latest == nil || found.View.Supersedes(latest.View)) {
			latest = &found
		}
	}
	return presence, latest
}

// Tombstones tells what the disks' logs say of some volumes that have no record.
func (s *Store) Tombstones(isWanted func(id string) bool) map[string]volume.Presence {
	presences := map[string]volume.Presence{}
	for _, d := range s.disks.All() {
		if d.Usable(watchdog.ShortWait) != nil {
			continue
		}
		logged := ReadLog(d, isWanted)
		for id := range logged.Deleted {
			presence := volume.DeletedHere
			if _, hasMoved := logged.Moved[id]; hasMoved {
				presence = volume.MovedAway
			}
			presences[id] = max(presences[id], presence)
		}
	}
	return presences
}
