// Package volumecmd holds the commands under "hostpath-csi volume".
package volumecmd

import (
	"github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/spf13/cobra"

	"github.com/hostpath-csi/hostpath-csi/internal/api/admin/adminpb"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/client"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/command"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/display"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/homes"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/view"
)

// Command returns "hostpath-csi volume".
func Command() *cobra.Command {
	return command.Group("volume", "Create, inspect, mount, move, back up and delete volumes",
		createCommand(), listCommand(), inspectCommand(), expandCommand(),
		mountCommand(), unmountCommand(), deleteCommand(),
		modifyCommand(), revertCommand(), undeleteCommand(), purgeCommand(), acceptCommand(), forgetCommand(),
		syncCommand(), standbyCommand(), moveCommand(), promoteCommand(),
		exportCommand(), importCommand(), manifestCommand(), giveCommand())
}

// withVolume makes a command look up the volume that is its first argument, and then run.
func withVolume(cmd *cobra.Command, q client.Query, run func(*cobra.Command, *client.Client, *adminpb.Volume, []string) error) *cobra.Command {
	command.BindNode(cmd, command.LookOnNode)
	return command.WithDriver(cmd, func(cmd *cobra.Command, c *client.Client, args []string) error {
		q.Match = args[0]
		volume, err := c.FindVolume(cmd.Context(), q)
		if err != nil {
			return err
		}
		return run(cmd, c, volume, args)
	})
}

func expandCommand() *cobra.Command {
	var size display.Size
	cmd := &cobra.Command{
		Use:     "expand VOLUME",
		Short:   "Grow a volume, in use or not",
		Long:    "Grow a volume, in use or not. Volumes never shrink.\n\n" + display.SizeHelp,
		Example: "  hostpath-csi volume expand notes --size 2GiB",
	}
	cmd.Flags().Var(&size, "size", "the new size (required)")
	_ = cmd.MarkFlagRequired("size")
	return withVolume(cmd, client.Query{Status: true}, func(cmd *cobra.Command, c *client.Client, volume *adminpb.Volume, _ []string) error {
		wanted := &csi.CapacityRange{RequiredBytes: int64(size)}
		grown, err := command.Call(cmd, "Expanding", c.Controller.ControllerExpandVolume, &csi.ControllerExpandVolumeRequest{VolumeId: volume.GetId(), CapacityRange: wanted})
		if err != nil {
			return err
		}
		if grown.GetNodeExpansionRequired() {
			if err := growMounted(cmd, c, volume, wanted); err != nil {
				return err
			}
		}
		now := display.Size(grown.GetCapacityBytes())
		if int64(size) <= volume.GetBytes() {
			return command.Say(cmd, "Volume %q already has %s, and volumes never shrink.", volume.GetName(), now.Exact())
		}
		return command.Say(cmd, "Volume %q now has %s.", volume.GetName(), now.Exact())
	})
}

// growMounted makes the users of an expanded volume see its new size.
func growMounted(cmd *cobra.Command, c *client.Client, volume *adminpb.Volume, size *csi.CapacityRange) error {
	if len(volume.GetMounts()) == 0 {
		return nil // The next mount grows it.
	}
	key, err := c.LocalKey(cmd.Context())
	if err != nil {
		return err
	}
	if owner := homes.Primary(volume); owner != key {
		command.Remark(cmd, "Its users will see the new size once it is mounted anew, or once you run this command on node %s.", owner)
		return nil
	}
	_, err = c.Node.NodeExpandVolume(cmd.Context(), &csi.NodeExpandVolumeRequest{
		VolumeId: volume.GetId(), VolumePath: volume.GetMounts()[0], CapacityRange: size,
	})
	return err
}

func deleteCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "delete VOLUME...",
		Short: "Delete volumes and their data",
		Long: `Delete volumes and their data, for good unless the driver runs with --keep-deleted. A volume in use is
refused, a registered directory is only forgotten, and snapshots stay, but for scheduled ones.
Delete a volume of Nomad or Kubernetes there, not here.

` + command.ReferenceHelp + ` Nothing is deleted unless every VOLUME is found.`,
		Example: "  hostpath-csi volume delete notes\n  hostpath-csi volume delete notes --node db2",
	}
	command.BindNode(cmd, command.LookOnNode)
	return command.WithDriver(cmd, func(cmd *cobra.Command, c *client.Client, args []string) error {
		return client.ForEach(cmd.Context(), c.FindVolume, client.Query{}, args, func(volume *adminpb.Volume) error {
			if _, err := command.Call(cmd, "Deleting", c.Controller.DeleteVolume, &csi.DeleteVolumeRequest{VolumeId: volume.GetId()}); err != nil {
				return err
			}
			if err := command.Say(cmd, "Deleted volume %q (%s).", volume.GetName(), volume.GetId()); err != nil {
				return err
			}
			if kept, err := c.FindVolume(cmd.Context(), client.Query{Match: volume.GetId(), Deleted: true}); err == nil && !homes.IsFormer(kept) {
				command.Remark(cmd, "It can be undeleted until %s.", view.LocalTime(view.FromUnix(kept.GetKeptUntil())))
			}
			return nil
		})
	})
}
