package cli

import (
	"fmt"

	"github.com/spf13/cobra"

	"github.com/hostpath-csi/hostpath-csi/internal/cli/command"
	"github.com/hostpath-csi/hostpath-csi/internal/cluster/secret"
)

func secretCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "secret",
		Short: "Print a new secret for --peer-secret-file",
		Long: `Print a new random secret for --peer-secret-file.

Whoever has the secret can read and delete every volume of the cluster. To rotate it, add the new one
as another line on every instance, then remove the old line. No restart is needed.`,
		Example: "  (umask 077; hostpath-csi secret > /etc/hostpath-csi/peer-secret)",
		Args:    command.Operands,
		RunE: func(cmd *cobra.Command, _ []string) error {
			_, err := fmt.Fprintln(cmd.OutOrStdout(), secret.Generate())
			return err
		},
	}
}
