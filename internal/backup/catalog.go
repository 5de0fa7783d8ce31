package backup

import (
	"cmp"
	"slices"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/schedule"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

// catalog is what the repository held at one time. It never changes.
type catalog struct {
	entries []entry
	// backups are the seals that have their data, by ID, each with Snapshot set.
	backups map[string]entry
	volumes map[string]*history // by ID; only those with a backup
}

// history is what the repository has of one volume.
type history struct {
	backups []entry // the last first
	last    entry   // its last seal or note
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
		if _, isTwin := c.backups[e.ID]; e.kind != sealKind || data[e.ID] == "" || isTwin {
			continue
		}
		if e.Snapshot = data[e.ID]; c.volumes[e.VolumeID] == nil {
			c.volumes[e.VolumeID] = &history{last: e}
		}
		c.backups[e.ID], c.volumes[e.VolumeID].backups = e, append(c.volumes[e.VolumeID].backups, e)
	}
	for _, e := range entries {
		if h := c.volumes[e.VolumeID]; h != nil && e.isNote() && e.serial > h.last.serial {
			h.last = e
		}
	}
	return c
}

func (e entry) isNote() bool { return e.kind == deletedKind || e.kind == hereKind }

// nextSerial returns the serial for a volume's next seal or note.
func (c *catalog) nextSerial(volumeID string) int64 {
	if h := c.volumes[volumeID]; h != nil {
		return max(h.last.serial+1, time.Now().UnixMilli())
	}
	return time.Now().UnixMilli()
}

// newest returns the backup with the latest data. Those of the volume itself go by their serials, whatever the clock has
// done. One of a snapshot that was made after them may be older all the same.
func (h *history) newest() entry {
	newest := h.backups[0]
	for _, e := range h.backups {
		if e.Created.After(newest.Created) {
			newest = e
		}
		if !e.ofSnapshot {
			break
		}
	}
	return newest
}

// scheduled returns the backups that a volume's schedule has made, the last first.
func (c *catalog) scheduled(volumeID string) []entry {
	if h := c.volumes[volumeID]; h != nil {
		return slices.DeleteFunc(slices.Clone(h.backups), func(e entry) bool { return !e.isScheduled() })
	}
	return nil
}

// snapshotsOf returns restic's IDs for all the parts of some backups.
func (c *catalog) snapshotsOf(isWanted func(backupID string) bool) (snapshots []string) {
	for _, e := range c.entries {
		if !e.isNote() && isWanted(e.ID) {
			snapshots = append(snapshots, e.snapshot)
		}
	}
	return snapshots
}

// garbage returns restic's IDs for what can go: the backups that some volumes' schedules no longer keep, the notes that
// say nothing any more, and the halves of backups that this installation has begun. It is making none now.
func (c *catalog) garbage(schedules map[string]volume.Schedule, installation string) []string {
	unwanted := map[string]bool{}
	for id, s := range schedules {
		for _, e := range schedule.Surplus(s, c.scheduled(id), func(e entry) time.Time { return e.Created }) {
			unwanted[e.ID] = true
		}
	}
	// What looks like a half may belong to a snapshot that is unknown.
	isComplete := !slices.ContainsFunc(c.entries, func(e entry) bool { return e.kind == unknownKind })
	var notes []string
	for _, e := range c.entries {
		_, isWhole := c.backups[e.ID]
		switch h := c.volumes[e.VolumeID]; {
		case !isComplete:
		case e.isNote() && (h == nil || h.last.snapshot != e.snapshot):
			notes = append(notes, e.snapshot)
		case !e.isNote() && !isWhole && e.installation == installation:
			unwanted[e.ID] = true
		}
	}
	return append(notes, c.snapshotsOf(func(id string) bool { return unwanted[id] })...)
}
