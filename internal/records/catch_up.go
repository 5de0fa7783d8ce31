package records

import (
	"os"
	"slices"

	"github.com/hostpath-csi/hostpath-csi/internal/linux/watchdog"
	"github.com/hostpath-csi/hostpath-csi/internal/replication/ownership"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/disk"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// catchUp is the part of a start that compares the state with the disks, of which either may have been put back to an
// earlier time. It changes the contents before any table has them.
type catchUp struct {
	store    *Store
	contents *state.Contents
}

// homes brings the records of volumes with several homes, and the disks' logs, up to date with each other.
func (c catchUp) homes() error {
	logs := map[string]Logged{}
	for _, d := range c.store.disks.All() {
		if d.Usable(watchdog.ShortWait) != nil {
			c.store.absentAtStart = append(c.store.absentAtStart, d.Name)
		} else if d.HasHadMoments() || slices.ContainsFunc(c.contents.Volumes, func(rec *state.Volume) bool { return rec.Disk == d.Name && rec.Replica != nil }) {
			logs[d.Name] = ReadLog(d, func(string) bool { return true })
		}
	}
	var changes []state.Change
	c.contents.Volumes = slices.DeleteFunc(c.contents.Volumes, func(rec *state.Volume) bool {
		hasLeft := logs[rec.Disk].saysMoved(rec) || logs[rec.Disk].Deleted[rec.ID] && c.wasPurged(rec)
		if hasLeft {
			c.store.log.Warn("dropped the record of a volume that had been moved or deleted", "name", rec.Name, "id", rec.ID)
			changes = append(changes, state.Change{DeleteVolume: rec.ID})
			// It may have moved to another disk of this node, whose record must then be taken, now or at a later start.
			for name, left := range c.contents.Header.LastLeft {
				c.contents.Header.LastLeft[name] = min(left, rec.Begun())
			}
		}
		return hasLeft
	})
	if len(changes) > 0 {
		changes = append(changes, state.Change{Header: &c.contents.Header})
		if err := c.store.dataDir.Ballast.Spend(func() error { return c.store.db.Commit(changes...) }); err != nil {
			return err
		}
	}
	for name, logged := range logs {
		if err := c.takeLaterHomes(c.store.disks.Named(name), logged); err != nil {
			return err
		}
	}
	for _, rec := range c.contents.Volumes {
		if rec.Replica == nil || rec.Phase != state.Ready {
			continue
		}
		if c.store.wentBack(rec, logs[rec.Disk]) {
			if err := c.takeEarlier(rec, logs[rec.Disk].Volumes[rec.ID]); err != nil {
				return err
			}
		}
		c.store.checkAgainstLog(rec, logs[rec.Disk])
	}
	return nil
}

// wasPurged reports whether the very copy that a record describes has a tombstone, and no storage. The record then
// comes from an old state, and would take the place of the tombstone that other homes may still need.
func (c catchUp) wasPurged(rec *state.Volume) bool {
	if rec.Replica == nil || rec.Phase != state.Ready || !rec.Managed || c.store.disks.Named(rec.Disk).HasVolume(rec.ID) {
		return false
	}
	_, tombstone := c.store.Tombstone(rec.ID)
	return tombstone != nil && tombstone.Copy == rec.Replica.Copy
}

// takeEarlier makes a record say what its disk really holds, which is what the disk's own record says.
func (c catchUp) takeEarlier(rec, earlier *state.Volume) error {
	var held state.Replica
	if earlier.Replica != nil {
		held = *earlier.Replica
	}
	rec.SetHome(rec.Replica.WentBack(held.History, ownership.NewToken()))
	rec.Replica.AsOf, rec.Replica.Synced, rec.FilesystemBytes = held.AsOf, nil, earlier.FilesystemBytes
	rec.Revision++
	c.store.log.Warn("a volume's disk has been put back to an earlier time", "name", rec.Name, "id", rec.ID, "disk", rec.Disk)
	return c.store.dataDir.Ballast.Spend(func() error { return c.store.db.PutVolume(rec) })
}

func (c catchUp) takeLaterHomes(d *disk.Disk, logged Logged) error {
	known := map[string]*state.Volume{}
	for _, rec := range c.contents.Volumes {
		if logged.Volumes[rec.ID] != nil {
			known[rec.ID] = rec
		}
	}
	for id, later := range logged.Volumes {
		rec := known[id]
		switch {
		case later.Replica == nil, rec != nil && !isLaterHome(later, rec), rec == nil && later.Managed && !d.HasVolume(id):
			continue
		case rec == nil && later.Begun() < c.contents.Header.LastLeft[d.Name]:
			// The state has known the volume, so it is the disk that is outdated. The storage is reported as a stray.
			c.store.log.Warn("a disk from an earlier time has a volume that has since been deleted or has left", "name", later.Name, "id", id, "disk", d.Name)
			continue
		case rec == nil:
			rec = &state.Volume{Deleted: 1} // It holds no name so far.
			c.contents.Volumes = append(c.contents.Volumes, rec)
		}
		if err := c.takeLater(rec, later); err != nil {
			return err
		}
	}
	return nil
}

// volumes takes later copies of records from the disks' logs, where acting on the state's would harm a volume. There
// are such if an old copy of the state was put back by hand: its deleted volume may have been undeleted since, its
// revert may have ended long ago, and it may not know of one that has left a plugin's storage half written, or of a
// conversion.
func (c catchUp) volumes() error {
	c.store.unchecked = map[risk]bool{}
	for _, d := range c.store.disks.All() {
		suspects, images := map[string]*state.Volume{}, imagesOn(d)
		isConverted := func(rec *state.Volume) bool { return volume.IsConvertible(rec) && images[rec.ID] }
		for _, rec := range c.contents.Volumes {
			if rec.Disk != d.Name || rec.Phase != state.Ready || rec.Replica != nil || !IsAtRisk(rec) && !volume.IsExternal(rec) && !isConverted(rec) {
				continue
			}
			suspects[rec.ID] = rec
		}
		var logged Logged
		if len(suspects) > 0 && d.Usable(watchdog.ShortWait) == nil {
			logged = ReadLog(d, func(id string) bool { return suspects[id] != nil })
		}
		for id, rec := range suspects {
			later := logged.Volumes[id]
			if later != nil && later.Revision > rec.Revision && (IsAtRisk(rec) || isConverted(rec) || later.Intent.Kind == state.Revert) {
				if err := c.takeLater(rec, later); err != nil {
					return err
				}
			}
			if !logged.Complete && IsAtRisk(rec) {
				c.store.unchecked[riskOf(rec)] = true
			}
		}
	}
	return nil
}

// imagesOn returns the names of the regular files among a disk's volumes, if the disk answers.
func imagesOn(d *disk.Disk) map[string]bool {
	images := map[string]bool{}
	if d.Usable(watchdog.ShortWait) != nil {
		return images
	}
	entries, _ := os.ReadDir(d.VolumesDir()) // The replay reports a volume that cannot be found.
	for _, entry := range entries {
		if entry.Type().IsRegular() {
			images[entry.Name()] = true
		}
	}
	return images
}

func (c catchUp) takeLater(rec, later *state.Volume) error {
	switch {
	case later.Deleted != 0:
	case rec.Deleted == 0:
		later.MadeAs, later.Name = rec.MadeAs, rec.Name // It holds that name in this state.
	case slices.ContainsFunc(c.contents.Volumes, func(v *state.Volume) bool { return v.HeldName() == later.Name }):
		later.MadeAs, later.Name = volume.NameForPlugin(later), later.ID
	}
	c.store.log.Warn("took a volume's record from its disk, since the state's is outdated", "name", later.Name, "id", later.ID)
	if err := c.store.dataDir.Ballast.Spend(func() error { return c.store.db.PutVolume(later) }); err != nil {
		return err
	}
	*rec = *later
	return nil
}

// snapshots takes the later record of each deleted snapshot from its disk's log, since it may have been undeleted.
func (c catchUp) snapshots() error {
	for _, d := range c.store.disks.All() {
		deleted := map[string]*state.Snapshot{}
		for _, rec := range c.contents.Snapshots {
			if rec.Disk == d.Name && rec.Phase == state.Ready && rec.Deleted != 0 {
				deleted[rec.ID] = rec
			}
		}
		var logged Logged
		if len(deleted) > 0 && d.Usable(watchdog.ShortWait) == nil {
			logged = ReadLog(d, func(id string) bool { return deleted[id] != nil })
		}
		for id, rec := range deleted {
			if later := logged.Snapshots[id]; later != nil && later.Revision > rec.Revision {
				if slices.ContainsFunc(c.contents.Snapshots, func(other *state.Snapshot) bool { return other.HeldName() == later.Name }) {
					later.Name = later.ID
				}
				if err := c.store.dataDir.Ballast.Spend(func() error { return c.store.db.PutSnapshot(later) }); err != nil {
					return err
				}
				*rec = *later
			}
			if !logged.Complete && rec.Deleted != 0 {
				c.store.unchecked[risk{id: id, deleted: rec.Deleted}] = true
			}
		}
	}
	return nil
}
