package pool

import (
	"errors"
	"os"

	"golang.org/x/sys/unix"

	"github.com/hostpath-csi/hostpath-csi/internal/linux/durable"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/filesystem"
	"github.com/hostpath-csi/hostpath-csi/internal/support/fault"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

// Holes returns how much of the file has no blocks, as after it was brought back by a tool that copies sparsely.
func (f Found) Holes() int64 { return max(f.Length-f.Allocated, 0) }

// Holes is Found.Holes for the file as it is now. A file that cannot be measured has none.
func (p Pool) Holes() int64 {
	length, allocated, _ := measure(p.File())
	return Found{Length: length, Allocated: allocated}.Holes()
}

// hasBlocksPastEnd reports blocks past the file's end, from a growth that was interrupted and is no longer wanted.
// The host counts its own map of the file's extents too, which is far smaller.
func (f Found) hasBlocksPastEnd() bool { return f.Allocated-f.Length > volume.MiB+f.Length/256 }

// isSmallerThanFile reports a filesystem that is smaller than its file. XFS leaves out a last part that is tiny.
func (f Found) isSmallerThanFile() bool { return f.Length-f.Superblock.Bytes >= volume.MiB }

// Refill allocates the holes in the file.
func (p Pool) Refill(f Found) error {
	return p.changeFile(func(file *os.File) error { return filesystem.FillHoles(file, f.Length) })
}

func (p Pool) changeFile(change func(*os.File) error) error {
	file, err := os.OpenFile(p.File(), os.O_RDWR|unix.O_NOFOLLOW, 0)
	if err != nil {
		return err
	}
	// A change that fails is synced too, since it truncates the file back to its old length.
	return errors.Join(change(file), file.Sync(), file.Close())
}

// Grow lengthens the file of a mounted pool by some bytes, which may be none, and has the filesystem fill it. Each step
// can be told from what is on the disk, so a later call finishes one that was interrupted.
func (p Pool) Grow(f Found, by int64) error {
	if by == 0 && !f.hasBlocksPastEnd() && !f.isSmallerThanFile() {
		return nil
	}
	fault.Point("pool.grow.before")
	// The length is synced here even if a killed driver set it: the filesystem must never be larger than the file.
	err := p.changeFile(func(file *os.File) error {
		if by == 0 {
			return file.Truncate(f.Length)
		}
		return lengthen(file, f.Length, f.Length+by)
	})
	f.Length += by
	if err != nil || !f.isSmallerThanFile() {
		return err
	}
	fault.Point("pool.grow.synced")
	device, err := p.attach(f) // That gives the device the file's new size.
	if err != nil {
		return err
	}
	defer func() { _ = device.Close() }()
	if err := fault.Error("pool.grow.refreshed"); err != nil {
		return err
	}
	if err := filesystem.XFS().GrowMounted(device.Path, p.Dir()); err != nil {
		return err
	}
	fault.Point("pool.grow.after")
	return durable.SyncFilesystem(p.Dir())
}
