package cli

import (
	"context"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/spf13/cobra"

	"github.com/hostpath-csi/hostpath-csi/internal/api/admin/adminpb"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/display"
)

func volumeCommand() *cobra.Command {
	return group("volume", "Create, inspect, mount, move, back up and delete volumes",
		volumeCreateCommand(), volumeListCommand(), volumeInspectCommand(), volumeExpandCommand(),
		volumeMountCommand(), volumeUnmountCommand(), volumeDeleteCommand(),
		volumeModifyCommand(), volumeRevertCommand(), volumeUndeleteCommand(), volumePurgeCommand(), volumeAcceptCommand(), volumeForgetCommand(),
		volumeSyncCommand(), volumeStandbyCommand(), volumeMoveCommand(), volumePromoteCommand(),
		volumeExportCommand(), volumeImportCommand(), volumeManifestCommand(), volumeGiveCommand())
}

func volumeExpandCommand() *cobra.Command {
	var size display.Size
	cmd := &cobra.Command{
		Use:               "expand VOLUME",
		Short:             "Grow a volume, in use or not",
		Long:              "Grow a volume, in use or not. Volumes never shrink.\n\n" + display.SizeHelp,
		Example:           "  hostpath-csi volume expand notes --size 2GiB",
		ValidArgsFunction: completeInOrder(complete(volumeNames)),
	}
	cmd.Flags().Var(volumeSize{&size}, "size", "the new size (required)")
	_ = cmd.MarkFlagRequired("size")
	bindNode(cmd, lookOnNode)
	return withDriver(cmd, func(cmd *cobra.Command, c *client, args []string) error {
		volume, err := c.findVolume(cmd.Context(), query{match: args[0], status: true})
		if err != nil {
			return err
		}
		wanted := &csi.CapacityRange{RequiredBytes: int64(size)}
		grown, err := patiently(cmd, "Expanding", func(ctx context.Context) (*csi.ControllerExpandVolumeResponse, error) {
			return c.controller.ControllerExpandVolume(ctx, &csi.ControllerExpandVolumeRequest{VolumeId: volume.GetId(), CapacityRange: wanted})
		})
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
			return say(cmd, "Volume %q already has %s, and volumes never shrink.", volume.GetName(), now.Exact())
		}
		return say(cmd, "Volume %q now has %s.", volume.GetName(), now.Exact())
	})
}

// growMounted makes the users of an expanded volume see its new size.
func growMounted(cmd *cobra.Command, c *client, volume *adminpb.Volume, size *csi.CapacityRange) error {
	if len(volume.GetMounts()) == 0 {
		return nil // The next mount grows it.
	}
	key, err := c.localKey(cmd.Context())
	if err != nil {
		return err
	}
	if owner := primaryOf(volume); owner != key {
		remark(cmd, "Its users will see the new size once it is mounted anew, or once you run this command on node %s.", owner)
		return nil
	}
	_, err = c.node.NodeExpandVolume(cmd.Context(), &csi.NodeExpandVolumeRequest{
		VolumeId: volume.GetId(), VolumePath: volume.GetMounts()[0], CapacityRange: size,
	})
	return err
}

func volumeDeleteCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "delete VOLUME...",
		Short: "Delete volumes and their data",
		Long: `Delete volumes and their data, for good unless the driver runs with --keep-deleted. A volume in use is
refused, a registered directory is only forgotten, and snapshots stay, but for scheduled ones.
Delete a volume of Nomad or Kubernetes there, not here.

` + referenceHelp + ` Nothing is deleted unless every VOLUME is found.`,
		Example:           "  hostpath-csi volume delete notes\n  hostpath-csi volume delete notes --node db2",
		ValidArgsFunction: complete(volumeNames),
	}
	bindNode(cmd, lookOnNode)
	return withDriver(cmd, func(cmd *cobra.Command, c *client, args []string) error {
		volumes, err := findEach(cmd.Context(), c.findVolume, args)
		if err != nil {
			return err
		}
		for _, volume := range volumes {
			if _, err := patiently(cmd, "Deleting", func(ctx context.Context) (*csi.DeleteVolumeResponse, error) {
				return c.controller.DeleteVolume(ctx, &csi.DeleteVolumeRequest{VolumeId: volume.GetId()})
			}); err != nil {
				return err
			}
			if err := say(cmd, "Deleted volume %q (%s).", volume.GetName(), volume.GetId()); err != nil {
				return err
			}
			if kept, err := c.findVolume(cmd.Context(), query{match: volume.GetId(), deleted: true}); err == nil && !isFormer(kept) {
				remark(cmd, "It can be undeleted until %s.", localTime(fromUnix(kept.GetKeptUntil())))
			}
		}
		return nil
	})
}
