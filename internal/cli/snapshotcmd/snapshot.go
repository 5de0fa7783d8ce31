// Package snapshotcmd holds the commands under "hostpath-csi snapshot".
package snapshotcmd

import (
	"cmp"
	"context"
	"slices"
	"strings"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/hostpath-csi/hostpath-csi/internal/api/admin/adminpb"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/client"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/command"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/display"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/exit"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/filecmd"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/homes"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/view"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/disk"
)

// Command returns "hostpath-csi snapshot". The functions give an export the flags of a stopped driver, and their twins.
func Command(bindLayout func(*pflag.FlagSet, *disk.Layout), applyEnvironment func(*cobra.Command, []string) error) *cobra.Command {
	return command.Group("snapshot", "Create, list, read and delete snapshots",
		createCommand(), groupCommand(), listCommand(), files.List(), files.Get(), mountCommand(), unmountCommand(),
		exportCommand(bindLayout, applyEnvironment), deleteCommand(), undeleteCommand(), purgeCommand())
}

var files = filecmd.Source{
	Noun: "snapshot", Example: "notes-monday", NodeHelp: command.LookOnNode,
	Find: func(ctx context.Context, c *client.Client, ref string) (*adminpb.FilesRequest, error) {
		snapshot, err := c.FindSnapshot(ctx, client.Query{Match: ref})
		if exit.Code(err) == exit.NotFound {
			err = exit.Errorf(exit.NotFound, "%s: give one from \"hostpath-csi snapshot list\"", exit.Message(err))
		}
		return &adminpb.FilesRequest{SnapshotId: snapshot.GetId()}, err
	},
}

func createCommand() *cobra.Command {
	var fuzzy bool
	cmd := &cobra.Command{
		Use:   "create VOLUME NAME",
		Short: "Take a snapshot of a volume",
		Long: `Take a snapshot, and wait until it is whole. The volume's standbys get a copy with the next sync. It
outlasts the volume.
A filesystem image with a schedule or a standby keeps only the blocks that have changed. Otherwise, where the disk
cannot clone, it is a copy; unless its writes are tracked, that fails if the data changes meanwhile.
Restore it with "volume create --from".`,
		Example: "  hostpath-csi snapshot create notes notes-monday\n  hostpath-csi volume create notes-again --from notes-monday",
	}
	command.BindJSON(cmd)
	cmd.Flags().BoolVar(&fuzzy, "fuzzy", false, "go on although files change; the snapshot may then be inconsistent")
	command.BindNode(cmd, command.LookOnNode)
	return command.WithDriver(cmd, func(cmd *cobra.Command, c *client.Client, args []string) error {
		if err := client.CheckName(args[1]); err != nil {
			return err
		}
		volume, err := c.FindVolume(cmd.Context(), client.Query{Match: args[0]})
		if err != nil {
			return err
		}
		req := &csi.CreateSnapshotRequest{SourceVolumeId: volume.GetId(), Name: args[1]}
		if fuzzy {
			req.Parameters = map[string]string{"consistency": "fuzzy"}
		}
		// CSI answers a repeated name with the old snapshot, which must not pass for one of today's data.
		taken, err := c.SnapshotsOn(cmd.Context(), homes.Primary(volume), client.Query{Match: req.GetName()})
		if err != nil {
			return err
		}
		if !homes.NeverReplicated(volume) {
			// It may have been taken on another home. One that is silent must not keep a snapshot from being taken.
			others, _ := client.Gather(cmd.Context(), c.Unscoped(), c.SnapshotsOn, client.Query{Match: req.GetName()})
			taken = append(taken, slices.DeleteFunc(others, func(s *adminpb.Snapshot) bool { return s.GetVolumeId() != volume.GetId() })...)
		}
		if len(taken) > 0 && taken[0].GetVolumeId() != volume.GetId() {
			return exit.Errorf(exit.Conflict, "snapshot %q was already taken, of another volume, and all volumes share the names of snapshots: choose another", req.GetName())
		}
		if len(taken) > 0 {
			return exit.Errorf(exit.Conflict, "snapshot %q was already taken at %s: choose another name, or delete it first",
				req.GetName(), view.LocalTime(view.FromUnix(taken[0].GetCreated())))
		}
		created, err := command.Call(cmd, "Taking the snapshot", c.Controller.CreateSnapshot, req)
		if err != nil {
			return err
		}
		snapshot, err := c.FindSnapshot(cmd.Context(), client.Query{Match: created.GetSnapshot().GetSnapshotId()})
		if err != nil {
			return err
		}
		shown := view.SnapshotOf(snapshot)
		return command.Line(cmd, shown, "Snapshot %q of volume %q is ready: %s.", shown.Name, volume.GetName(), shown.ID)
	})
}

func listCommand() *cobra.Command {
	var deleted bool
	cmd := &cobra.Command{
		Use:     "list [VOLUME]",
		Short:   "List the snapshots of all nodes, or of one volume",
		Long:    "List snapshots, oldest first. SIZE is the least size to ask for in a restore. NODES are those\nthat answer and have a copy.",
		Example: "  hostpath-csi snapshot list\n  hostpath-csi snapshot list notes --json",
	}
	command.BindJSON(cmd)
	cmd.Flags().BoolVar(&deleted, "deleted", false, "list the snapshots that were deleted through Nomad, and can still be undeleted")
	command.BindNode(cmd, "list only this `NODE`")
	return command.WithDriver(cmd, func(cmd *cobra.Command, c *client.Client, args []string) error {
		var volumeID string
		if len(args) > 0 {
			volume, err := c.FindVolume(cmd.Context(), client.Query{Match: args[0]})
			// An ID is taken as it is, since snapshots outlast their volume.
			if _, isID := client.NodeOfID(args[0]); err != nil && !isID {
				return err
			}
			volumeID = cmp.Or(volume.GetId(), args[0])
			if err == nil && homes.NeverReplicated(volume) {
				c.Scope = homes.Primary(volume)
			}
		}
		snapshots, silence := c.GatherSnapshots(cmd.Context(), client.Query{Deleted: deleted})
		if silence != nil && len(snapshots) == 0 {
			return silence
		}
		snapshots = slices.DeleteFunc(snapshots, func(s *adminpb.Snapshot) bool { return volumeID != "" && s.GetVolumeId() != volumeID })
		nameVolumes(cmd.Context(), c, snapshots, volumeID)
		slices.SortFunc(snapshots, func(a, b *adminpb.Snapshot) int {
			return cmp.Or(cmp.Compare(a.GetCreated(), b.GetCreated()), client.ByName(a, b))
		})
		views := []view.Snapshot{}
		rows := [][]string{{"NAME", "VOLUME", "CLAIM", "GROUP", "SIZE", "CREATED", "MADE BY", "KEPT UNTIL", "NODES", "ID", "NOTE"}}
		for _, snapshot := range snapshots {
			s := view.SnapshotOf(snapshot)
			views = append(views, s)
			var note string
			if s.BeforeConversion {
				note = "from before the conversion"
			}
			rows = append(rows, []string{s.Name, cmp.Or(s.VolumeName, "(deleted)"), s.VolumeClaim, s.Group, s.Bytes.String(), view.LocalTime(s.Created), s.MadeBy, view.LocalTime(s.KeptUntil), strings.Join(s.Nodes, ","), s.ID, note})
		}
		for _, heading := range []string{"CLAIM", "GROUP", "KEPT UNTIL", "NOTE"} {
			rows = display.WithoutEmptyColumn(rows, heading)
		}
		if err := command.Table(cmd, views, rows); err != nil {
			return err
		}
		return silence
	})
}

// nameVolumes finds the volumes that are no longer where their snapshots are, so that they do not pass for deleted.
// The ID is that of the only volume in question, or empty.
func nameVolumes(ctx context.Context, c *client.Client, snapshots []*adminpb.Snapshot, id string) {
	if !slices.ContainsFunc(snapshots, func(s *adminpb.Snapshot) bool { return s.GetVolumeName() == "" }) {
		return
	}
	volumes, _ := c.Unscoped().GatherVolumes(ctx, client.Query{Match: id})
	for _, s := range snapshots {
		if i, found := slices.BinarySearchFunc(volumes, s.GetVolumeId(), func(v *adminpb.Volume, id string) int { return cmp.Compare(v.GetId(), id) }); found {
			s.VolumeName, s.VolumeClaim = volumes[i].GetName(), volumes[i].GetClaim()
		}
	}
}

func deleteCommand() *cobra.Command {
	var groups bool
	cmd := &cobra.Command{
		Use:     "delete SNAPSHOT...",
		Short:   "Delete snapshots",
		Long:    "Delete snapshots, for good. Volumes restored from them stay.\n\n" + command.ReferenceHelp + " Nothing is deleted unless every SNAPSHOT is found.",
		Example: "  hostpath-csi snapshot delete notes-monday\n  hostpath-csi snapshot delete --group pg-monday",
	}
	cmd.Flags().BoolVar(&groups, "group", false, "each SNAPSHOT is a group snapshot, whose members can only go together")
	command.BindNode(cmd, command.LookOnNode)
	return command.WithDriver(cmd, func(cmd *cobra.Command, c *client.Client, args []string) error {
		if groups {
			return deleteGroups(cmd, c, args)
		}
		return client.ForEach(cmd.Context(), c.FindSnapshot, client.Query{}, args, func(snapshot *adminpb.Snapshot) error {
			if _, err := command.Call(cmd, "Deleting", c.Controller.DeleteSnapshot, &csi.DeleteSnapshotRequest{SnapshotId: snapshot.GetId()}); err != nil {
				return err
			}
			return command.Say(cmd, "Deleted snapshot %q (%s).", snapshot.GetName(), snapshot.GetId())
		})
	})
}
