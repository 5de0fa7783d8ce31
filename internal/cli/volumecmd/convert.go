package volumecmd

import (
	"github.com/spf13/cobra"

	"github.com/hostpath-csi/hostpath-csi/internal/api/admin/adminpb"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/client"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/command"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/display"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

func convertCommand() *cobra.Command {
	var size display.Size
	req := new(adminpb.ConvertRequest)
	cmd := &cobra.Command{
		Use:   "convert VOLUME",
		Short: "Turn a directory volume into an image",
		Long: `Turn a volume of the plugin mkdir or quota into an image, which can have standbys and snapshots while it is
written. It keeps its ID, name and claim, and the record in Nomad or Kubernetes needs no change.

Its files are copied while it is in use, so its disk needs room for the image beside them. The conversion ends only
while the volume is not mounted, and says when it waits for that: stop the workload then, or later. An interruption leaves
the volume as it was. Earlier snapshots and backups restore into new volumes, but cannot be reverted to.

` + display.SizeHelp,
		Example: "  hostpath-csi volume convert notes --plugin image\n  hostpath-csi volume convert pgdata --plugin image --size 20GiB --filesystem xfs",
	}
	cmd.Flags().StringVar(&req.Plugin, "plugin", volume.DefaultImagePlugin, "the `PLUGIN` to convert it to")
	cmd.Flags().Var(&size, "size", "the image's size (default: the volume's)")
	cmd.Flags().StringVar(&req.Filesystem, "filesystem", "", "the image's filesystem `TYPE`, ext4 or xfs (default: ext4)")
	return withVolume(cmd, client.Query{Certain: true}, func(cmd *cobra.Command, c *client.Client, found *adminpb.Volume, args []string) error {
		req.VolumeId, req.Bytes = found.GetId(), int64(size)
		last, err := command.Follow(cmd, c.Admin.Convert, req, command.Forever)
		if err != nil {
			return err
		}
		if found.GetPlugin() == req.GetPlugin() {
			return command.Say(cmd, "Volume %q is an image already.", args[0])
		}
		command.Remark(cmd, "Its earlier snapshots and backups still give files and new volumes, but no revert. If deleted volumes are kept, its old directory is among them.")
		return command.Say(cmd, "Volume %q is now an image of %s.", args[0], volume.Human(last.GetVolume().GetBytes()))
	})
}

func renameCommand() *cobra.Command {
	req := new(adminpb.RenameRequest)
	cmd := &cobra.Command{
		Use:   "rename VOLUME NAME",
		Short: "Give a volume another name",
		Long: `Give a volume another name, in use or not. It keeps its ID, and an executable plugin goes on getting the name
that it was made with. The old name is free at once, so a create that is repeated under it makes a new, empty volume.
For that reason a volume of Nomad or Kubernetes needs --force.`,
		Example: "  hostpath-csi volume rename notes-restored notes",
	}
	cmd.Flags().BoolVar(&req.Force, "force", false, "rename it even if an orchestrator knows it by its name")
	return withVolume(cmd, client.Query{Certain: true}, func(cmd *cobra.Command, c *client.Client, found *adminpb.Volume, args []string) error {
		req.VolumeId, req.Name = found.GetId(), args[1]
		if found.GetName() != req.GetName() { // The driver knows only the names on its own node.
			if err := c.Unscoped().CheckNameIsFree(cmd.Context(), req.GetName(), "two cannot share a name: choose another"); err != nil {
				return err
			}
		}
		if _, err := c.Admin.Rename(cmd.Context(), req); err != nil {
			return err
		}
		return command.Say(cmd, "Volume %q is now named %q.", found.GetName(), req.GetName())
	})
}
