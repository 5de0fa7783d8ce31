package cli

import (
	"context"
	"slices"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/spf13/cobra"
)

// groupView is a group snapshot as --json gives it.
type groupView struct {
	ID        string         `json:"id"`
	Name      string         `json:"name"`
	Snapshots []snapshotView `json:"snapshots"`
}

func (g *groupView) GetId() string   { return g.ID } //nolint:revive // It is protobuf's spelling, which named needs.
func (g *groupView) GetName() string { return g.Name }
func (g *groupView) GetBlock() bool  { return false }

// groupsOn finds the groups on a node that have a name or an ID.
func (c *client) groupsOn(ctx context.Context, node string, q query) (groups []*groupView, err error) {
	q.group = true
	members, err := c.snapshotsOn(ctx, node, q)
	slices.SortFunc(members, byName)
	for _, member := range members {
		if member.GetGroupId() == "" {
			continue // An older driver has matched a snapshot's own name.
		}
		i := slices.IndexFunc(groups, func(g *groupView) bool { return g.ID == member.GetGroupId() })
		if i < 0 {
			i, groups = len(groups), append(groups, &groupView{ID: member.GetGroupId(), Name: member.GetGroupName()})
		}
		groups[i].Snapshots = append(groups[i].Snapshots, viewSnapshot(member))
	}
	return groups, err
}

func (c *client) findGroup(ctx context.Context, q query) (*groupView, error) {
	found, err := matches(ctx, c, c.groupsOn, q)
	if err != nil {
		return nil, err
	}
	return only(c, "group snapshot", q.match, found)
}

func snapshotGroupCommand() *cobra.Command {
	var json jsonFlag
	cmd := &cobra.Command{
		Use:   "group NAME VOLUME...",
		Short: "Take snapshots of several volumes at one moment",
		Long: `Take snapshots that show one moment across volumes of one node, such as a database's data and its log.
Images with a filesystem are frozen together. Any other volume must not change meanwhile, or the group fails.
Restore or revert each volume from its own snapshot, and delete them all with "snapshot delete --group".`,
		Example:           "  hostpath-csi snapshot group pg-monday pgdata pgwal",
		ValidArgsFunction: complete(volumeNames),
	}
	json.bind(cmd)
	bindNode(cmd, lookOnNode)
	return withDriver(cmd, func(cmd *cobra.Command, c *client, args []string) error {
		req := &csi.CreateVolumeGroupSnapshotRequest{Name: args[0]}
		if err := checkName(req.GetName()); err != nil {
			return err
		}
		var node string // The driver refuses volumes whose primaries differ.
		for _, ref := range args[1:] {
			volume, err := c.findVolume(cmd.Context(), query{match: ref})
			if err != nil {
				return err
			}
			req.SourceVolumeIds, node = append(req.SourceVolumeIds, volume.GetId()), primaryOf(volume)
		}
		// CSI answers a repeated name with the old group, which must not pass for one of today's data.
		taken, err := c.groupsOn(cmd.Context(), node, query{match: req.GetName()})
		if err != nil {
			return err
		}
		if len(taken) > 0 {
			return failf(exitConflict, "group snapshot %q was already taken at %s: choose another name, or delete it first", req.GetName(), localTime(taken[0].Snapshots[0].Created))
		}
		created, err := patiently(cmd, "Taking the snapshots", func(ctx context.Context) (*csi.CreateVolumeGroupSnapshotResponse, error) {
			return c.groups.CreateVolumeGroupSnapshot(ctx, req)
		})
		if err != nil {
			return needsUpgrade(err, "take a group snapshot")
		}
		group, err := c.findGroup(cmd.Context(), query{match: created.GetGroupSnapshot().GetGroupSnapshotId()})
		if err != nil {
			return err
		}
		rows := [][]string{{"VOLUME", "SNAPSHOT", "ID"}}
		for _, s := range group.Snapshots {
			rows = append(rows, []string{s.VolumeName, s.Name, s.ID})
		}
		if !json {
			if err := say(cmd, "Group snapshot %q is ready: %s.", group.Name, group.ID); err != nil {
				return err
			}
		}
		return json.table(cmd, group, rows)
	})
}

func deleteGroups(cmd *cobra.Command, c *client, refs []string) error {
	groups, err := findEach(cmd.Context(), c.findGroup, refs)
	if err != nil {
		return err
	}
	for _, group := range groups {
		if _, err := patiently(cmd, "Deleting", func(ctx context.Context) (*csi.DeleteVolumeGroupSnapshotResponse, error) {
			return c.groups.DeleteVolumeGroupSnapshot(ctx, &csi.DeleteVolumeGroupSnapshotRequest{GroupSnapshotId: group.ID})
		}); err != nil {
			return err
		}
		if err := say(cmd, "Deleted group snapshot %q (%s).", group.Name, group.ID); err != nil {
			return err
		}
	}
	return nil
}
