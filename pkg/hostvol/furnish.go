package hostvol

import (
	"cmp"
	"context"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/hostpath-csi/hostpath-csi/internal/durable"
	"github.com/hostpath-csi/hostpath-csi/internal/fault"
	"github.com/hostpath-csi/hostpath-csi/internal/filesystem"
	"github.com/hostpath-csi/hostpath-csi/internal/tree"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

const (
	defaultFilesystem = "ext4"
	defaultMode       = 0o700
)

// furnish gives new storage its filesystem, its data and its root's mode, and says how much it wrote.
func (m *Manager) furnish(ctx context.Context, c *creation, rec *state.Volume, cloned bool) (extent, error) {
	if err := c.source.suitsKind(rec.Kind); err != nil {
		return 0, err
	}
	if rec.Kind != state.Directory {
		return itsRoot, m.furnishBlocks(ctx, c, rec)
	}
	path := m.realPath(rec)
	if c.source == nil {
		if !rec.Managed {
			if isExternal(rec) && findEmpty(path) == empty {
				filesystem.RemoveLostAndFound(path)
			}
			return itsRoot, nil
		}
		changed, err := setRoot(path, c.plan.Root.orDefault())
		if changed || rec.Enforced {
			return itsRoot, err
		}
		return itsEntry, err
	}
	if !cloned {
		if err := m.claimDirectory(ctx, c.volume, rec); err != nil {
			return 0, err
		}
		if err := m.fillTree(ctx, c.source, path, rec); err != nil {
			return 0, err
		}
	}
	_, err := setRoot(path, c.plan.Root)
	return itsTree, err
}

func (m *Manager) furnishBlocks(ctx context.Context, c *creation, rec *state.Volume) error {
	if rec.Block && c.source == nil {
		rec.FilesystemBytes = rec.Bytes
		return nil
	}
	if adopted, err := m.claimDevice(c, rec); err != nil || adopted {
		return err
	}
	root, formatted := c.plan.Root, false
	if content := c.source.content(); rec.Block || content != nil {
		if err := m.fillImage(ctx, c.source, rec); err != nil {
			return err
		}
		if rec.Block {
			rec.FilesystemBytes = rec.Bytes
			return nil
		}
		rec.FilesystemBytes = content.FilesystemBytes
		if root == (Root{}) {
			return nil
		}
	} else {
		rec.Filesystem, rec.FilesystemBytes = cmp.Or(rec.Filesystem, defaultFilesystem), rec.Bytes
		fault.Point("create.format.before")
		if err := m.cfg.Attacher.Format(ctx, m.storage(rec)); err != nil {
			return err
		}
		fault.Point("create.format.after")
		formatted = true
	}
	return m.cfg.Attacher.Visit(ctx, m.storage(rec), func(dir string) error {
		if formatted {
			filesystem.RemoveLostAndFound(dir)
		}
		// An archive without an entry for its root leaves that as in any new volume.
		if formatted && rec.Managed {
			if _, err := setRoot(dir, root.orDefault()); err != nil {
				return err
			}
		}
		if rec.FromArchive {
			if err := m.fillTree(ctx, c.source, dir, rec); err != nil {
				return err
			}
		}
		if _, err := setRoot(dir, root); err != nil {
			return err
		}
		// An unmount would flush too, but would not tell of a failure.
		return durable.SyncFilesystem(dir)
	})
}

// claimDevice makes sure that a plugin's device may be written over. A device with a filesystem that can
// serve is adopted as it is instead.
func (m *Manager) claimDevice(c *creation, rec *state.Volume) (adopted bool, err error) {
	if rec.Managed || rec.Claimed {
		return false, nil
	}
	blank, found, err := m.cfg.Attacher.Inspect(m.storage(rec))
	switch {
	case err != nil:
		return false, fmt.Errorf("device %q cannot be read: %w", rec.Path, err)
	case blank:
		rec.Claimed = true
		return false, m.save("create.claim", c.volume, *rec)
	case c.source == nil && found != "" && found == cmp.Or(rec.Filesystem, found):
		rec.Filesystem, rec.FilesystemBytes = found, rec.Bytes
		return true, nil
	}
	return false, ErrPrecondition.Errorf("device %q already holds data: have the plugin zero the first and last 4 MiB of a new device", rec.Path)
}

// claimDirectory makes sure that a plugin's directory may be filled, and empties it of an earlier try.
func (m *Manager) claimDirectory(ctx context.Context, v *volume, rec *state.Volume) error {
	if rec.Managed {
		return nil
	}
	if rec.Claimed {
		return tree.Clear(ctx, rec.RealPath)
	}
	if findEmpty(rec.RealPath) != empty {
		return ErrPrecondition.Errorf("directory %q already holds data, or cannot be read: a volume with a source must start empty", rec.Path)
	}
	filesystem.RemoveLostAndFound(rec.RealPath)
	rec.Claimed = true
	return m.save("create.claim", v, *rec)
}

func (r Root) orDefault() Root {
	if r.Mode == nil {
		r.Mode = new(uint32(defaultMode))
	}
	return r
}

// setRoot gives a directory the mode and owner asked for, and reports whether that changed it.
func setRoot(dir string, want Root) (changed bool, err error) {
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

func (m *Manager) storage(rec *state.Volume) Storage {
	s := Storage{ID: rec.ID, Name: rec.Name, Path: m.realPath(rec), Image: rec.Kind == state.Image, Device: rec.Kind == state.Device, Thin: rec.Thin, SectorBytes: rec.SectorBytes}
	s.Borrowed, s.External = isReservedPlugin(rec.Plugin), isExternal(rec)
	if s.Image || s.Device {
		s.Filesystem = rec.Filesystem
	}
	return s
}
