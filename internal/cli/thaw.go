package cli

import (
	"errors"

	"github.com/hashicorp/go-hclog"
	"github.com/spf13/cobra"

	"github.com/hostpath-csi/hostpath-csi/internal/cli/command"
	"github.com/hostpath-csi/hostpath-csi/internal/server"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/attach"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/disk"
)

func thawCommand() *cobra.Command {
	var layout disk.Layout
	cmd := &cobra.Command{
		Use:   "thaw",
		Short: "Thaw what a killed driver has left frozen",
		Long: `Thaw the filesystems that a driver had frozen for a snapshot when it was killed together with its helper process,
as by a kill of its whole control group. The driver's next start does the same, and the systemd unit runs this
whenever the driver ends. The freezes of a running driver and of other programs are left alone.`,
		Example: "  hostpath-csi thaw",
		Args:    command.Operands,
		PreRunE: applyEnvironment,
		RunE: func(*cobra.Command, []string) error {
			if !attach.ThawLeftovers(layout.RunDir(), hclog.Default()) {
				return errors.New("a filesystem may still be frozen: run \"fsfreeze -u\" on its mount")
			}
			return nil
		},
	}
	cmd.Flags().StringVar(&layout.DataDir, "data-dir", server.DefaultDataDir(), "the driver's data `DIR`")
	return cmd
}
