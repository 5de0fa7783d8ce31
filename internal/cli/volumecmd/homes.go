package volumecmd

import (
	"fmt"
	"slices"
	"time"

	"github.com/spf13/cobra"

	"github.com/hostpath-csi/hostpath-csi/internal/api/admin/adminpb"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/client"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/command"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/complete"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/exit"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/homes"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/view"
	"github.com/hostpath-csi/hostpath-csi/internal/volume/ident"
)

func syncCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "sync VOLUME",
		Short: "Bring a volume's standbys up to date",
		Long: `Send a volume's changes to its standbys now, in use or not. It ends once each has all that was written
before the command, and fails if one cannot be reached, or if there is none.`,
		Example: "  hostpath-csi volume sync pgdata",
	}
	return withHomesChange(cmd, adminpb.ChangeHomesRequest_SYNC, func(done homesChange) string {
		return fmt.Sprintf("Synced volume %q. %s", done.after.GetName(), view.Location(done.after))
	})
}

func standbyCommand() *cobra.Command {
	add := &cobra.Command{
		Use:   "add VOLUME NODE",
		Short: "Keep a copy of a volume on another node",
		Long: `Make a node a standby of a volume, in use or not, and wait for its first copy. A volume can have two.
A filesystem image can have them on any disk, where writes can be tracked: see "doctor". On other hosts, and as raw
block, an image needs a pool, XFS or btrfs on both nodes. The plugin quota needs btrfs.

` + command.RecordHelp,
		Example: "  hostpath-csi volume standby add pgdata db2\n  hostpath-csi volume standby add pgdata db3 --disk fast",
	}
	bindDisk(add)
	remove := &cobra.Command{
		Use:   "remove VOLUME NODE",
		Short: "Stop keeping a copy of a volume on a node",
		Long: `Take a standby from a volume's homes, or call off a move to that node. The node need not answer: it drops
its copy when it hears of this. The primary cannot be removed, only moved.

` + command.RecordHelp,
		Example:           "  hostpath-csi volume standby remove pgdata db2",
		SuggestFor:        []string{"rm", "delete", "drop"},
		ValidArgsFunction: complete.InOrder(complete.Volumes, complete.OtherHomes),
	}
	return command.Group("standby", "Add and remove the nodes that keep a copy of a volume",
		withHomesChange(add, adminpb.ChangeHomesRequest_ADD_STANDBY, func(done homesChange) string {
			if done.node == homes.Primary(done.after) {
				return fmt.Sprintf("Node %s is a home of volume %q already. %s", done.node, done.after.GetName(), view.Location(done.after))
			}
			return fmt.Sprintf("Node %s has a copy of volume %q. %s", done.node, done.after.GetName(), view.Location(done.after))
		}),
		withHomesChange(remove, adminpb.ChangeHomesRequest_REMOVE_STANDBY, func(done homesChange) string {
			if homes.On(done.before, done.node) == nil {
				return fmt.Sprintf("Node %s was no home of volume %q. %s", done.node, done.after.GetName(), view.Location(done.after))
			}
			return fmt.Sprintf("Node %s is no longer a home of volume %q. %s", done.node, done.after.GetName(), view.Location(done.after))
		}))
}

func moveCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "move VOLUME NODE",
		Short: "Move a volume to another node or disk",
		Long: `Move a volume to another node, or with its own node and --disk to another disk. It keeps its ID and its
standbys; a move to a standby leaves one copy fewer. Registered, static and inline volumes cannot move.

The move ends only while the volume is not mounted, and waits for that: stop the workload when it suits you.
If the volume could have a standby there, its data is copied while in use, only the last changes have to wait,
and its snapshots go along. Otherwise they stay where they are.
After an interruption, run it again to finish, or call it off with "volume standby remove".

` + command.RecordHelp,
		Example:    "  hostpath-csi volume move pgdata db2\n  hostpath-csi volume move pgdata db1 --disk fast",
		SuggestFor: []string{"mv", "migrate"},
	}
	bindDisk(cmd)
	return withHomesChange(cmd, adminpb.ChangeHomesRequest_MOVE, func(done homesChange) string {
		text := fmt.Sprintf("Volume %q is on disk %s of node %s.", done.after.GetName(), done.after.GetDisk(), homes.Primary(done.after))
		if len(homes.Of(done.before)) > 1 {
			text += " " + view.Location(done.after)
		}
		return text
	})
}

func promoteCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "promote VOLUME NODE",
		Short: "Make a standby the primary, when the primary is lost",
		Long: `Make a standby the primary without the old one's consent. The volume goes back to the standby's last sync:
"volume inspect" shows how old each copy is. It is refused while the primary answers, since a mount on the
standby then hands the volume over and loses nothing.

This does not stop a workload that still runs on the old primary, so make sure that none does. If that node returns,
it keeps what it had as a snapshot named NAME-diverged-TIME, and becomes a standby.`,
		Example:           "  hostpath-csi volume inspect pgdata\n  hostpath-csi volume promote pgdata db2",
		SuggestFor:        []string{"failover"},
		ValidArgsFunction: complete.InOrder(complete.Volumes, complete.OtherHomes),
	}
	return withHomesChange(cmd, adminpb.ChangeHomesRequest_PROMOTE, func(done homesChange) string {
		if done.before.GetDeleted() != 0 {
			return fmt.Sprintf("Node %s is now the primary of deleted volume %q, with its copy as of the last sync: \"hostpath-csi volume undelete %s\" brings it back.",
				done.node, done.before.GetName(), done.before.GetId())
		}
		if done.promotedAsOf.IsZero() && homes.Primary(done.before) == done.node && done.after.GetPromotions() == done.before.GetPromotions() {
			return fmt.Sprintf("Node %s is the primary of volume %q already.", done.node, done.after.GetName())
		}
		age := "a time that is not known"
		if !done.promotedAsOf.IsZero() {
			age = fmt.Sprintf("%s, %s ago", view.LocalTime(done.promotedAsOf), view.Age(time.Since(done.promotedAsOf)))
		}
		return fmt.Sprintf("Node %s is now the primary of volume %q, with its copy as of %s. Later writes are not in it, nor a later expansion: "+
			"if node %s returns with any, it keeps them in a snapshot named %s-diverged-TIME.",
			done.node, done.after.GetName(), age, homes.Primary(done.before), done.after.GetName())
	})
}

func bindDisk(cmd *cobra.Command) {
	cmd.Flags().String("disk", "", "the `DISK` of that node to use (default: one that suits the volume)")
	_ = cmd.RegisterFlagCompletionFunc("disk", complete.Disks)
}

// homesChange is what the driver has done.
type homesChange struct {
	before, after *adminpb.Volume
	node          string
	promotedAsOf  time.Time
}

// withHomesChange makes a command carry out an action on its arguments, VOLUME and perhaps NODE, and tell the outcome.
func withHomesChange(cmd *cobra.Command, action adminpb.ChangeHomesRequest_Action, outcome func(homesChange) string) *cobra.Command {
	command.BindJSON(cmd)
	command.BindNode(cmd, command.LookOnNode)
	return command.WithDriver(cmd, func(cmd *cobra.Command, c *client.Client, args []string) error {
		before, err := c.FindVolume(cmd.Context(), client.Query{Match: args[0]})
		// A deleted volume whose primary is lost is promoted in order to be undeleted. Its name may also be that of
		// another volume on a silent node.
		if _, isID := client.NodeOfID(args[0]); err != nil && action == adminpb.ChangeHomesRequest_PROMOTE && (isID || exit.Code(err) == exit.NotFound) {
			if deleted, missing := c.FindVolume(cmd.Context(), client.Query{Match: args[0], Deleted: true}); missing == nil && !homes.IsFormer(deleted) {
				before, err = deleted, nil
			}
		}
		if err != nil {
			return err
		}
		req := &adminpb.ChangeHomesRequest{VolumeId: before.GetId(), Action: action}
		req.Disk, _ = cmd.Flags().GetString("disk")
		if len(args) > 1 {
			req.Node = ident.NodeKey(args[1])
		}
		last, err := command.ChangeHomes(cmd, c, req, command.Forever)
		if exit.Code(err) == exit.Interrupted && action == adminpb.ChangeHomesRequest_MOVE {
			command.Remark(cmd, "Run the move again to finish it, or call it off with \"hostpath-csi volume standby remove %s %s\".", before.GetId(), req.GetNode())
		}
		if err != nil {
			return err
		}
		done := homesChange{before, last.GetVolume(), req.GetNode(), view.FromUnixMilli(last.GetPromotedAsOf())}
		if command.WantsJSON(cmd) && action == adminpb.ChangeHomesRequest_PROMOTE {
			command.Remark(cmd, "%s", outcome(done)) // Whoever promotes must hear what it has cost.
		}
		err = command.Line(cmd, view.VolumeOf(done.after), "%s", outcome(done))
		if before.GetDeleted() == 0 && !slices.Equal(homes.UsableNodes(before), homes.UsableNodes(done.after)) {
			command.RemarkOnRecord(cmd)
		}
		return err
	})
}
