package filesystem

import (
	"cmp"
	"context"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"
	mount "k8s.io/mount-utils"
)

// Mount mounts a device's filesystem. It never formats one.
func (t Type) Mount(device, dir string, options []string) error {
	if t.Name == "ext4" {
		if err := undoGrowth(device); err != nil {
			return err
		}
	}
	// The zero Mounter doesn't wrap the command in systemd-run.
	err := new(mount.Mounter).MountSensitiveWithoutSystemd(device, dir, t.Name, t.mountOptions, options)
	if err != nil {
		_, output, _ := strings.Cut(err.Error(), "Output: ")
		return errors.New(oneLine(cmp.Or(output, err.Error())))
	}
	return nil
}

// MountReadOnly mounts the filesystem of a read-only device. That fails if its journal must be replayed.
// A frozen XFS has all of its changes in place, but still marks its log as in use, so wasFrozen has that ignored.
func (t Type) MountReadOnly(device, dir string, wasFrozen bool) error {
	if t.Name == "ext4" && isHalfGrown(device) {
		return errors.New("its growth was cut short")
	}
	options := slices.Clone(t.mountOptions)
	if t.Name == "xfs" && wasFrozen {
		options = append(options, "norecovery")
	}
	return os.NewSyscallError("mount", unix.Mount(device, dir, t.Name, unix.MS_RDONLY|unix.MS_NODEV, strings.Join(options, ",")))
}

// Remount asks a mounted filesystem to take more options. It may ignore some without a word.
func Remount(dir string, options []string) error {
	return run(context.Background(), "mount", "--no-mtab", "-o", "remount,"+strings.Join(options, ","), dir)
}

// Options returns the options in force on the filesystem at dir, with commas, as the kernel spells them.
func Options(dir string) string {
	m, _ := MountOf(dir)
	if m == nil {
		return ""
	}
	// The table leaves out ext4's defaults.
	return strings.Join(append(ext4Options(unix.Mkdev(uint32(m.Major), uint32(m.Minor))), m.VFSOptions), ",")
}

// IsWhole reports whether path shows the top of a filesystem, and not a bind of a directory in one.
func IsWhole(path string) bool {
	m, _ := MountOf(path)
	return m != nil && m.Root == "/" && m.Mountpoint == path
}

// MountUnder returns a mount point that lies inside a directory, or nothing.
func MountUnder(dir string) string {
	m, _ := FindMount(func(m *mountinfo.Info) bool { return strings.HasPrefix(m.Mountpoint, dir+"/") })
	if m == nil {
		return ""
	}
	return m.Mountpoint
}

// FindMount returns the first line of the mount table that matches, or nil.
func FindMount(matches func(*mountinfo.Info) bool) (*mountinfo.Info, error) {
	mounts, err := mountinfo.GetMounts(func(m *mountinfo.Info) (skip, stop bool) {
		found := matches(m)
		return !found, found
	})
	if len(mounts) == 0 {
		return nil, err
	}
	return mounts[0], err
}

// MountOf returns the mount that holds a path, or nil if that cannot be told. The kernel names it, since comparing paths
// goes wrong with links and with mounts that others cover.
func MountOf(path string) (*mountinfo.Info, error) {
	var stat unix.Statx_t
	if err := unix.Statx(unix.AT_FDCWD, path, 0, unix.STATX_MNT_ID, &stat); err != nil {
		return nil, err
	}
	if stat.Mask&unix.STATX_MNT_ID == 0 {
		return nil, errors.New("this kernel can't name it: use Linux 5.12 or later")
	}
	return FindMount(func(m *mountinfo.Info) bool { return uint64(m.ID) == stat.Mnt_id })
}

// ext4Options returns all options of the ext4 on a device, and none for another type.
func ext4Options(device uint64) []string {
	name, err := DeviceName(device)
	if err != nil {
		return nil
	}
	options, _ := os.ReadFile(filepath.Join("/proc/fs/ext4", name, "options"))
	return strings.Fields(string(options))
}

// Propagates reports whether a mount made under path would appear in other namespaces too.
func Propagates(path string) bool {
	m, _ := MountOf(path)
	return m != nil && strings.Contains(m.Optional, "shared:")
}
