package cli

import (
	"github.com/spf13/cobra"

	"github.com/hostpath-csi/hostpath-csi/internal/api/admin/adminpb"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

func volumeGiveCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "give VOLUME NAMESPACE",
		Short: "Give a volume to another Nomad namespace, or share it with all",
		Long: `Give a volume, with its snapshots on its primary, to another Nomad namespace. Only the jobs of a volume's
owner can mount it, and a clone or a restore has the owner of its source. The NAMESPACE * lets all
namespaces mount it. Stop the old owner's jobs first. Nomad's registrations are not changed.`,
		Example:           "  hostpath-csi volume give shop/orders-copy analytics\n  hostpath-csi volume give common '*'",
		ValidArgsFunction: completeInOrder(complete(volumeNames)),
	}
	bindNode(cmd, lookOnNode)
	return withDriver(cmd, func(cmd *cobra.Command, c *client, args []string) error {
		found, err := c.findVolume(cmd.Context(), query{match: args[0], certain: true})
		if err != nil {
			return err
		}
		if _, err := c.admin.Give(cmd.Context(), &adminpb.GiveRequest{VolumeId: found.GetId(), Owner: args[1]}); err != nil {
			return needsUpgrade(err, "give a volume away")
		}
		if args[1] == volume.Everyone {
			return say(cmd, "All namespaces may now mount volume %q.", found.GetName())
		}
		return say(cmd, "Volume %q now belongs to the namespace %s.", found.GetName(), args[1])
	})
}
