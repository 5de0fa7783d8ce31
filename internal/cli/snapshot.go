package cli

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/spf13/cobra"

	"github.com/hostpath-csi/hostpath-csi/internal/api/admin/adminpb"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/display"
	"github.com/hostpath-csi/hostpath-csi/internal/volume/ident"
)

// snapshotView is a snapshot as --json gives it.
type snapshotView struct {
	ID          string       `json:"id"`
	Name        string       `json:"name"`
	Node        string       `json:"node"`
	VolumeID    string       `json:"volume_id"`
	VolumeName  string       `json:"volume_name"` // empty once the volume is deleted
	VolumeClaim string       `json:"volume_claim"`
	Bytes       display.Size `json:"bytes"`
	Created     time.Time    `json:"created"`
	MadeBy      string       `json:"made_by"` // user, schedule, revert or divergence
	Group       string       `json:"group"`   // the name of its group snapshot, if it is part of one
	GroupID     string       `json:"group_id"`
	Owner       string       `json:"owner"` // the Nomad namespace that a restore belongs to
	Deleted     time.Time    `json:"deleted,omitzero"`
	KeptUntil   time.Time    `json:"kept_until,omitzero"`
}

func viewSnapshot(s *adminpb.Snapshot) snapshotView {
	return snapshotView{
		ID: s.GetId(), Name: s.GetName(), Node: ident.Node(s.GetId()), VolumeID: s.GetVolumeId(), VolumeName: s.GetVolumeName(),
		VolumeClaim: s.GetVolumeClaim(), Bytes: display.Size(s.GetBytes()), Created: fromUnix(s.GetCreated()),
		MadeBy: cmp.Or(s.GetMaker(), "user"), Group: s.GetGroupName(), GroupID: s.GetGroupId(),
		Owner: s.GetOwner(), Deleted: fromUnix(s.GetDeleted()), KeptUntil: fromUnix(s.GetKeptUntil()),
	}
}

func snapshotCommand() *cobra.Command {
	return group("snapshot", "Create, list, export and delete snapshots",
		snapshotCreateCommand(), snapshotGroupCommand(), snapshotListCommand(), snapshotExportCommand(), snapshotDeleteCommand(),
		snapshotUndeleteCommand(), snapshotPurgeCommand())
}

func snapshotCreateCommand() *cobra.Command {
	var json jsonFlag
	var fuzzy bool
	cmd := &cobra.Command{
		Use:   "create VOLUME NAME",
		Short: "Take a snapshot of a volume",
		Long: `Take a snapshot, and wait until it is whole. It stays on the node that is the volume's primary now, and
outlasts the volume.
Where the disk cannot clone, it is a copy, which fails if the data changes meanwhile.
Restore it with "volume create --from".`,
		Example:           "  hostpath-csi snapshot create notes notes-monday\n  hostpath-csi volume create notes-again --from notes-monday",
		ValidArgsFunction: completeInOrder(complete(volumeNames)),
	}
	json.bind(cmd)
	cmd.Flags().BoolVar(&fuzzy, "fuzzy", false, "go on although files change; the snapshot may then be inconsistent")
	bindNode(cmd, lookOnNode)
	return withDriver(cmd, func(cmd *cobra.Command, c *client, args []string) error {
		if err := checkName(args[1]); err != nil {
			return err
		}
		volume, err := c.findVolume(cmd.Context(), query{match: args[0]})
		if err != nil {
			return err
		}
		req := &csi.CreateSnapshotRequest{SourceVolumeId: volume.GetId(), Name: args[1]}
		if fuzzy {
			req.Parameters = map[string]string{"consistency": "fuzzy"}
		}
		// CSI answers a repeated name with the old snapshot, which must not pass for one of today's data.
		taken, err := c.snapshotsOn(cmd.Context(), primaryOf(volume), query{match: req.GetName()})
		if err != nil {
			return err
		}
		if !isSedentary(volume) {
			// It may have been taken on another home. One that is silent must not keep a snapshot from being taken.
			others, _ := gather(cmd.Context(), c.unscoped(), c.snapshotsOn, query{match: req.GetName()})
			taken = append(taken, slices.DeleteFunc(others, func(s *adminpb.Snapshot) bool { return s.GetVolumeId() != volume.GetId() })...)
		}
		if len(taken) > 0 {
			return failf(exitConflict, "snapshot %q was already taken at %s: choose another name, or delete it first",
				req.GetName(), localTime(fromUnix(taken[0].GetCreated())))
		}
		created, err := patiently(cmd, "Taking the snapshot", func(ctx context.Context) (*csi.CreateSnapshotResponse, error) {
			return c.controller.CreateSnapshot(ctx, req)
		})
		if err != nil {
			return err
		}
		snapshot, err := c.findSnapshot(cmd.Context(), query{match: created.GetSnapshot().GetSnapshotId()})
		if err != nil {
			return err
		}
		view := viewSnapshot(snapshot)
		return json.line(cmd, view, "Snapshot %q of volume %q is ready: %s.", view.Name, volume.GetName(), view.ID)
	})
}

func snapshotListCommand() *cobra.Command {
	var json jsonFlag
	var deleted bool
	cmd := &cobra.Command{
		Use:               "list [VOLUME]",
		Short:             "List the snapshots of all nodes, or of one volume",
		Long:              "List snapshots, oldest first. SIZE is the least size to ask for in a restore. Each is on the node\nin its ID, wherever its volume is by now.",
		Example:           "  hostpath-csi snapshot list\n  hostpath-csi snapshot list notes --json",
		ValidArgsFunction: completeInOrder(complete(volumeNames)),
	}
	json.bind(cmd)
	cmd.Flags().BoolVar(&deleted, "deleted", false, "list the snapshots that were deleted through Nomad, and can still be undeleted")
	bindNode(cmd, "list only this `NODE`")
	return withDriver(cmd, func(cmd *cobra.Command, c *client, args []string) error {
		var volumeID string
		if len(args) > 0 {
			volume, err := c.findVolume(cmd.Context(), query{match: args[0]})
			// An ID is taken as it is, since snapshots outlast their volume.
			if _, isID := ownerOf(args[0]); err != nil && !isID {
				return err
			}
			if volumeID = cmp.Or(volume.GetId(), args[0]); err == nil && isSedentary(volume) {
				c.scope = primaryOf(volume)
			}
		}
		snapshots, silence := gather(cmd.Context(), c, c.snapshotsOn, query{deleted: deleted})
		if silence != nil && len(snapshots) == 0 {
			return silence
		}
		snapshots = slices.DeleteFunc(snapshots, func(s *adminpb.Snapshot) bool { return volumeID != "" && s.GetVolumeId() != volumeID })
		c.nameVolumes(cmd.Context(), snapshots, volumeID)
		slices.SortFunc(snapshots, func(a, b *adminpb.Snapshot) int {
			return cmp.Or(cmp.Compare(a.GetCreated(), b.GetCreated()), byName(a, b))
		})
		views := []snapshotView{}
		rows := [][]string{{"NAME", "VOLUME", "CLAIM", "GROUP", "SIZE", "CREATED", "MADE BY", "KEPT UNTIL", "ID"}}
		for _, snapshot := range snapshots {
			s := viewSnapshot(snapshot)
			views = append(views, s)
			rows = append(rows, []string{s.Name, cmp.Or(s.VolumeName, "(deleted)"), s.VolumeClaim, s.Group, s.Bytes.String(), localTime(s.Created), s.MadeBy, localTime(s.KeptUntil), s.ID})
		}
		for _, heading := range []string{"CLAIM", "GROUP", "KEPT UNTIL"} {
			rows = withoutEmptyColumn(rows, heading)
		}
		return cmp.Or(json.table(cmd, views, rows), silence)
	})
}

// nameVolumes finds the volumes that are no longer where their snapshots are, so that they do not pass for deleted.
// The ID is that of the only volume in question, or empty.
func (c *client) nameVolumes(ctx context.Context, snapshots []*adminpb.Snapshot, id string) {
	if !slices.ContainsFunc(snapshots, func(s *adminpb.Snapshot) bool { return s.GetVolumeName() == "" }) {
		return
	}
	volumes, _ := c.unscoped().gatherVolumes(ctx, query{match: id})
	for _, s := range snapshots {
		if i, found := slices.BinarySearchFunc(volumes, s.GetVolumeId(), func(v *adminpb.Volume, id string) int { return cmp.Compare(v.GetId(), id) }); found {
			s.VolumeName, s.VolumeClaim = volumes[i].GetName(), volumes[i].GetClaim()
		}
	}
}

func snapshotDeleteCommand() *cobra.Command {
	var groups bool
	cmd := &cobra.Command{
		Use:               "delete SNAPSHOT...",
		Short:             "Delete snapshots",
		Long:              "Delete snapshots, for good. Volumes restored from them stay.\n\n" + referenceHelp + " Nothing is deleted unless every SNAPSHOT is found.",
		Example:           "  hostpath-csi snapshot delete notes-monday\n  hostpath-csi snapshot delete --group pg-monday",
		ValidArgsFunction: complete(snapshotNames),
	}
	cmd.Flags().BoolVar(&groups, "group", false, "each SNAPSHOT is a group snapshot, whose members can only go together")
	bindNode(cmd, lookOnNode)
	return withDriver(cmd, func(cmd *cobra.Command, c *client, args []string) error {
		if groups {
			return deleteGroups(cmd, c, args)
		}
		snapshots, err := findEach(cmd.Context(), c.findSnapshot, args)
		if err != nil {
			return err
		}
		for _, snapshot := range snapshots {
			if _, err := patiently(cmd, "Deleting", func(ctx context.Context) (*csi.DeleteSnapshotResponse, error) {
				return c.controller.DeleteSnapshot(ctx, &csi.DeleteSnapshotRequest{SnapshotId: snapshot.GetId()})
			}); err != nil {
				return err
			}
			if err := say(cmd, "Deleted snapshot %q (%s).", snapshot.GetName(), snapshot.GetId()); err != nil {
				return err
			}
		}
		return nil
	})
}
