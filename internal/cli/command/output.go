package command

import (
	"cmp"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/hostpath-csi/hostpath-csi/internal/api/admin/adminpb"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/display"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/view"
)

// RemarkSilent tells why nodes did not answer.
func RemarkSilent(cmd *cobra.Command, nodes []*adminpb.Node) {
	for _, node := range nodes {
		if node.GetError() != "" {
			Remark(cmd, "%s is unavailable: %s", cmp.Or(node.GetKey(), node.GetAddress()), node.GetError())
		}
	}
}

// Say writes one line of a command's result.
func Say(cmd *cobra.Command, format string, args ...any) error {
	_, err := fmt.Fprintln(cmd.OutOrStdout(), display.Line(fmt.Sprintf(format, args...)))
	return err
}

// Remark writes one line that is no part of the result.
func Remark(cmd *cobra.Command, format string, args ...any) {
	cmd.PrintErrln(display.Line(fmt.Sprintf(format, args...)))
}

// BindJSON gives a command --json, which chooses between output for people and for scripts.
func BindJSON(cmd *cobra.Command) { cmd.Flags().Bool("json", false, "print JSON") }

// WantsJSON reports whether --json was given.
func WantsJSON(cmd *cobra.Command) bool {
	json, _ := cmd.Flags().GetBool("json")
	return json
}

// Table writes the value as JSON, or else the rows.
func Table(cmd *cobra.Command, value any, rows [][]string) error {
	if WantsJSON(cmd) {
		return display.JSON(cmd.OutOrStdout(), value)
	}
	return display.Table(cmd.OutOrStdout(), rows)
}

// Line writes the value as JSON, or else the text.
func Line(cmd *cobra.Command, value any, format string, args ...any) error {
	if WantsJSON(cmd) {
		return display.JSON(cmd.OutOrStdout(), value)
	}
	return Say(cmd, format, args...)
}

// AnnounceVolume prints a volume that has just been made.
func AnnounceVolume(cmd *cobra.Command, volume *adminpb.Volume) error {
	shown := view.VolumeOf(volume)
	text := fmt.Sprintf("Volume %q is ready: %s, plugin %s, size %s.", shown.Name, shown.ID, shown.Plugin, shown.Size())
	if !shown.IsOnlyOnOrigin() {
		text += " " + view.Location(volume)
	}
	return Line(cmd, shown, "%s", text)
}
