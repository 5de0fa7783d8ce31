package volumecmd

import (
	"fmt"

	"github.com/spf13/cobra"

	"github.com/hostpath-csi/hostpath-csi/internal/api/admin/adminpb"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/client"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/command"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/view"
)

// revertView is the result of a revert as --json gives it.
type revertView struct {
	VolumeID   string         `json:"volume_id"`
	SnapshotID string         `json:"snapshot_id"`
	Replaced   *view.Snapshot `json:"replaced"` // null if the volume's data was gone, or was discarded
}

func revertCommand() *cobra.Command {
	var discard bool
	cmd := &cobra.Command{
		Use:   "revert VOLUME SNAPSHOT",
		Short: "Put a snapshot's content back into its volume",
		Long: `Put a snapshot's content back into its volume, which keeps its ID and its size. Stop the workload first.
Its persistent mounts are taken off for the revert, and then made again.
What the volume holds now is kept as a new snapshot, so a revert can be undone by another. Delete that
snapshot when you no longer need it. If SNAPSHOT is on a standby, the volume is handed over to that node first.
If the disk has no room to keep what the volume holds now, the revert is refused, and asks for --discard-current.`,
		Example: "  hostpath-csi snapshot list notes\n  hostpath-csi volume revert notes notes-monday",
	}
	cmd.Flags().BoolVar(&discard, "discard-current", false, "keep no snapshot of what the volume holds now, and so need no room")
	command.BindJSON(cmd)
	return withVolume(cmd, client.Query{Certain: true}, func(cmd *cobra.Command, c *client.Client, volume *adminpb.Volume, args []string) error {
		snapshot, err := c.FindSnapshotOf(cmd.Context(), volume, args[1])
		if err != nil {
			return err
		}
		reverted, err := command.Call(cmd, "Reverting", c.Admin.Revert, &adminpb.RevertRequest{VolumeId: volume.GetId(), SnapshotId: snapshot.GetId(), DiscardCurrent: discard})
		if err != nil {
			return err
		}
		shown := revertView{VolumeID: volume.GetId(), SnapshotID: snapshot.GetId()}
		done := fmt.Sprintf("Volume %q is now as it was at %s.", volume.GetName(), view.LocalTime(view.FromUnix(snapshot.GetCreated())))
		if reverted.GetReplaced() != nil {
			shown.Replaced = new(view.SnapshotOf(reverted.GetReplaced()))
			done += fmt.Sprintf(" What it held until now is in snapshot %q.", shown.Replaced.Name)
		}
		return command.Line(cmd, shown, "%s", done)
	})
}
