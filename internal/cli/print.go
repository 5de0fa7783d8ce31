package cli

import (
	"github.com/spf13/cobra"

	"github.com/hostpath-csi/hostpath-csi/internal/cli/command"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/exit"
	"github.com/hostpath-csi/hostpath-csi/internal/cluster/secret"
	"github.com/hostpath-csi/hostpath-csi/internal/support/version"
)

// These commands print a text, and need no driver.

func secretCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "secret",
		Short: "Print a new secret for --peer-secret-file",
		Long: `Print a new random secret for --peer-secret-file.

Whoever has the secret can read and delete every volume of the cluster. To rotate it, add the new one
as another line on every instance, then remove the old line. No restart is needed.`,
		Example: "  (umask 077; hostpath-csi secret > /etc/hostpath-csi/peer-secret)",
		Args:    command.Operands,
		RunE:    func(cmd *cobra.Command, _ []string) error { return command.Say(cmd, "%s", secret.Generate()) },
	}
}

func versionCommand() *cobra.Command {
	return &cobra.Command{
		Use:     "version",
		Short:   "Print the version of this binary",
		Example: "  hostpath-csi version",
		Args:    command.Operands,
		RunE:    func(cmd *cobra.Command, _ []string) error { return command.Say(cmd, "%s", version.String()) },
	}
}

func completionCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "completion SHELL",
		Short: "Print the completion script for bash, zsh or fish",
		Long: `Print the completion script for bash, zsh or fish. It completes commands and flags, and asks the driver
for the names of volumes, snapshots, nodes and plugins. For bash it needs the package bash-completion.`,
		Example:   "  source <(hostpath-csi completion bash)\n  hostpath-csi completion fish | source",
		ValidArgs: []string{"bash", "zsh", "fish"},
		Args:      command.Operands,
		RunE: func(cmd *cobra.Command, args []string) error {
			switch root, out := cmd.Root(), cmd.OutOrStdout(); args[0] {
			case "bash":
				return root.GenBashCompletionV2(out, true)
			case "zsh":
				return root.GenZshCompletion(out)
			case "fish":
				return root.GenFishCompletion(out, true)
			default:
				return exit.Errorf(exit.Invalid, "there is no script for %q: give bash, zsh or fish", args[0])
			}
		},
	}
}
