package backup

import (
	"cmp"
	"slices"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/schedule"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// catalog is what the repository held at one time. It never changes.
type catalog struct {
	entries []entry
	// backups are the seals that have their data, by ID, each with Snapshot set.
	backups map[string]entry
	volumes map[string]*history // by ID; only those with a backup
}

func newCatalog(entries []entry) *catalog {
	c := &catalog{entries: entries, backups: map[string]entry{}, volumes: map[string]*history{}}
	data := map[string]string{}
	for _, e := range entries {
		if e.kind == dataKind {
			data[e.ID] = e.snapshot
		}
	}
	slices.SortFunc(entries, func(a, b entry) int {
		return cmp.Or(cmp.Compare(b.serial, a.serial), cmp.Compare(a.snapshot, b.snapshot))
	})
	for _, e := range entries {
		if _, isDuplicate := c.backups[e.ID]; e.kind != sealKind || data[e.ID] == "" || isDuplicate {
			continue
		}
		e.Snapshot = data[e.ID]
		if c.volumes[e.VolumeID] == nil {
			c.volumes[e.VolumeID] = new(history)
		}
		c.backups[e.ID], c.volumes[e.VolumeID].backups = e, append(c.volumes[e.VolumeID].backups, e)
	}
	for _, e := range entries {
		h := c.volumes[e.VolumeID]
		if h != nil && (e.isNote() || c.backups[e.ID].snapshot == e.snapshot) && h.lastOf(e.incarnation).serial == 0 {
			h.lasts = append(h.lasts, e)
			slices.SortFunc(h.lasts, func(a, b entry) int { return cmp.Compare(a.incarnation, b.incarnation) })
		}
	}
	return c
}

func (e entry) isNote() bool { return e.kind == deletedKind || e.kind == hereKind }

// unreadable returns an error if a snapshot could not be read.
func (c *catalog) unreadable() error {
	for _, e := range c.entries {
		if e.unreadable != "" {
			return volume.ErrPrecondition.Errorf("%s; no room is freed until that file in the repository's directory snapshots is repaired or removed", e.unreadable)
		}
	}
	return nil
}

// damaged returns the names of the volumes that have half a backup, if a snapshot could not be read that may be the other half.
func (c *catalog) damaged() (names []string) {
	if c.unreadable() == nil {
		return nil
	}
	for _, e := range c.entries {
		if _, isWhole := c.backups[e.ID]; e.ID != "" && !isWhole && !slices.Contains(names, e.VolumeName) {
			names = append(names, e.VolumeName)
		}
	}
	return names
}

// nextSerial returns the serial for a volume's next seal or note.
func (c *catalog) nextSerial(volumeID string) int64 {
	serial := time.Now().UnixMilli()
	if h := c.volumes[volumeID]; h != nil {
		for _, last := range h.lasts {
			serial = max(serial, last.serial+1, last.incarnation+1)
		}
	}
	return serial
}

// expired returns the backups that a volume's schedule no longer keeps. They are its own incarnation's, and were made by
// this installation or by another home of the volume.
func (c *catalog) expired(volumeID string, rec *state.Volume, installation string) []entry {
	own := slices.DeleteFunc(c.volumes[volumeID].backupsOf(rec.Restored), func(e entry) bool {
		return !e.isScheduled() || e.incarnation != rec.Restored || e.installation != installation && rec.Replica == nil
	})
	return schedule.Surplus(volume.BackupScheduleOf(rec), volume.WarmupOf(rec).End, own, func(e entry) time.Time { return e.Created })
}

// snapshotsOf returns restic's IDs for all the parts of some backups.
func (c *catalog) snapshotsOf(backupIDs map[string]bool) (snapshots []string) {
	for _, e := range c.entries {
		if !e.isNote() && backupIDs[e.ID] {
			snapshots = append(snapshots, e.snapshot)
		}
	}
	return snapshots
}

// garbage returns restic's IDs for what can go: the backups that some volumes' schedules no longer keep, and this
// installation's outdated notes and halves of backups. The caller ensures that the installation is making no backup.
func (c *catalog) garbage(scheduled map[string]*state.Volume, installation string) []string {
	unwanted := map[string]bool{}
	for id, rec := range scheduled {
		for _, e := range c.expired(id, rec, installation) {
			unwanted[e.ID] = true
		}
	}
	// Data without a seal, or a seal without data, may belong to a snapshot that could not be read.
	isComplete := !slices.ContainsFunc(c.entries, func(e entry) bool { return e.kind == unknownKind })
	var notes []string
	for _, e := range c.entries {
		_, isWhole := c.backups[e.ID]
		switch h := c.volumes[e.VolumeID]; {
		case !isComplete || e.installation != installation:
		case e.isNote() && (h == nil || h.lastOf(e.incarnation).snapshot != e.snapshot):
			notes = append(notes, e.snapshot)
		case !e.isNote() && !isWhole:
			unwanted[e.ID] = true
		}
	}
	return append(notes, c.snapshotsOf(unwanted)...)
}
