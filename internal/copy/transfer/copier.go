package transfer

import (
	"context"
	"errors"
	"io"
	"os"
	"path/filepath"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/hostpath-csi/hostpath-csi/internal/copy/tree"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/filesystem"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/fspath"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/changes"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/disk"
	"github.com/hostpath-csi/hostpath-csi/internal/support/keylock"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

// Copier makes a node's copies. It remembers what recent ones have cost each volume's workload.
type Copier struct {
	disks    *disk.Set
	attacher volume.Attacher
	changes  *changes.Logs

	// A freeze takes the lock of its volume's ID, and so does whatever would block in the kernel on that freeze.
	freezeLocks keylock.Set
	histories   histories
	extraPauses sync.Map // of *atomic.Int64, by UUID
	// finishing is held for a volume by the read that is making its freezes.
	finishing keylock.Set
}

// NewCopier returns a Copier.
func NewCopier(disks *disk.Set, attacher volume.Attacher, logs *changes.Logs) *Copier {
	return &Copier{disks: disks, attacher: attacher, changes: logs}
}

// IsInUse reports whether a source is a volume that is mounted.
func (c *Copier) IsInUse(src *Source) bool {
	return src.Live && len(c.attacher.Mounts(src.Storage.ID)) > 0
}

// FillTree copies a source's files into the empty directory of a new volume of a size. It stops at the floor.
func (c *Copier) FillTree(ctx context.Context, src *Source, dir string, bytes int64, enforced bool, floor *tree.Floor) error {
	if src.backup != nil {
		return c.restoreFiles(ctx, src.backup, dir, floor)
	}
	opts := tree.Options{Limit: bytes, Floor: floor}
	// What a volume holds fits in its copy, on any node, though it may be over its size or have many entries.
	if src.Content != nil {
		if opts.DataOnly = true; src.Content.ChargedBytes > 0 || !enforced && (src.stream == nil || src.Content.Advisory) {
			opts.Limit = 0
		}
	}
	if src.stream != nil {
		return src.read(ctx, func(r io.Reader) error { return tree.Unpack(ctx, r, dir, opts) })
	}
	return c.CopyTree(ctx, src, dir, opts)
}

// CopyTree copies a directory on this node into the empty directory to.
func (c *Copier) CopyTree(ctx context.Context, src *Source, to string, opts tree.Options) error {
	began := time.Now()
	opts.Fuzzy = src.Fuzzy
	err := Explain(tree.Copy(ctx, src.Storage.Path, to, opts))
	c.histories.copyEnded(src, err, time.Since(began) >= costlyCopy)
	return err
}

// FillImage copies a source's bytes over the image or device of a new volume. It stops at the floor.
func (c *Copier) FillImage(ctx context.Context, src *Source, path string, floor *tree.Floor) error {
	size, err := fspath.Size(path)
	if err != nil {
		return err
	}
	return withFile(path, os.O_RDWR, func(to *os.File) error {
		if src.backup != nil {
			return src.backup.restoreImage(ctx, to, floor)
		}
		if src.stream != nil {
			return src.read(ctx, func(r io.Reader) error { return tree.UnpackImage(ctx, r, to, tree.Options{Limit: size, Floor: floor}) })
		}
		copyImage := c.copyImage
		if wouldEndWritingInPlace(src, to) {
			copyImage = c.copyWithoutSharing
		}
		if err := copyImage(ctx, src, to, floor); err != nil {
			return err
		}
		if copied, err := fspath.Size(path); err != nil || copied > size {
			return errors.Join(err, volume.ErrOutOfRange.Errorf("its source was expanded during the copy: try again with the new size"))
		}
		return nil
	})
}

// wouldEndWritingInPlace reports whether a thick image on btrfs would be copied on write from now on, if it shared the
// blocks of a source. Each overwrite would then need room, which nobody keeps for it.
func wouldEndWritingInPlace(src *Source, to *os.File) bool {
	if src.IsLayered() || !filesystem.IsWrittenInPlace(to) {
		return false
	}
	var would bool
	_ = withFile(src.Storage.Path, os.O_RDONLY, func(from *os.File) error { // The copy reports a source that cannot be opened.
		would = filesystem.OnSameBtrfs(to, from) && !filesystem.IsWrittenInPlace(from)
		return nil
	})
	return would
}

// copyWithoutSharing copies from a clone without a name, so that the source is still taken at one instant.
func (c *Copier) copyWithoutSharing(ctx context.Context, src *Source, to *os.File, floor *tree.Floor) error {
	return withFile(filepath.Dir(to.Name()), os.O_RDWR|unix.O_TMPFILE, func(clone *os.File) error {
		if err := c.copyImage(ctx, src, clone, floor); err != nil {
			return err
		}
		return Explain(tree.CopyImage(ctx, clone, to, tree.Options{Floor: floor}))
	})
}

// Overwrite makes a device or an image hold a snapshot's image and nothing else.
func (c *Copier) Overwrite(ctx context.Context, src *Source, device string) error {
	if err := c.FillImage(ctx, src, device, nil); err != nil || src.Content.Filesystem != "" {
		return err
	}
	// A workload sees all of raw block, so what an expansion has added since the snapshot must not keep later data.
	return withFile(device, os.O_RDWR, func(to *os.File) error { return tree.EraseFrom(ctx, to, src.Content.Bytes) })
}

// CopyImage copies an image or a device on this node to a new file, and syncs that. It stops at the floor.
func (c *Copier) CopyImage(ctx context.Context, src *Source, path string, floor *tree.Floor) error {
	return withFile(path, os.O_RDWR|os.O_CREATE|os.O_EXCL, func(to *os.File) error {
		if err := c.copyImage(ctx, src, to, floor); err != nil {
			return err
		}
		return to.Sync()
	})
}

// UpdateImage makes an earlier clone of an image equal to a source on its disk, and syncs it. On XFS that takes time
// only for the extents that differ.
func (c *Copier) UpdateImage(ctx context.Context, src *Source, path string) error {
	return withFile(path, os.O_RDWR, func(to *os.File) error {
		err := withFile(src.Storage.Path, os.O_RDONLY, func(from *os.File) error {
			size, err := fspath.Size(src.Storage.Path)
			if err != nil {
				return err
			}
			if err := to.Truncate(size); err != nil {
				return err
			}
			if c.IsInUse(src) {
				return c.cloneLive(ctx, src, from, to)
			}
			clone, err := tree.NewClone(from, to)
			if err != nil {
				return err
			}
			if _, err := clone.CatchUp(ctx); err != nil {
				return err
			}
			return clone.Finish(ctx)
		})
		if err != nil {
			return Explain(err)
		}
		return to.Sync()
	})
}

// Explain gives the errors of a copy their kind and their fix.
func Explain(err error) error {
	switch {
	case errors.Is(err, volume.ErrPrecondition), errors.Is(err, volume.ErrNoRoom), errors.Is(err, volume.ErrOutOfRange):
		return err // It has been explained already.
	case errors.Is(err, tree.ErrChanged):
		return volume.ErrPrecondition.Errorf("%w: pause the workload, use a btrfs quota volume or an image that is tracked or on a reflink disk (see \"hostpath-csi doctor\"), or accept a copy that may be inconsistent: a snapshot with consistency=fuzzy, or --fuzzy on the command line", err)
	case errors.Is(err, tree.ErrBelowFloor):
		return volume.ErrNoRoom.Errorf("%w: free some space, delete a volume or snapshot, or use another disk", err)
	case errors.Is(err, tree.ErrTooLarge):
		return volume.ErrOutOfRange.Errorf("%w: ask for a larger volume", err)
	case errors.Is(err, tree.ErrBadArchive):
		// A stream's own error, such as its sender being down, says more.
		if !volume.HasKind(err) {
			return volume.ErrInvalid.Errorf("%w", err)
		}
	}
	return volume.AsNoRoom(err)
}
