package volumes

import (
	"cmp"
	"context"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/hostpath-csi/hostpath-csi/internal/copy/tree"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/durable"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/filesystem"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/watchdog"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/backing"
	"github.com/hostpath-csi/hostpath-csi/internal/support/fault"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// populate gives new storage its filesystem, its data and its root's mode, and says how much it wrote.
func (c *creation) populate(ctx context.Context, cloned bool) (backing.Written, error) {
	if err := volume.CheckKind(c.rec.Kind, c.content()); err != nil {
		return 0, err
	}
	switch {
	case c.rec.Kind != state.Directory:
		return backing.ItsRoot, c.populateBlocks(ctx)
	case c.source == nil:
		return c.populateEmptyDirectory()
	}
	path := c.vs.backings.Path(&c.rec)
	var fill func() error
	if !cloned {
		if err := c.takeOverDirectory(ctx); err != nil {
			return 0, err
		}
		fill = func() error { return c.fillTree(ctx, path) }
	}
	if err := c.vs.backings.FillQuota(ctx, c.v.Backing(), &c.rec, c.vs.backings.Request(&c.rec, c.rec.Asked), c.source, fill); err != nil {
		return 0, err
	}
	_, err := setRoot(path, c.plan.Root)
	return backing.ItsTree, err
}

func (c *creation) populateEmptyDirectory() (backing.Written, error) {
	path := c.vs.backings.Path(&c.rec)
	if !c.rec.Managed {
		if found, _ := c.v.Backing().Occupancy(&c.rec); found.Empty {
			filesystem.RemoveLostAndFound(path)
		}
		return backing.ItsRoot, nil
	}
	changed, err := setRoot(path, withDefaultMode(c.plan.Root))
	if changed || c.rec.Enforced {
		return backing.ItsRoot, err
	}
	return backing.ItsEntry, err
}

// takeOverDirectory makes sure that a directory may be filled, and empties it of an earlier try.
func (c *creation) takeOverDirectory(ctx context.Context) error {
	switch found, err := c.v.Backing().Occupancy(&c.rec); {
	case err != nil:
		return err
	case found.Ours && c.rec.Claimed:
		return tree.Clear(ctx, c.rec.RealPath)
	case found.Ours:
		return nil
	case found.Empty:
		filesystem.RemoveLostAndFound(c.rec.RealPath)
		return c.recordAsOurs()
	}
	return volume.ErrPrecondition.Errorf("directory %q already holds data, or cannot be read: a volume with a source must start empty", c.rec.Path)
}

// takeOverDevice makes sure that an image or a device may be written over. A device with a filesystem that can serve
// is kept as it is instead.
func (c *creation) takeOverDevice() (kept bool, err error) {
	switch found, err := c.v.Backing().Occupancy(&c.rec); {
	case err != nil || found.Ours:
		return false, err
	case found.Empty:
		return false, c.recordAsOurs()
	case c.source == nil && found.Filesystem != "" && found.Filesystem == cmp.Or(c.rec.Filesystem, found.Filesystem):
		c.rec.Filesystem, c.rec.FilesystemBytes = found.Filesystem, c.rec.Bytes
		return true, nil
	}
	return false, volume.ErrPrecondition.Errorf("device %q already holds data: have the plugin zero the first and last 4 MiB of a new device", c.rec.Path)
}

// recordAsOurs commits that the storage was found empty. After a crash, what is in it is then known to be the driver's.
func (c *creation) recordAsOurs() error {
	c.rec.Claimed = true
	return c.v.Save("create.empty", c.rec)
}

func (c *creation) populateBlocks(ctx context.Context) error {
	rec := &c.rec
	if rec.Block && c.source == nil {
		rec.FilesystemBytes = rec.Bytes
		return nil
	}
	if kept, err := c.takeOverDevice(); err != nil || kept {
		return err
	}
	if !rec.Block && !c.copiesImage() {
		return c.format(ctx)
	}
	fault.Point("create.copy.before")
	err := c.vs.copier.FillImage(ctx, c.source, c.vs.backings.Path(rec), c.vs.backings.DiskTakenBy(rec).Floor(rec.ID))
	fault.Point("create.copy.after")
	if err != nil || rec.Block {
		rec.FilesystemBytes = rec.Bytes
		return err
	}
	rec.FilesystemBytes = c.content().FilesystemBytes
	if c.plan.Root == (volume.Root{}) {
		return nil
	}
	return c.finishFilesystem(ctx, func(string) error { return nil })
}

// format makes a new filesystem, and puts the source's files into it if there is one.
func (c *creation) format(ctx context.Context) error {
	c.rec.Filesystem, c.rec.FilesystemBytes = cmp.Or(c.rec.Filesystem, volume.DefaultFilesystem), c.rec.Bytes
	fault.Point("create.format.before")
	if err := c.vs.attacher.Format(ctx, c.vs.backings.Storage(&c.rec)); err != nil {
		return err
	}
	fault.Point("create.format.after")
	return c.finishFilesystem(ctx, func(root string) error {
		filesystem.RemoveLostAndFound(root)
		// An archive without an entry for its root leaves that as in any new volume.
		if c.rec.Managed {
			if _, err := setRoot(root, withDefaultMode(c.plan.Root)); err != nil {
				return err
			}
		}
		if c.source == nil {
			return nil
		}
		return c.fillTree(ctx, root)
	})
}

// finishFilesystem mounts the volume's filesystem, runs fill, and gives the root the mode and owner that were asked for.
func (c *creation) finishFilesystem(ctx context.Context, fill func(root string) error) error {
	return c.vs.attacher.Visit(ctx, c.vs.backings.Storage(&c.rec), func(root string) error {
		if err := fill(root); err != nil {
			return err
		}
		if _, err := setRoot(root, c.plan.Root); err != nil {
			return err
		}
		// An unmount would flush too, but would not tell of a failure.
		return durable.SyncFilesystem(root)
	})
}

// fillTree copies the source's files into the empty directory dir.
func (c *creation) fillTree(ctx context.Context, dir string) error {
	d := c.vs.backings.DiskTakenBy(&c.rec)
	if d != nil && !c.rec.Managed {
		// It was not known until now which disk the plugin would use.
		space, err := c.vs.room.Space(ctx, d, watchdog.LongWait)
		if err == nil {
			err = c.source.CheckRoom(ctx, space)
		}
		if err != nil {
			return err
		}
	}
	fault.Point("create.copy.before")
	defer fault.Point("create.copy.after")
	err := c.vs.copier.FillTree(ctx, c.source, dir, c.rec.Bytes, c.rec.Enforced, d.Floor(c.rec.ID))
	// A copy reports a full disk and a full volume alike. A filesystem of the volume's own is full by itself, and so
	// is a quota on a disk that has room.
	if !volume.IsFull(err) || !c.rec.Enforced || d != nil && d.Problem() != nil {
		return err
	}
	if u, _ := volume.StatFilesystem(dir); u.TotalInodes > 0 && u.AvailableInodes == 0 {
		return volume.ErrOutOfRange.Errorf("its filesystem of %s has only %d inodes, and the source has more files than that: ask for a larger volume, which has more inodes, or for xfs",
			volume.Human(c.rec.Bytes), u.TotalInodes)
	}
	return volume.ErrOutOfRange.Errorf("the data does not fit in %s, of which the filesystem's own structures take a part: ask for a larger volume", volume.Human(c.rec.Bytes))
}

func withDefaultMode(root volume.Root) volume.Root {
	if root.Mode == nil {
		root.Mode = new(uint32(0o700))
	}
	return root
}

// setRoot gives a directory the mode and owner asked for, and reports whether that changed it.
func setRoot(dir string, want volume.Root) (changed bool, err error) {
	var st unix.Stat_t
	if err := unix.Lstat(dir, &st); err != nil {
		return false, fmt.Errorf("stat %s: %w", dir, err)
	}
	given := func(value *uint32, current uint32) uint32 {
		if value != nil {
			return *value
		}
		return current
	}
	uid, gid, mode := given(want.UID, st.Uid), given(want.GID, st.Gid), given(want.Mode, st.Mode&0o7777)
	if uid == st.Uid && gid == st.Gid && mode == st.Mode&0o7777 {
		return false, nil
	}
	if err := unix.Lchown(dir, int(uid), int(gid)); err != nil {
		return false, fmt.Errorf("give it to user %d and group %d, which takes root: %w", uid, gid, err)
	}
	if err := unix.Chmod(dir, mode); err != nil {
		return false, fmt.Errorf("set its mode to %04o: %w", mode, err)
	}
	return true, nil
}
