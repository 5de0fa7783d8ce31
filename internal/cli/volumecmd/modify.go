package volumecmd

import (
	"github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/spf13/cobra"

	"github.com/hostpath-csi/hostpath-csi/internal/api/admin/adminpb"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/client"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/command"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/display"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/homes"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

func modifyCommand() *cobra.Command {
	var params []string
	cmd := &cobra.Command{
		Use:   "modify VOLUME",
		Short: "Change a volume's schedules, standbys, failover or growth",
		Long: `Change a volume's mutable parameters, in use or not. For the volume of an executable plugin, write
hostpath.csi.local/ before the name. The value initial goes back to what the volume was made with.

Parameters:
  snapshot-schedule  PERIOD=COUNT,... takes a snapshot in each period and keeps that many, and none takes
                     no more. A period is hourly, daily, weekly, monthly or a duration such as 15m.
  backup-schedule    The same for backups.
  backup-verify-interval
                     How often the newest backup is restored as a trial: 30d unless it is set, or none.
  standbys           How many other nodes keep a copy: 0 to 2. To choose the node, use "volume standby".
  sync-interval      How often standbys get the changes: 1s or more.
  verify-interval    How often all copies are compared, as by "volume verify": 7d unless it is set, or none.
  failover           manual, or auto to have a standby promoted when the primary is lost.
  grow-to            The size up to which it grows by a quarter whenever it is over 85% full, or none.
  standby-nodes      The nodes that new standbys are chosen from, with commas.`,
		Example: "  hostpath-csi volume modify pgdata --param snapshot-schedule=15m=4,daily=7\n  hostpath-csi volume modify pgdata --param snapshot-schedule=none\n" +
			"  hostpath-csi volume modify pgdata --param sync-interval=10s --param failover=auto",
	}
	cmd.Flags().StringArrayVar(&params, "param", nil, "a parameter to change, as `KEY=VALUE`; repeatable (required)")
	_ = cmd.MarkFlagRequired("param")
	command.BindNode(cmd, command.LookOnNode)
	return command.WithDriver(cmd, func(cmd *cobra.Command, c *client.Client, args []string) error {
		mutable, err := command.ParseParameters(params)
		if err != nil {
			return err
		}
		volume, err := c.FindVolume(cmd.Context(), client.Query{Match: args[0], Certain: true})
		if err != nil {
			return err
		}
		if _, err := c.Controller.ControllerModifyVolume(cmd.Context(), &csi.ControllerModifyVolumeRequest{VolumeId: volume.GetId(), MutableParameters: mutable}); err != nil {
			return err
		}
		if schedule := mutable["snapshot-schedule"]; volume.GetPlugin() == "mkdir" && schedule != "" && schedule != "none" {
			command.Remark(cmd, "A directory's snapshots fail while it is written. \"hostpath-csi volume convert %s\" makes it an image, whose snapshots do not.", args[0])
		}
		return command.Say(cmd, "Modified volume %q.", volume.GetName())
	})
}

func giveCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "give VOLUME NAMESPACE",
		Short: "Give a volume to another Nomad namespace, or share it with all",
		Long: `Give a volume, with its snapshots on its primary, to another Nomad namespace. Only the jobs of a volume's
owner can mount it, and a clone or a restore has the owner of its source. The NAMESPACE * lets all
namespaces mount it. Stop the old owner's jobs first. Nomad's registrations are not changed.`,
		Example: "  hostpath-csi volume give shop/orders-copy analytics\n  hostpath-csi volume give common '*'",
	}
	return withVolume(cmd, client.Query{Certain: true}, func(cmd *cobra.Command, c *client.Client, found *adminpb.Volume, args []string) error {
		if _, err := c.Admin.Give(cmd.Context(), &adminpb.GiveRequest{VolumeId: found.GetId(), Owner: args[1]}); err != nil {
			return err
		}
		if args[1] == volume.Everyone {
			return command.Say(cmd, "All namespaces may now mount volume %q.", found.GetName())
		}
		return command.Say(cmd, "Volume %q now belongs to the namespace %s.", found.GetName(), args[1])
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
