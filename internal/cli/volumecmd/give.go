package volumecmd

import (
	"github.com/spf13/cobra"

	"github.com/hostpath-csi/hostpath-csi/internal/api/admin/adminpb"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/client"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/command"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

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
