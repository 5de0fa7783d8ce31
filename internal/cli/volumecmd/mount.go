package volumecmd

import (
	"fmt"
	"slices"
	"strings"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/moby/sys/mountinfo"
	"github.com/spf13/cobra"
	"golang.org/x/sys/unix"

	"github.com/hostpath-csi/hostpath-csi/internal/api/admin/adminpb"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/client"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/command"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/exit"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/homes"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/fspath"
)

// orchestratorPaths are parts of the targets that the kubelet and Nomad ask for.
var orchestratorPaths = []string{"/kubernetes.io~csi/", "/kubernetes.io/csi/", "/per-alloc/"}

func mountCommand() *cobra.Command {
	var readOnly, persist bool
	cmd := &cobra.Command{
		Use:   "mount VOLUME DIR",
		Short: "Mount a volume of this node",
		Long: `Mount a volume of this node on DIR, which must be empty or absent. For a raw block volume, DIR becomes
a device file. The driver makes the mount, so if it runs in a container, DIR is a path in there.
The mount outlives the driver, but not a reboot. With --persist, each start of the driver makes it again,
before its systemd unit is ready, until "volume unmount". One that fails then is the problem MountMissing,
and is tried again. A start never takes a volume back from another node. The bare DIR is made immutable,
so that nothing writes there while the volume is not mounted.

On a standby, the mount first has the primary hand the volume over, and the two swap roles. That fails if the
volume stays mounted there, or if the primary does not answer.`,
		Example: "  hostpath-csi volume mount notes /mnt/notes --persist\n  hostpath-csi volume mount notes /mnt/look --read-only",
	}
	cmd.Flags().BoolVar(&readOnly, "read-only", false, "refuse writes through this mount")
	cmd.Flags().BoolVar(&persist, "persist", false, "mount it again after each reboot")
	return command.WithDriver(cmd, func(cmd *cobra.Command, c *client.Client, args []string) error {
		volume, err := c.FindLocalVolume(cmd.Context(), args[0])
		if err != nil {
			return err
		}
		target := fspath.Resolve(args[1])
		if mountAt(volume.GetMounts(), target) == "" {
			if vacant, err := fspath.IsVacant(target); err != nil {
				return err
			} else if !vacant {
				return exit.Errorf(exit.Conflict, "%s is not empty, and a mount would hide what is there: choose an empty or new path", target)
			}
		}
		wasPersistent := isImmutable(target)
		if _, err := command.Call(cmd, "Mounting", c.Node.NodePublishVolume, &csi.NodePublishVolumeRequest{
			VolumeId:          volume.GetId(),
			TargetPath:        target,
			StagingTargetPath: target + ".stage", // CSI wants one, but this driver publishes without touching it.
			VolumeCapability:  capability(volume.GetBlock(), volume.GetFilesystem()),
			Readonly:          readOnly,
		}); err != nil {
			return err
		}
		// Whoever has not named the socket may not know of the driver's container, and would write beside the volume.
		if mounted, _ := mountinfo.Mounted(target); c.Discovered && !mounted {
			if _, err := c.Node.NodeUnpublishVolume(cmd.Context(), &csi.NodeUnpublishVolumeRequest{VolumeId: volume.GetId(), TargetPath: target}); err != nil {
				return err
			}
			return exit.Errorf(exit.Invalid, "the driver runs in a container, and its mount at %s cannot be seen from here: choose a path on one of its disks", target)
		}
		if persist {
			if _, err := c.Admin.Persist(cmd.Context(), &adminpb.PersistRequest{VolumeId: volume.GetId(), Target: target, ReadOnly: readOnly}); err != nil {
				return exit.Errorf(exit.Code(err), "volume %q is mounted at %s, but only until the next reboot: %s", volume.GetName(), target, exit.Message(err))
			}
		}
		switch {
		case persist || slices.Contains(volume.GetPersistentMounts(), target):
			return command.Say(cmd, "Mounted volume %q at %s, now and after each reboot.", volume.GetName(), target)
		case wasPersistent:
			return command.Say(cmd, "Mounted volume %q at %s, but only until the next reboot. An earlier mount there was persistent: to have that again, repeat this with --persist.", volume.GetName(), target)
		}
		return command.Say(cmd, "Mounted volume %q at %s.", volume.GetName(), target)
	})
}

// isImmutable reports whether a path has the flag that a persistent mount leaves on its bare mount point.
func isImmutable(path string) bool {
	var stat unix.Statx_t
	return unix.Statx(unix.AT_FDCWD, path, unix.AT_SYMLINK_NOFOLLOW, 0, &stat) == nil && stat.Attributes&unix.STATX_ATTR_IMMUTABLE != 0
}

// mountAt returns the driver's name for the one of some mounts that is at a real path, if there is one.
func mountAt(mounts []string, target string) string {
	for _, mount := range mounts {
		if fspath.Resolve(mount) == target {
			return mount
		}
	}
	return ""
}

func unmountCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "unmount VOLUME [DIR]",
		Aliases: []string{"umount"},
		Short:   "Unmount a volume of this node",
		Long: `Unmount a volume of this node. The directory stays; the device file of a raw block volume goes.
A persistent mount ends too, also if it is missing, and its directory refuses writes until "chattr -i DIR".
"volume revert" needs no unmount, and keeps a persistent mount.
DIR may be left out if the volume has just one mount, unless Nomad or Kubernetes made that.`,
		Example: "  hostpath-csi volume unmount notes\n  hostpath-csi volume unmount notes /mnt/look",
	}
	return command.WithDriver(cmd, func(cmd *cobra.Command, c *client.Client, args []string) error {
		volume, err := c.FindLocalVolume(cmd.Context(), args[0])
		if err != nil {
			return err
		}
		mounts := slices.Compact(slices.Sorted(slices.Values(slices.Concat(volume.GetMounts(), volume.GetPersistentMounts()))))
		if len(mounts) == 0 && !homes.IsFromPrimary(volume) {
			return command.Say(cmd, "Volume %q is not mounted on this node. Its primary is %s.", volume.GetName(), homes.Primary(volume))
		} else if len(mounts) == 0 {
			return command.Say(cmd, "Volume %q is not mounted.", volume.GetName())
		}
		target, err := chooseMount(volume, mounts, args[1:])
		if err != nil {
			return err
		}
		isMounted := slices.Contains(volume.GetMounts(), target)
		if !volume.GetBlock() || slices.Contains(volume.GetPersistentMounts(), target) {
			_, err = c.Admin.Unmount(cmd.Context(), &adminpb.UnmountRequest{VolumeId: volume.GetId(), Target: target})
		}
		if err == nil && volume.GetBlock() && isMounted {
			_, err = c.Node.NodeUnpublishVolume(cmd.Context(), &csi.NodeUnpublishVolumeRequest{VolumeId: volume.GetId(), TargetPath: target})
		}
		if err != nil {
			return err
		}
		done := fmt.Sprintf("Unmounted volume %q from %s.", volume.GetName(), target)
		if !isMounted {
			done = fmt.Sprintf("Volume %q will no longer be mounted at %s.", volume.GetName(), target)
		}
		if slices.Contains(volume.GetPersistentMounts(), target) {
			done += " The persistent mount has ended: to have it back after reboots, mount it with --persist."
			if isImmutable(target) {
				done += ` The bare mount point refuses writes, and cannot be removed, until you run "chattr -i" on it.`
			}
		}
		return command.Say(cmd, "%s", done)
	})
}

func chooseMount(volume *adminpb.Volume, mounts, given []string) (string, error) {
	listed := strings.Join(mounts, "\n")
	if len(given) > 0 {
		target := fspath.Resolve(given[0])
		if mount := mountAt(mounts, target); mount != "" {
			return mount, nil
		}
		return "", exit.Errorf(exit.NotFound, "volume %q is not mounted at %s, but at:\n%s", volume.GetName(), target, listed)
	}
	if len(mounts) > 1 {
		return "", exit.Errorf(exit.Conflict, "volume %q has several mounts; name one:\n%s", volume.GetName(), listed)
	}
	// The workload would keep its own copy of the mount, and the volume could then be deleted under it.
	if slices.ContainsFunc(orchestratorPaths, func(part string) bool { return strings.Contains(mounts[0], part) }) {
		return "", exit.Errorf(exit.Conflict, "volume %q is mounted for a workload: stop that instead, or if it is gone, name the mount:\n%s",
			volume.GetName(), listed)
	}
	return mounts[0], nil
}
