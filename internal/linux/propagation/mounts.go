package propagation

import (
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"
)

// mountHolding finds the mount that dir is on, or would be on once it is made. The kernel names it,
// since comparing paths goes wrong with links and with mounts that others cover.
func mountHolding(dir string) (*mountinfo.Info, error) {
	var stat unix.Statx_t
	for path := dir; ; path = filepath.Dir(path) {
		err := unix.Statx(unix.AT_FDCWD, path, 0, unix.STATX_MNT_ID, &stat)
		if err == nil {
			break
		}
		if !errors.Is(err, unix.ENOENT) || path == filepath.Dir(path) {
			return nil, fmt.Errorf("find the mount of %q: %w", dir, err)
		}
	}
	if stat.Mask&unix.STATX_MNT_ID == 0 {
		return nil, fmt.Errorf("this kernel can't name the mount of %q: use Linux 5.12 or later", dir)
	}
	mounts, err := mountinfo.GetMounts(func(mount *mountinfo.Info) (skip, stop bool) {
		found := uint64(mount.ID) == stat.Mnt_id
		return !found, found
	})
	if err != nil {
		return nil, fmt.Errorf("read the mount table: %w", err)
	}
	if len(mounts) == 0 {
		// The table leaves out a mount that begins above the process's root, as in a plain chroot.
		return &mountinfo.Info{Mountpoint: "/"}, nil
	}
	return mounts[0], nil
}

func isShared(mount *mountinfo.Info) bool {
	return slices.ContainsFunc(strings.Fields(mount.Optional), func(field string) bool {
		return strings.HasPrefix(field, "shared:")
	})
}
