package records

import (
	"slices"

	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/internal/watchdog"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// catchUp replaces the records that put their volumes at risk with the later copies in the disks' logs. There are
// such if an old copy of the state was put back by hand: its deleted volume may have been undeleted since, and its
// revert may have ended long ago.
func (s *Store) catchUp(contents *state.Contents) error {
	for _, d := range s.disks.All() {
		suspects := map[string]*state.Volume{}
		for _, rec := range contents.Volumes {
			if rec.Disk == d.Name && rec.Phase == state.Ready && IsAtRisk(rec) {
				suspects[rec.ID] = rec
			}
		}
		if len(suspects) == 0 || d.Usable(watchdog.ShortWait) != nil {
			continue
		}
		for id, later := range ReadLog(d, func(id string) bool { return suspects[id] != nil }).Volumes {
			if later.Revision <= suspects[id].Revision {
				continue
			}
			if later.Deleted == 0 && slices.ContainsFunc(contents.Volumes, func(v *state.Volume) bool { return v.ID != id && v.HeldName() == later.Name }) {
				later.MadeAs, later.Name = volume.NameForPlugin(later), later.ID
			}
			s.log.Warn("took a volume's record from its disk, since the state's is outdated", "name", later.Name, "id", id)
			if err := s.dataDir.Ballast.Spend(func() error { return s.db.PutVolume(later) }); err != nil {
				return err
			}
			*suspects[id] = *later
		}
	}
	return nil
}
