package volumecmd

import (
	"fmt"

	"github.com/spf13/cobra"

	"github.com/hostpath-csi/hostpath-csi/internal/api/admin/adminpb"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/archive"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/client"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/command"
)

func exportCommand() *cobra.Command {
	var out archive.ExportFlags
	var fuzzy bool
	cmd := &cobra.Command{
		Use:   "export VOLUME [FILE]",
		Short: "Write a volume's files as a tar archive",
		Long: `Write a volume's files as a tar archive, with owners, modes, times, links, holes and extended
attributes. A raw block volume gives an archive of one image. Unless the volume can be snapshotted while
in use, the export fails if the data changes meanwhile: then stop the workload.

` + archive.ExportHelp,
		Example: "  hostpath-csi volume export notes notes.tar.zst\n  hostpath-csi volume export notes | ssh backup 'cat >notes.tar'",
	}
	out.Bind(cmd)
	cmd.Flags().BoolVar(&fuzzy, "fuzzy", false, "go on although files change; the archive may then be inconsistent")
	return command.WithDriver(cmd, func(cmd *cobra.Command, c *client.Client, args []string) error {
		if err := out.Choose(args); err != nil {
			return err
		}
		volume, err := c.FindVolume(cmd.Context(), client.Query{Match: args[0]})
		if err != nil {
			return err
		}
		return out.Download(cmd, "Exporting", fmt.Sprintf("Exported volume %q", volume.GetName()), func() (archive.Stream, error) {
			return c.Admin.Export(cmd.Context(), &adminpb.ExportRequest{VolumeId: volume.GetId(), Fuzzy: fuzzy})
		})
	})
}
