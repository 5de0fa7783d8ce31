package volumecmd

import (
	"slices"
	"strconv"

	"github.com/spf13/cobra"

	"github.com/hostpath-csi/hostpath-csi/internal/api/admin/adminpb"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/client"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/command"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/display"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/homes"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/view"
)

func listCommand() *cobra.Command {
	var deleted bool
	cmd := &cobra.Command{
		Use:   "list",
		Short: "List the volumes of all nodes, with usage and health",
		Long: `List the volumes of all nodes, with usage and health. The usage of a plain directory is counted in
the background, so it may lag. If a node is silent or missing, the rest is listed and the exit code is 5.

HOMES is shown once a volume has standbys or has moved. It names the primary, and then each other home with the
age of its copy. While a primary is silent, a standby answers for the volume, and knows no usage or mounts.`,
		Example: "  hostpath-csi volume list\n  hostpath-csi volume list --node db2 --json\n  hostpath-csi volume list --deleted",
	}
	command.BindJSON(cmd)
	cmd.Flags().BoolVar(&deleted, "deleted", false, "list the volumes that can be undeleted instead")
	command.BindNode(cmd, "list only what has a home on this `NODE`")
	return command.WithDriver(cmd, func(cmd *cobra.Command, c *client.Client, _ []string) error {
		volumes, silence := c.GatherVolumes(cmd.Context(), client.Query{Status: !deleted, Deleted: deleted})
		if silence != nil && len(volumes) == 0 {
			return silence
		}
		slices.SortFunc(volumes, client.ByName)
		views := make([]view.Volume, len(volumes))
		rows := [][]string{{"NAME", "CLAIM", "PLUGIN", "SIZE", "USED", "MOUNTS", "HEALTH", "HOMES", "ID", "NOTE"}}
		if deleted {
			rows[0][4], rows[0][5] = "DELETED", "KEPT UNTIL"
		}
		for i, volume := range volumes {
			v := view.VolumeOf(volume)
			views[i] = v
			row := []string{v.Name, v.Claim, v.Plugin, v.Size(), v.Used(), strconv.Itoa(len(v.Mounts)), v.Health(), view.BriefHomes(v.Homes), v.ID, v.Remnant}
			if deleted {
				row[4], row[5] = view.LocalTime(v.Deleted), view.LocalTime(v.KeptUntil)
			} else if !homes.IsFromPrimary(volume) && len(v.Mounts) == 0 {
				row[5] = "" // A standby does not know whether the volume is mounted.
			}
			rows = append(rows, row)
		}
		rows = display.WithoutEmptyColumn(rows, "NOTE")
		if !slices.ContainsFunc(views, func(v view.Volume) bool { return !v.IsOnlyOnOrigin() }) {
			rows = display.WithoutColumn(rows, "HOMES")
		}
		if err := command.Table(cmd, views, display.WithoutEmptyColumn(rows, "CLAIM")); err != nil {
			return err
		}
		return silence
	})
}

func inspectCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "inspect VOLUME",
		Short:   "Show a volume, its homes, where it is mounted and what is wrong with it",
		Long:    "Show a volume, its homes with the age of each copy, where it is mounted and what is wrong with it.\n\n" + command.ReferenceHelp,
		Example: "  hostpath-csi volume inspect notes\n  hostpath-csi volume inspect notes --json | jq -r .id",
	}
	command.BindJSON(cmd)
	return withVolume(cmd, client.Query{Status: true}, func(cmd *cobra.Command, _ *client.Client, volume *adminpb.Volume, _ []string) error {
		shown := view.VolumeOf(volume)
		return command.Table(cmd, shown, shown.Details())
	})
}
