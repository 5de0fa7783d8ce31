package cli

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/spf13/cobra"

	"github.com/hostpath-csi/hostpath-csi/internal/api/admin/adminpb"
	"github.com/hostpath-csi/hostpath-csi/internal/api/wire"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

func volumeModifyCommand() *cobra.Command {
	var params []string
	cmd := &cobra.Command{
		Use:   "modify VOLUME",
		Short: "Change a volume's snapshot schedule, sync interval or failover",
		Long: `Change a volume's mutable parameters, in use or not. For the volume of an executable plugin, write
hostpath.csi.local/ before the name. The number of standbys is changed by "volume standby".

Parameters:
  snapshot-schedule  PERIOD=COUNT,... takes a snapshot in each period and keeps that many, and none takes
                     no more. A period is hourly, daily, weekly, monthly or a duration such as 15m.
  backup-schedule    The same for backups.
  backup-verify-interval
                     How often the newest backup is restored as a trial: 30d unless it is set, or none.
  sync-interval      How often standbys get the changes: 1s or more.
  failover           manual, or auto for a mount on a standby to promote it when the primary is lost.
  standby-nodes      The nodes that new standbys are chosen from, with commas.`,
		Example: "  hostpath-csi volume modify pgdata --param snapshot-schedule=15m=4,daily=7\n  hostpath-csi volume modify pgdata --param snapshot-schedule=none\n" +
			"  hostpath-csi volume modify pgdata --param sync-interval=10s --param failover=auto",
		ValidArgsFunction: completeInOrder(complete(volumeNames)),
	}
	cmd.Flags().StringArrayVar(&params, "param", nil, "a parameter to change, as `KEY=VALUE`; repeatable (required)")
	_ = cmd.MarkFlagRequired("param")
	bindNode(cmd, lookOnNode)
	return withDriver(cmd, func(cmd *cobra.Command, c *client, args []string) error {
		mutable, err := parseParameters(params)
		if err != nil {
			return err
		}
		volume, err := c.findVolume(cmd.Context(), query{match: args[0], certain: true})
		if err != nil {
			return err
		}
		if _, err := c.controller.ControllerModifyVolume(cmd.Context(), &csi.ControllerModifyVolumeRequest{VolumeId: volume.GetId(), MutableParameters: mutable}); err != nil {
			return needsUpgrade(err, "modify a volume")
		}
		return say(cmd, "Modified volume %q.", volume.GetName())
	})
}

// revertView is the result of a revert as --json gives it.
type revertView struct {
	VolumeID   string        `json:"volume_id"`
	SnapshotID string        `json:"snapshot_id"`
	Replaced   *snapshotView `json:"replaced"` // null if the volume's data was gone, or was discarded
}

func volumeRevertCommand() *cobra.Command {
	var json jsonFlag
	var discard bool
	cmd := &cobra.Command{
		Use:   "revert VOLUME SNAPSHOT",
		Short: "Put a snapshot's content back into its volume",
		Long: `Put a snapshot's content back into its volume, which keeps its ID and its size. Stop the workload first.
Its persistent mounts are taken off for the revert, and then made again.
What the volume holds now is kept as a new snapshot, so a revert can be undone by another. Delete that
snapshot when you no longer need it. If SNAPSHOT is on a standby, the volume is handed over to that node first.
If the disk has no room to keep what the volume holds now, the revert is refused, and asks for --discard-current.`,
		Example:           "  hostpath-csi snapshot list notes\n  hostpath-csi volume revert notes notes-monday",
		ValidArgsFunction: completeInOrder(complete(volumeNames), complete(snapshotNames)),
	}
	cmd.Flags().BoolVar(&discard, "discard-current", false, "keep no snapshot of what the volume holds now, and so need no room")
	json.bind(cmd)
	bindNode(cmd, lookOnNode)
	return withDriver(cmd, func(cmd *cobra.Command, c *client, args []string) error {
		volume, err := c.findVolume(cmd.Context(), query{match: args[0], certain: true})
		if err != nil {
			return err
		}
		snapshot, err := c.findSnapshotBeside(cmd.Context(), volume, args[1])
		if err != nil {
			return err
		}
		reverted, err := patiently(cmd, "Reverting", func(ctx context.Context) (*adminpb.RevertResponse, error) {
			return c.admin.Revert(ctx, &adminpb.RevertRequest{VolumeId: volume.GetId(), SnapshotId: snapshot.GetId(), DiscardCurrent: discard})
		})
		if err != nil {
			return needsUpgrade(err, "revert a volume")
		}
		view := revertView{VolumeID: volume.GetId(), SnapshotID: snapshot.GetId()}
		done := fmt.Sprintf("Volume %q is now as it was at %s.", volume.GetName(), localTime(fromUnix(snapshot.GetCreated())))
		if reverted.GetReplaced() != nil {
			view.Replaced = new(viewSnapshot(reverted.GetReplaced()))
			done += fmt.Sprintf(" What it held until now is in snapshot %q.", view.Replaced.Name)
		}
		return json.line(cmd, view, "%s", done)
	})
}

// findSnapshotBeside prefers a volume's own snapshot on one of its homes, and looks further only for the driver to say
// why that will not do.
func (c *client) findSnapshotBeside(ctx context.Context, volume *adminpb.Volume, ref string) (*adminpb.Snapshot, error) {
	var own []*adminpb.Snapshot
	for _, home := range nodesOf(homesOf(volume)) {
		scoped := *c
		scoped.scope = home
		if snapshot, err := scoped.findSnapshot(ctx, query{match: ref}); err == nil && (isSedentary(volume) || snapshot.GetVolumeId() == volume.GetId()) {
			own = append(own, snapshot)
		}
	}
	if len(own) > 0 {
		return only(c, "snapshot", ref, own)
	}
	return c.unscoped().findSnapshot(ctx, query{match: ref})
}

func volumeUndeleteCommand() *cobra.Command {
	var json jsonFlag
	var name string
	cmd := &cobra.Command{
		Use:   "undelete VOLUME",
		Short: "Bring back a deleted volume",
		Long: `Bring back a volume that "volume list --deleted" shows, with its ID and its data. That takes a driver which
runs with --keep-deleted. Then give it back to Nomad or Kubernetes with "volume manifest".`,
		Example:           "  hostpath-csi volume undelete notes\n  hostpath-csi volume undelete notes --as notes-old",
		ValidArgsFunction: completeInOrder(complete(deletedVolumeNames)),
	}
	cmd.Flags().StringVar(&name, "as", "", "give it this `NAME`, as when another volume has its own by now")
	json.bind(cmd)
	bindNode(cmd, lookOnNode)
	return withDriver(cmd, func(cmd *cobra.Command, c *client, args []string) error {
		if cmd.Flags().Changed("as") {
			if err := checkName(name); err != nil {
				return err
			}
		}
		deleted, err := c.findVolume(cmd.Context(), query{match: args[0], deleted: true})
		if err != nil {
			return err
		}
		// The driver allows a name that only another node has. It would then mean two volumes, so it must be asked for.
		holders, _ := c.unscoped().gatherVolumes(cmd.Context(), query{match: deleted.GetName(), status: true})
		if i := slices.IndexFunc(holders, func(v *adminpb.Volume) bool { return v.GetId() == deleted.GetId() }); i >= 0 && isFormer(deleted) {
			if slices.ContainsFunc(holders[i].GetProblems(), func(p *wire.Problem) bool { return p.GetUnusable() && p.GetReason() == string(volume.DataGone) }) {
				return failf(exitConflict, "volume %q has lost its data on node %s, so the old copy on node %s may be its last: if that data will not come back, run \"hostpath-csi volume delete %s\", which leaves the old copy, and then this again",
					deleted.GetName(), primaryOf(holders[i]), answererOf(deleted), deleted.GetId())
			}
			return failf(exitConflict, "volume %q lives on node %s, and what node %s has is only an old copy: once you are sure of the volume there, \"hostpath-csi volume purge\" removes that",
				deleted.GetName(), primaryOf(holders[i]), answererOf(deleted))
		}
		if i := slices.IndexFunc(holders, func(v *adminpb.Volume) bool { return v.GetName() == deleted.GetName() }); i >= 0 && name == "" {
			return failf(exitConflict, "volume %s has the name %q now: give another with --as", holders[i].GetId(), deleted.GetName())
		}
		volume, err := c.admin.Undelete(cmd.Context(), &adminpb.UndeleteRequest{VolumeId: deleted.GetId(), Name: name})
		if err != nil {
			return err
		}
		return json.line(cmd, viewVolume(volume), "Volume %q is back: %s.", volume.GetName(), volume.GetId())
	})
}

func volumePurgeCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:               "purge VOLUME...",
		Short:             "Remove deleted volumes for good",
		Long:              "Remove volumes that \"volume list --deleted\" shows, for good, with their scheduled snapshots. Each\nnode's copy goes, or with --node only that one's. Of a volume that has moved, only the old copy goes.\nNothing is purged unless every VOLUME is found.",
		Example:           "  hostpath-csi volume purge notes",
		ValidArgsFunction: complete(deletedVolumeNames),
	}
	bindNode(cmd, lookOnNode)
	return withDriver(cmd, func(cmd *cobra.Command, c *client, args []string) error {
		volumes, err := findEach(cmd.Context(), func(ctx context.Context, q query) (*adminpb.Volume, error) {
			q.deleted = true
			return c.findVolume(ctx, q)
		}, args)
		if err != nil {
			return err
		}
		for _, volume := range volumes {
			if err := purge(cmd, c, volume); err != nil {
				return err
			}
		}
		return nil
	})
}

// purge removes each copy of a deleted volume that has been found.
func purge(cmd *cobra.Command, c *client, volume *adminpb.Volume) error {
	keepers := keepersToPurge(volume)
	for _, node := range keepers {
		if _, err := patiently(cmd, "Purging", func(ctx context.Context) (*adminpb.PurgeResponse, error) {
			return c.admin.Purge(ctx, &adminpb.PurgeRequest{VolumeId: volume.GetId(), Node: node})
		}); err != nil {
			return err
		}
	}
	if isFormer(volume) {
		return say(cmd, "Purged the old copy of volume %q (%s) on %s.", volume.GetName(), volume.GetId(), strings.Join(keepers, " and "))
	}
	return say(cmd, "Purged volume %q (%s).", volume.GetName(), volume.GetId())
}
