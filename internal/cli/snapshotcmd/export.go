package snapshotcmd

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
	cmd := &cobra.Command{
		Use:     "export SNAPSHOT [FILE]",
		Short:   "Write a snapshot's files as a tar archive",
		Long:    "Write a snapshot's files as a tar archive, which \"volume import\" takes.\n\n" + archive.ExportHelp,
		Example: "  hostpath-csi snapshot export notes-monday notes-monday.tar.gz",
	}
	out.Bind(cmd)
	return command.WithDriver(cmd, func(cmd *cobra.Command, c *client.Client, args []string) error {
		if err := out.Choose(args); err != nil {
			return err
		}
		snapshot, err := c.FindSnapshot(cmd.Context(), client.Query{Match: args[0]})
		if err != nil {
			return err
		}
		return out.Download(cmd, "Exporting", fmt.Sprintf("Exported snapshot %q", snapshot.GetName()), func() (archive.Stream, error) {
			return c.Admin.ExportSnapshot(cmd.Context(), &adminpb.ExportSnapshotRequest{SnapshotId: snapshot.GetId()})
		})
	})
}
