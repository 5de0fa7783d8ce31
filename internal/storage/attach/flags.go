package attach

import (
	"os"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/hostpath-csi/hostpath-csi/internal/linux/filesystem"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/mountflags"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

// parseFlags returns a target's flags together with the driver's own.
func parseFlags(s volume.Storage, target volume.Target) (mountflags.Flags, error) {
	flags, err := mountflags.Parse(target.Flags, s.Filesystem)
	if err != nil {
		return flags, volume.ErrInvalid.Errorf("%w", err)
	}
	defaults := mountflags.NoDevices
	if s.Raw() {
		defaults = mountflags.Devices
	}
	flags.Attributes = defaults.Then(flags.Attributes)
	if target.ReadOnly {
		flags.Attributes = flags.Attributes.Then(mountflags.ReadOnly)
	}
	return flags, nil
}

// setAttributes changes a mount that is not yet attached, so that it is born so in every namespace: a remount
// would not reach the host's. It also cuts the mount off from its source's propagation.
func setAttributes(tree *os.File, a mountflags.Attributes) error {
	return unix.MountSetattr(int(tree.Fd()), "", unix.AT_EMPTY_PATH, &unix.MountAttr{Attr_set: a.Set, Attr_clr: a.Clear, Propagation: unix.MS_PRIVATE})
}

// resetAttributes clears, on a clone of one target's mount, the flags that were requested for that target.
var resetAttributes = mountflags.Attributes{Clear: unix.MOUNT_ATTR_RDONLY | unix.MOUNT_ATTR_NODEV | unix.MOUNT_ATTR_NOSUID | unix.MOUNT_ATTR_NOEXEC |
	unix.MOUNT_ATTR_NODIRATIME | unix.MOUNT_ATTR__ATIME}

// applyOptions sees to it that a filesystem which is mounted already has the options, since the kernel ignores
// those of any mount but the first. The volume's lock is held.
func (a *Attacher) applyOptions(s volume.Storage, options []string) error {
	if s.Image && !s.Thin {
		// A thick image's device takes no discards, so the kernel drops this option.
		options = slices.DeleteFunc(slices.Clone(options), func(option string) bool { return option == "discard" })
	}
	if len(options) == 0 {
		return nil
	}
	targets := a.table.live(s.ID)
	if slices.ContainsFunc(targets, func(n *mountEntry) bool { return n.hasOptions(options) }) {
		return nil
	}
	// A mount that the driver has just taken off may linger for a moment.
	mounted := true
	if len(targets) == 0 {
		retry(func() bool {
			mounted = isMounted(s)
			return !mounted
		})
	}
	if !mounted {
		return nil
	}
	tree, err := a.openRoot(s, false, nil)
	if err != nil {
		return err
	}
	return a.private.visit(tree, func(dir string) error {
		missing := mountflags.Missing(options, filesystem.Options(dir))
		// A workload keeps the options that it has.
		if len(missing) > 0 && len(targets) == 0 && filesystem.Remount(dir, options) == nil {
			missing = mountflags.Missing(options, filesystem.Options(dir))
		}
		if len(missing) == 0 {
			return nil
		}
		user := "by an export or a copy, or in another namespace: try again when that has ended"
		if len(targets) > 0 {
			user = "at " + targets[0].Target + ": give every mount the same flags, or unmount that first"
		}
		return volume.ErrPrecondition.Errorf("the mount flags %s cannot be applied, since its filesystem is mounted without them %s", strings.Join(missing, ", "), user)
	})
}
