package local

import (
	"cmp"
	"context"
	"errors"
	"os"

	"github.com/hostpath-csi/hostpath-csi/internal/copy/transfer"
	"github.com/hostpath-csi/hostpath-csi/internal/copy/tree"
	"github.com/hostpath-csi/hostpath-csi/internal/engine/volumes"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/durable"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/filesystem"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/watchdog"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/disk"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// scratchSlack is the room for a trial's filesystem, and for what restic writes before a floor can stop it.
const scratchSlack = 96 * volume.MiB

// Verify restores a backup into scratch storage of the kind, size and filesystem that Reinstate would make, and removes
// that again. It runs no plugin. The storage is a temporary snapshot, so a start removes what a crash has left.
//
// It returns ErrNoRoom if the trial does not fit into room that is promised to nobody, or if a request needs that room.
// Only one caller at a time may use it.
func (b *Storage) Verify(caller context.Context, saved *state.Volume, backup volume.Backup, restorer transfer.Restorer) error {
	return b.work.ForCaller(caller, nil, func(ctx context.Context) error {
		space, err := b.scratchRoom(ctx, saved.Disk, cmp.Or(backup.Takes, min(backup.Bytes, backup.Content.Bytes))+scratchSlack)
		if err != nil {
			return err
		}
		running, end := b.room.BeginScratch(ctx)
		defer end()
		err = volumes.GrowToFit(max(saved.Bytes, backup.Content.Bytes), backup, func(size int64) error {
			return b.snapshotOps.WithScratch(space, saved, size, func(s volume.Storage) error {
				return b.fillScratch(running, s, size, transfer.FromBackup(backup, restorer), space.Disk)
			})
		})
		if errors.Is(err, tree.ErrBelowFloor) || err != nil && running.Err() != nil && ctx.Err() == nil {
			return volume.ErrNoRoom.Errorf("the room on %s was needed for volumes", space)
		}
		return err
	})
}

// scratchRoom returns a disk with room for a trial, which is the preferred one if that has it.
func (b *Storage) scratchRoom(ctx context.Context, preferred string, bytes int64) (disk.Space, error) {
	candidates, _ := b.disks.Candidates("", preferred) // Only a name that is required can fail.
	var most int64
	for _, d := range candidates {
		if space, err := b.room.Space(ctx, d, watchdog.ShortWait); err == nil {
			if most = max(most, space.ScratchRoom()); most >= bytes {
				return space, nil
			}
		}
	}
	return disk.Space{}, volume.ErrNoRoom.Errorf("it takes %s, and no disk has more than %s that is not promised: free some space, or restore the backup on another machine", volume.Human(bytes), volume.Human(most))
}

func (b *Storage) fillScratch(ctx context.Context, s volume.Storage, size int64, src *transfer.Source, d *disk.Disk) error {
	if !s.Image {
		if err := os.Mkdir(s.Path, 0o700); err != nil {
			return err
		}
		return b.copier.FillTree(ctx, src, s.Path, size, false, d.ScratchFloor())
	}
	if err := os.WriteFile(s.Path, nil, 0o600); err != nil {
		return err
	}
	if err := os.Truncate(s.Path, size); err != nil {
		return err
	}
	if s.Filesystem == "" {
		return b.copier.FillImage(ctx, src, s.Path, d.ScratchFloor())
	}
	if err := b.attacher.Format(ctx, s); err != nil {
		return err
	}
	return b.attacher.Visit(ctx, s, func(root string) error {
		filesystem.RemoveLostAndFound(root)
		err := b.copier.FillTree(ctx, src, root, size, true, d.ScratchFloor())
		switch {
		case err == nil:
			return durable.SyncFilesystem(root)
		case volume.IsFull(err) && d.Problem() == nil:
			return volume.ErrOutOfRange.Errorf("the data does not fit in %s", volume.Human(size))
		}
		return err
	})
}
