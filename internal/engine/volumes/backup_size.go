package volumes

import (
	"errors"

	"github.com/hostpath-csi/hostpath-csi/internal/copy/transfer"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

// mostGrowths bounds the tries of GrowToFit. All but one double the size, so a disk's room usually ends them sooner.
const mostGrowths = 12

// GrowToFit runs restore with a size, and with larger ones for as long as a backup's files do not fit. They may take more
// than they did in their volume, since they lose shared blocks, compression and short holes.
func GrowToFit(size int64, backup volume.Backup, restore func(size int64) error) error {
	for growths := 0; ; growths++ {
		err := restore(size)
		if !errors.Is(err, volume.ErrOutOfRange) || backup.Content.Image || growths == mostGrowths {
			return err
		}
		if backup.Need > size {
			size = min(backup.Need, 2*size) // The estimate can be far too high.
		} else {
			size *= 2
		}
	}
}

// growFromBackup runs create, and if its source is the backup of a filesystem, makes that larger until the files fit. It
// does so only for a request that has no limit, and that asks for as much as the backup's volume had.
func growFromBackup(src *transfer.Source, asked volume.Range, create func() error) error {
	backup := src.Backup()
	least := backup.AsSnapshot().Bytes
	if backup.Need == 0 || asked.Max > 0 || asked.Min > 0 && asked.Min < least {
		return create()
	}
	return GrowToFit(max(asked.Min, src.Content.Bytes), backup, func(size int64) error {
		if size > asked.Min {
			src.Content.Bytes, src.Content.LeastBytes = size, least
		}
		return create()
	})
}
