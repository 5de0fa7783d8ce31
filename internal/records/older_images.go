package records

import (
	"os"

	"github.com/hostpath-csi/hostpath-csi/internal/linux/durable"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/fspath"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/watchdog"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// lengthenOlderImages repeats the expansions that a disk from an earlier time has missed, as when an older pool file
// has been put back. The evidence is that the disk's own record has the image's length. Any other image that is too
// short is damaged, and is left as it is.
func (c catchUp) lengthenOlderImages() error {
	for _, d := range c.store.disks.All() {
		if d.Usable(watchdog.ShortWait) != nil {
			continue
		}
		lengths := map[string]int64{}
		for _, rec := range c.contents.Volumes {
			if rec.Disk != d.Name || !rec.Managed || rec.Kind != state.Image || rec.Phase != state.Ready || rec.IsStandby() {
				continue
			}
			if length, err := fspath.Size(d.VolumePath(rec.ID)); err == nil && length < rec.Bytes {
				lengths[rec.ID] = length
			}
		}
		if len(lengths) == 0 {
			continue
		}
		logged := ReadLog(d, func(id string) bool { return lengths[id] > 0 })
		for _, rec := range c.contents.Volumes {
			earlier := logged.Volumes[rec.ID]
			if earlier == nil || earlier.Bytes != lengths[rec.ID] {
				continue
			}
			// The next mount grows the filesystem.
			rec.FilesystemBytes = min(rec.FilesystemBytes, earlier.FilesystemBytes)
			if err := c.store.dataDir.Ballast.Spend(func() error { return c.store.db.PutVolume(rec) }); err != nil {
				return err
			}
			err := os.Truncate(d.VolumePath(rec.ID), rec.Bytes)
			if err == nil {
				err = durable.Sync(d.VolumePath(rec.ID))
			}
			// After a failure, the volume's replay reports that the image is too short.
			c.store.log.Warn("a volume's disk is from before its expansion, which is repeated", "name", rec.Name, "id", rec.ID, "disk", d.Name, "error", err)
		}
	}
	return nil
}
