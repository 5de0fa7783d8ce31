package cli

import (
	"github.com/spf13/cobra"

	"github.com/hostpath-csi/hostpath-csi/internal/cli/command"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/exit"
)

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
