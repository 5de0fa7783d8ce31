package snapshotcmd

import (
	"github.com/spf13/cobra"

	"github.com/hostpath-csi/hostpath-csi/internal/api/admin/adminpb"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/client"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/command"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/complete"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/view"
)

func undeleteCommand() *cobra.Command {
	var name string
	cmd := &cobra.Command{
		Use:   "undelete SNAPSHOT",
		Short: "Bring back a snapshot that was deleted through Nomad",
		Long: `Bring back a snapshot that "snapshot list --deleted" shows, with its ID. Nomad lets any namespace delete
any snapshot, so the driver keeps those for 72 hours, or for --keep-deleted if that is longer.`,
		Example:           "  hostpath-csi snapshot undelete notes-monday\n  hostpath-csi snapshot undelete notes-monday --as notes-old",
		ValidArgsFunction: complete.InOrder(complete.DeletedSnapshots),
	}
	cmd.Flags().StringVar(&name, "as", "", "give it this `NAME`, as when another snapshot has its own by now")
	command.BindJSON(cmd)
	command.BindNode(cmd, command.LookOnNode)
	return command.WithDriver(cmd, func(cmd *cobra.Command, c *client.Client, args []string) error {
		if cmd.Flags().Changed("as") {
			if err := client.CheckName(name); err != nil {
				return err
			}
		}
		deleted, err := c.FindSnapshot(cmd.Context(), client.Query{Match: args[0], Deleted: true})
		if err != nil {
			return err
		}
		back, err := c.Admin.UndeleteSnapshot(cmd.Context(), &adminpb.UndeleteSnapshotRequest{SnapshotId: deleted.GetId(), Name: name})
		if err != nil {
			return err
		}
		return command.Line(cmd, view.SnapshotOf(back), "Snapshot %q is back: %s.", back.GetName(), back.GetId())
	})
}

func purgeCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:               "purge SNAPSHOT...",
		Short:             "Remove deleted snapshots for good",
		Long:              "Remove snapshots that \"snapshot list --deleted\" shows, for good. Nothing is purged unless every SNAPSHOT is found.",
		Example:           "  hostpath-csi snapshot purge notes-monday",
		ValidArgsFunction: complete.DeletedSnapshots,
	}
	command.BindNode(cmd, command.LookOnNode)
	return command.WithDriver(cmd, func(cmd *cobra.Command, c *client.Client, args []string) error {
		return client.ForEach(cmd.Context(), c.FindSnapshot, client.Query{Deleted: true}, args, func(snapshot *adminpb.Snapshot) error {
			if _, err := command.Call(cmd, "Purging", c.Admin.PurgeSnapshot, &adminpb.PurgeSnapshotRequest{SnapshotId: snapshot.GetId()}); err != nil {
				return err
			}
			return command.Say(cmd, "Purged snapshot %q (%s).", snapshot.GetName(), snapshot.GetId())
		})
	})
}
