package backupcmd

import (
	"cmp"
	"context"
	"slices"

	"github.com/spf13/cobra"

	"github.com/hostpath-csi/hostpath-csi/internal/api/admin/adminpb"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/client"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/command"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/exit"
)

// trialView is the trial restore of one volume, as --json gives it.
type trialView struct {
	ID       string `json:"id"`
	Name     string `json:"name"`
	Claim    string `json:"claim"`
	BackupID string `json:"backup_id"`
	Verified bool   `json:"verified"`
	Skipped  bool   `json:"skipped"` // for lack of room
	Error    string `json:"error"`
}

func verifyCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "verify [VOLUME]",
		Short: "Prove that the newest backup of a volume, or of each, can be restored",
		Long: `Restore a volume's newest backup into scratch room on its node, read it back, and throw it away. Without
VOLUME, do that for each volume that has a backup. It runs at a low priority, and takes no room that is
promised. Where there is no other, it is skipped, and the exit code is 6. A failure is a problem of the volume.
The driver does the same by itself, as often as the parameter backup-verify-interval says.`,
		Example: "  hostpath-csi backup verify notes\n  hostpath-csi backup verify --json",
	}
	command.BindJSON(cmd)
	command.BindNode(cmd, command.LookOnNode)
	return command.WithDriver(cmd, func(cmd *cobra.Command, c *client.Client, args []string) error {
		volumes, silence := volumesToVerify(cmd.Context(), c, args)
		if len(volumes) == 0 && silence != nil {
			return silence
		}
		views, code, failures := []trialView{}, 0, 0
		for _, v := range volumes {
			last, err := followBackup(cmd, "Verifying "+v.GetName(), &adminpb.VerifyBackupRequest{VolumeId: v.GetId()}, c.Admin.VerifyBackup)
			if cmd.Context().Err() != nil {
				return cmd.Context().Err()
			}
			shown := trialView{ID: v.GetId(), Name: v.GetName(), Claim: v.GetClaim(), BackupID: last.GetBackup().GetId(), Verified: err == nil}
			if err != nil {
				shown.Error, shown.Skipped, failures = exit.Message(err), exit.Code(err) == exit.NoRoom, failures+1
				if code == 0 || !shown.Skipped {
					code = exit.Code(err)
				}
			}
			views = append(views, shown)
			if !command.WantsJSON(cmd) {
				_ = command.Say(cmd, "%s volume %q: %s", shown.outcome(), shown.Name, cmp.Or(shown.Error, shown.BackupID+" can be restored."))
			}
		}
		if command.WantsJSON(cmd) || len(views) == 0 {
			if err := command.Line(cmd, views, "No volume has a backup."); err != nil && failures == 0 {
				return err
			}
		}
		if failures > 0 {
			return exit.Errorf(code, "%d of %d volumes were not verified", failures, len(views))
		}
		return silence
	})
}

func (v trialView) outcome() string {
	switch {
	case v.Verified:
		return "Verified"
	case v.Skipped:
		return "Skipped"
	}
	return "Could not restore"
}

// volumesToVerify returns the volume that is named, or all that have a backup. If a node is silent, it returns those of
// the others beside the error.
func volumesToVerify(ctx context.Context, c *client.Client, args []string) ([]*adminpb.Volume, error) {
	if len(args) > 0 {
		v, err := c.FindVolume(ctx, client.Query{Match: args[0]})
		if err != nil {
			return nil, err
		}
		return []*adminpb.Volume{v}, nil
	}
	backups, err := c.ListBackups(ctx, &adminpb.ListBackupsRequest{})
	if err != nil {
		return nil, err
	}
	hasBackup := map[string]bool{}
	for _, b := range backups {
		hasBackup[b.GetVolumeId()] = true
	}
	volumes, err := c.GatherVolumes(ctx, client.Query{})
	return slices.DeleteFunc(volumes, func(v *adminpb.Volume) bool { return !hasBackup[v.GetId()] }), err
}
