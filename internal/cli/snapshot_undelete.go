package cli

import (
	"context"

	"github.com/spf13/cobra"

	"github.com/hostpath-csi/hostpath-csi/internal/api/admin/adminpb"
)

func (c *client) findDeletedSnapshot(ctx context.Context, q query) (*adminpb.Snapshot, error) {
	q.deleted = true
	found, err := matches(ctx, c, c.snapshotsOn, q)
	if err != nil {
		return nil, err
	}
	return only(c, "deleted snapshot", q.match, found)
}

func deletedSnapshotNames(ctx context.Context, c *client) []string {
	snapshots, _ := gather(ctx, c, c.snapshotsOn, query{deleted: true})
	return references(snapshots)
}

func snapshotUndeleteCommand() *cobra.Command {
	var json jsonFlag
	var name string
	cmd := &cobra.Command{
		Use:   "undelete SNAPSHOT",
		Short: "Bring back a snapshot that was deleted through Nomad",
		Long: `Bring back a snapshot that "snapshot list --deleted" shows, with its ID. Nomad lets any namespace delete
any snapshot, so the driver keeps those for 72 hours, or for --keep-deleted if that is longer.`,
		Example:           "  hostpath-csi snapshot undelete notes-monday\n  hostpath-csi snapshot undelete notes-monday --as notes-old",
		ValidArgsFunction: completeInOrder(complete(deletedSnapshotNames)),
	}
	cmd.Flags().StringVar(&name, "as", "", "give it this `NAME`, as when another snapshot has its own by now")
	json.bind(cmd)
	bindNode(cmd, lookOnNode)
	return withDriver(cmd, func(cmd *cobra.Command, c *client, args []string) error {
		if cmd.Flags().Changed("as") {
			if err := checkName(name); err != nil {
				return err
			}
		}
		deleted, err := c.findDeletedSnapshot(cmd.Context(), query{match: args[0]})
		if err != nil {
			return err
		}
		back, err := c.admin.UndeleteSnapshot(cmd.Context(), &adminpb.UndeleteSnapshotRequest{SnapshotId: deleted.GetId(), Name: name})
		if err != nil {
			return err
		}
		return json.line(cmd, viewSnapshot(back), "Snapshot %q is back: %s.", back.GetName(), back.GetId())
	})
}

func snapshotPurgeCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:               "purge SNAPSHOT...",
		Short:             "Remove deleted snapshots for good",
		Long:              "Remove snapshots that \"snapshot list --deleted\" shows, for good. Nothing is purged unless every SNAPSHOT is found.",
		Example:           "  hostpath-csi snapshot purge notes-monday",
		ValidArgsFunction: complete(deletedSnapshotNames),
	}
	bindNode(cmd, lookOnNode)
	return withDriver(cmd, func(cmd *cobra.Command, c *client, args []string) error {
		snapshots, err := findEach(cmd.Context(), c.findDeletedSnapshot, args)
		if err != nil {
			return err
		}
		for _, snapshot := range snapshots {
			if _, err := patiently(cmd, "Purging", func(ctx context.Context) (*adminpb.PurgeResponse, error) {
				return c.admin.PurgeSnapshot(ctx, &adminpb.PurgeSnapshotRequest{SnapshotId: snapshot.GetId()})
			}); err != nil {
				return err
			}
			if err := say(cmd, "Purged snapshot %q (%s).", snapshot.GetName(), snapshot.GetId()); err != nil {
				return err
			}
		}
		return nil
	})
}
