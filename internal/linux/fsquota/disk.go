package fsquota

import (
	"errors"
	"fmt"
	"io/fs"
	"os"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"

	"github.com/hostpath-csi/hostpath-csi/internal/linux/filesystem"
)

// disk is an open directory whose entries are to be limited.
type disk struct {
	dir  *os.File
	stat unix.Statfs_t
	kind Kind // empty on a filesystem that has no quotas
}

func openDisk(dir string) (disk, error) {
	file, err := os.OpenFile(dir, os.O_RDONLY|unix.O_DIRECTORY, 0)
	if err != nil {
		return disk{}, err
	}
	d := disk{dir: file}
	if err := unix.Fstatfs(d.fd(), &d.stat); err != nil {
		d.close()
		return disk{}, &fs.PathError{Op: "statfs", Path: dir, Err: err}
	}
	switch uint32(d.stat.Type) {
	case unix.BTRFS_SUPER_MAGIC:
		d.kind = Btrfs
	case unix.XFS_SUPER_MAGIC:
		d.kind = XFS
	case unix.EXT4_SUPER_MAGIC:
		d.kind = Ext4
	}
	return d, nil
}

func (d disk) fd() int { return int(d.dir.Fd()) }
func (d disk) close()  { _ = d.dir.Close() }

// check returns nil if limits are enforced here.
func (d disk) check() error {
	var err error
	switch d.kind {
	case Btrfs:
		err = d.checkQgroups()
	case XFS, Ext4:
		err = d.checkProjects()
	default:
		err = errors.New("only btrfs, XFS and ext4 have quotas for directories: add such a disk with --disk, or use plugin=image")
	}
	if errors.Is(err, fs.ErrPermission) {
		err = fmt.Errorf("%w: run the driver as root, and its container privileged", err)
	}
	if err != nil {
		return fmt.Errorf("%s cannot enforce a limit: %w", d.dir.Name(), err)
	}
	return nil
}

// onEntry gives do one of the directories in the disk's own.
func (d disk) onEntry(name string, do func(d disk, entry *os.File) error) error {
	entry, err := openIn(d.dir, name, unix.O_DIRECTORY)
	if err != nil {
		return err
	}
	defer func() { _ = entry.Close() }()
	return do(d, entry)
}

func (d disk) limit(name string, bytes int64, exact bool) error {
	return d.onEntry(name, func(d disk, entry *os.File) error {
		if d.kind == Btrfs {
			return d.limitSubvolume(entry, uint64(bytes), exact)
		}
		return d.limitProject(entry, uint64(bytes), exact)
	})
}

// device names the filesystem's block device, as the mount table has it.
func (d disk) device() (string, error) {
	var stat unix.Stat_t
	if err := unix.Fstat(d.fd(), &stat); err != nil {
		return "", err
	}
	mount, err := filesystem.FindMount(func(m *mountinfo.Info) bool { return unix.Mkdev(uint32(m.Major), uint32(m.Minor)) == stat.Dev })
	if err != nil || mount == nil {
		return "", errors.Join(fmt.Errorf("find the device of %s", d.dir.Name()), err)
	}
	return mount.Source, nil
}

// openIn opens an entry of dir, unless it is a link or has something mounted on it.
func openIn(dir *os.File, name string, flags uint64) (*os.File, error) {
	fd, err := unix.Openat2(int(dir.Fd()), name, &unix.OpenHow{
		Flags:   flags | unix.O_RDONLY | unix.O_NONBLOCK | unix.O_NOCTTY | unix.O_CLOEXEC,
		Resolve: unix.RESOLVE_NO_SYMLINKS | unix.RESOLVE_NO_XDEV,
	})
	if errors.Is(err, unix.EXDEV) {
		return nil, fmt.Errorf("something is mounted on it: unmount that first (%w)", err)
	} else if err != nil {
		return nil, err
	}
	return os.NewFile(uintptr(fd), name), nil
}
