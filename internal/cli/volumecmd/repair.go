package volumecmd

import (
	"github.com/spf13/cobra"

	"github.com/hostpath-csi/hostpath-csi/internal/api/admin/adminpb"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/client"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/command"
)

func acceptCommand() *cobra.Command {
	var block bool
	cmd := &cobra.Command{
		Use:   "accept VOLUME",
		Short: "Use a volume whose data the driver cannot vouch for",
		Long: `A volume is held back with the problem DataReplaced if its plugin answers with another directory than
before, as when its disk is missing and it makes an empty one. It is held back as Unconfirmed if a recovery
found no evidence that it is whole. Look into the path that "volume inspect" shows. If that is the data you
want, as after restoring it from a backup, accept it.`,
		Example: "  hostpath-csi volume accept notes",
	}
	cmd.Flags().BoolVar(&block, "block", false, "an Unconfirmed image is raw block, though a workload has made a filesystem in it")
	return withVolume(cmd, client.Query{Certain: true}, func(cmd *cobra.Command, c *client.Client, volume *adminpb.Volume, _ []string) error {
		if _, err := c.Admin.Accept(cmd.Context(), &adminpb.AcceptRequest{VolumeId: volume.GetId(), Block: block}); err != nil {
			return err
		}
		return command.Say(cmd, "Accepted the present data of volume %q.", volume.GetName())
	})
}

func forgetCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "forget VOLUME",
		Short: "Drop the record of a plugin's volume, and keep its storage",
		Long: `Drop the record of an executable plugin's volume without running the plugin's delete, as when a delete is
refused because other data has taken the volume's place. The storage is then yours to remove. VOLUME may
also be the ID of a failed create that "doctor" lists as a leftover.`,
		Example: "  hostpath-csi volume forget notes",
	}
	command.BindNode(cmd, command.LookOnNode)
	return command.WithDriver(cmd, func(cmd *cobra.Command, c *client.Client, args []string) error {
		id := args[0]
		// A leftover is in no list, so an ID is not looked up.
		if _, isID := client.NodeOfID(id); !isID {
			volume, err := c.FindVolume(cmd.Context(), client.Query{Match: id, Certain: true})
			if err != nil {
				return err
			}
			id = volume.GetId()
		}
		if _, err := c.Admin.Forget(cmd.Context(), &adminpb.ForgetRequest{VolumeId: id}); err != nil {
			return err
		}
		return command.Say(cmd, "Forgot %s, and left its storage alone.", id)
	})
}
