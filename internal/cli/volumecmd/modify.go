package volumecmd

import (
	"github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/spf13/cobra"

	"github.com/hostpath-csi/hostpath-csi/internal/cli/client"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/command"
)

func modifyCommand() *cobra.Command {
	var params []string
	cmd := &cobra.Command{
		Use:   "modify VOLUME",
		Short: "Change a volume's snapshot schedule, sync interval or failover",
		Long: `Change a volume's mutable parameters, in use or not. For the volume of an executable plugin, write
hostpath.csi.local/ before the name. The number of standbys is changed by "volume standby".

Parameters:
  snapshot-schedule  PERIOD=COUNT,... takes a snapshot in each period and keeps that many, and none takes
                     no more. A period is hourly, daily, weekly, monthly or a duration such as 15m.
  backup-schedule    The same for backups.
  backup-verify-interval
                     How often the newest backup is restored as a trial: 30d unless it is set, or none.
  sync-interval      How often standbys get the changes: 1s or more.
  failover           manual, or auto for a mount on a standby to promote it when the primary is lost.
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
		return command.Say(cmd, "Modified volume %q.", volume.GetName())
	})
}
