package snapshotcmd

import (
	"github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/spf13/cobra"

	"github.com/hostpath-csi/hostpath-csi/internal/cli/client"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/command"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/complete"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/exit"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/homes"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/view"
)

// groupView is a group snapshot as --json gives it.
type groupView struct {
	ID        string          `json:"id"`
	Name      string          `json:"name"`
	Snapshots []view.Snapshot `json:"snapshots"`
}

func groupCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "group NAME VOLUME...",
		Short: "Take snapshots of several volumes at one moment",
		Long: `Take snapshots that show one moment across volumes of one node, such as a database's data and its log.
Images with a filesystem are frozen together. Any other volume must not change meanwhile, or the group fails.
Restore or revert each volume from its own snapshot, and delete them all with "snapshot delete --group".`,
		Example:           "  hostpath-csi snapshot group pg-monday pgdata pgwal",
		ValidArgsFunction: complete.Volumes,
	}
	command.BindJSON(cmd)
	command.BindNode(cmd, command.LookOnNode)
	return command.WithDriver(cmd, func(cmd *cobra.Command, c *client.Client, args []string) error {
		req := &csi.CreateVolumeGroupSnapshotRequest{Name: args[0]}
		if err := client.CheckName(req.GetName()); err != nil {
			return err
		}
		var node string // The driver refuses volumes whose primaries differ.
		for _, ref := range args[1:] {
			volume, err := c.FindVolume(cmd.Context(), client.Query{Match: ref})
			if err != nil {
				return err
			}
			req.SourceVolumeIds, node = append(req.SourceVolumeIds, volume.GetId()), homes.Primary(volume)
		}
		// CSI answers a repeated name with the old group, which must not pass for one of today's data.
		taken, err := c.GroupsOn(cmd.Context(), node, client.Query{Match: req.GetName()})
		if err != nil {
			return err
		}
		if len(taken) > 0 {
			return exit.Errorf(exit.Conflict, "group snapshot %q was already taken at %s: choose another name, or delete it first", req.GetName(), view.LocalTime(view.FromUnix(taken[0].Members[0].GetCreated())))
		}
		created, err := command.Call(cmd, "Taking the snapshots", c.Groups.CreateVolumeGroupSnapshot, req)
		if err != nil {
			return err
		}
		group, err := c.FindGroup(cmd.Context(), client.Query{Match: created.GetGroupSnapshot().GetGroupSnapshotId()})
		if err != nil {
			return err
		}
		rows := [][]string{{"VOLUME", "SNAPSHOT", "ID"}}
		shown := groupView{ID: group.ID, Name: group.Name}
		for _, member := range group.Members {
			s := view.SnapshotOf(member)
			shown.Snapshots = append(shown.Snapshots, s)
			rows = append(rows, []string{s.VolumeName, s.Name, s.ID})
		}
		if !command.WantsJSON(cmd) {
			if err := command.Say(cmd, "Group snapshot %q is ready: %s.", group.Name, group.ID); err != nil {
				return err
			}
		}
		return command.Table(cmd, shown, rows)
	})
}

func deleteGroups(cmd *cobra.Command, c *client.Client, refs []string) error {
	return client.ForEach(cmd.Context(), c.FindGroup, client.Query{}, refs, func(group *client.Group) error {
		if _, err := command.Call(cmd, "Deleting", c.Groups.DeleteVolumeGroupSnapshot, &csi.DeleteVolumeGroupSnapshotRequest{GroupSnapshotId: group.ID}); err != nil {
			return err
		}
		return command.Say(cmd, "Deleted group snapshot %q (%s).", group.GetName(), group.GetId())
	})
}
