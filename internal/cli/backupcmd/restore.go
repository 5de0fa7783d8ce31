package backupcmd

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/hostpath-csi/hostpath-csi/internal/api/admin/adminpb"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/client"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/command"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/exit"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/homes"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/view"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

// restoredView is what "backup restore --all" does about one volume, as --json gives it.
type restoredView struct {
	ID       string    `json:"id"`
	Name     string    `json:"name"`
	Claim    string    `json:"claim"`
	BackupID string    `json:"backup_id"`
	AsOf     time.Time `json:"as_of"`
	Restored bool      `json:"restored"`
	Error    string    `json:"error"`
}

func restoreCommand() *cobra.Command {
	var name string
	var all, sameID, dryRun bool
	cmd := &cobra.Command{
		Use:   "restore [BACKUP]",
		Short: "Make a volume from a backup, or bring back all that a node has lost",
		Long: `Make a new volume from a backup, with the plugin, the size and the parameters that its volume had, but
without standbys or a backup schedule. It is larger if its files need that. For another
plugin or size, use "volume create --from BACKUP".

After the loss of a disk, --all brings back each volume of the node that has a backup, that no node has, and
that was not deleted. Each comes from its newest backup, under its old ID, name and parameters, so the
orchestrator needs no change. A volume that fails does not stop the others: run the command again.
--same-id does the same for one backup, which may be an older one, or that of another node or of a deleted volume.

No restore overwrites a volume, and a backup that is damaged makes none.`,
		Example: `  hostpath-csi backup restore backup-3f9c0a7e51d2b864 --as notes-again
  hostpath-csi backup restore --all --dry-run
  hostpath-csi backup restore --all --node db2`,
	}
	command.BindJSON(cmd)
	cmd.Flags().StringVar(&name, "as", "", "the new volume's `NAME` (default: that of the backup's volume)")
	cmd.Flags().BoolVar(&all, "all", false, "bring back every volume that the node has lost")
	cmd.Flags().BoolVar(&sameID, "same-id", false, "bring back the backup's own volume, under its old ID")
	cmd.Flags().BoolVar(&dryRun, "dry-run", false, "with --all, say what would be restored or refused, and change nothing")
	cmd.MarkFlagsMutuallyExclusive("as", "all", "same-id")
	command.BindNode(cmd, "restore on this `NODE` (default: the driver's own)")
	return command.WithDriver(cmd, func(cmd *cobra.Command, c *client.Client, args []string) error {
		switch {
		case all == (len(args) > 0):
			return exit.Errorf(exit.Invalid, "give either a BACKUP or --all")
		case all:
			return restoreAll(cmd, c, dryRun)
		case dryRun:
			return exit.Errorf(exit.Invalid, "--dry-run works only with --all")
		}
		if err := checkBackupID(args[0]); err != nil {
			return err
		}
		req := &adminpb.RestoreBackupRequest{Node: c.Scope, BackupId: args[0], Name: name}
		if !sameID && name == "" {
			b, err := c.FindBackup(cmd.Context(), args[0])
			if err != nil {
				return err
			}
			req.Name = b.GetVolumeName()
		}
		if !sameID {
			if err := c.CheckNameIsFree(cmd.Context(), req.GetName(), "a restore never writes into one: choose another name with --as"); err != nil {
				return err
			}
		}
		last, err := followBackup(cmd, "Restoring", req, c.Admin.RestoreBackup)
		if err != nil {
			return err
		}
		defer remarkOnStandbys(cmd, last.GetVolume())
		return command.AnnounceVolume(cmd, last.GetVolume())
	})
}

func restoreAll(cmd *cobra.Command, c *client.Client, dryRun bool) error {
	// What a damaged repository still lists is restored, and its error is told at the end.
	lost, incomplete := c.ListBackups(cmd.Context(), &adminpb.ListBackupsRequest{Lost: true, DryRun: dryRun})
	if incomplete != nil && len(lost) == 0 {
		return incomplete
	}
	var err error
	views := []restoredView{}
	var failures []error
	for _, one := range lost {
		b := viewBackup(one)
		shown := restoredView{ID: b.VolumeID, Name: b.VolumeName, Claim: b.VolumeClaim, BackupID: b.ID, AsOf: b.Created}
		var last *adminpb.BackupProgress
		var failure error
		if one.GetRefusal() != "" {
			failure = status.Error(codes.Code(one.GetRefusalCode()), one.GetRefusal())
		} else if !dryRun {
			last, failure = followBackup(cmd, "Restoring "+b.VolumeName, &adminpb.RestoreBackupRequest{Node: c.Scope, BackupId: b.ID}, c.Admin.RestoreBackup)
			shown.Restored = failure == nil
		}
		if failure != nil {
			shown.Error, failures = exit.Message(failure), append(failures, failure)
		}
		views = append(views, shown)
		if !command.WantsJSON(cmd) {
			_ = command.Say(cmd, "%s", shown.sentence(dryRun)) // The work matters more than a reader that has gone.
		}
		remarkOnInexact(cmd, one)
		remarkOnStandbys(cmd, last.GetVolume())
		if cmd.Context().Err() != nil {
			return cmd.Context().Err()
		}
	}
	if command.WantsJSON(cmd) || len(views) == 0 {
		err = command.Line(cmd, views, "This node has lost no volume that has a backup.")
	}
	if len(views) == 0 {
		remarkOnNodes(cmd, c)
	}
	if incomplete != nil {
		return incomplete
	}
	if len(failures) > 0 {
		outcome := "were not"
		if dryRun {
			outcome = "would not be"
		}
		return exit.Errorf(exit.Code(failures[0]), "%d of %d volumes %s restored: deal with the causes, and run this again", len(failures), len(views), outcome)
	}
	return err
}

// remarkOnNodes names the nodes that have made backups, since a node that has lost nothing may have had another ID.
func remarkOnNodes(cmd *cobra.Command, c *client.Client) {
	all, _ := c.ListBackups(cmd.Context(), &adminpb.ListBackupsRequest{}) // It is only a hint.
	nodes := map[string]bool{}
	for _, b := range all {
		nodes[b.GetNode()] = true
	}
	if len(nodes) > 0 {
		command.Remark(cmd, "The repository has the backups of these node IDs: %s.", strings.Join(slices.Sorted(maps.Keys(nodes)), ", "))
	}
}

func (v restoredView) sentence(dryRun bool) string {
	what := fmt.Sprintf("volume %q (%s) as of %s, from %s", v.Name, cmp.Or(v.Claim, v.ID), view.LocalTime(v.AsOf), v.BackupID)
	switch {
	case v.Error != "" && dryRun:
		return "Would not restore " + what + ": " + v.Error
	case v.Error != "":
		return "Did not restore " + what + ": " + v.Error
	case v.Restored:
		return "Restored " + what + "."
	}
	return "Would restore " + what + "."
}

// remarkOnStandbys tells of a restored volume, which may be nil, that it asks for standbys.
func remarkOnStandbys(cmd *cobra.Command, v *adminpb.Volume) {
	if count := homes.Parameter(v, volume.StandbysKey); count != "" && count != "0" {
		command.Remark(cmd, "Volume %q has come back without standbys: add them with \"hostpath-csi volume standby add\".", v.GetName())
	}
}
