// Package cli holds the commands of hostpath-csi.
package cli

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/hostpath-csi/hostpath-csi/internal/cli/display"
	"github.com/hostpath-csi/hostpath-csi/internal/support/version"
)

// Main runs the command line and returns its exit code.
func Main() int {
	ctx, args := context.Background(), os.Args[1:]
	root := rootCommand()
	if len(args) > 0 && (args[0] == remoteRun || args[0] == remotePlan) {
		if ctx = prepareRemote(ctx, root); args[0] == remotePlan {
			return printPlan(planRemote(ctx, root, args[1:]))
		}
		args = args[1:]
	}
	root.SetArgs(args)
	ran := false
	flagRun(root, &ran)
	cmd, err := root.ExecuteContextC(ctx)
	if err == nil {
		return 0
	}
	fmt.Fprintln(os.Stderr, "Error:", display.Text(message(err)))
	if !ran {
		fmt.Fprintf(os.Stderr, "See '%s --help'.\n", cmd.CommandPath())
		return exitInvalid
	}
	return exitCode(err)
}

func rootCommand() *cobra.Command {
	root := &cobra.Command{
		Use:   "hostpath-csi",
		Short: "Local volumes for Nomad and Kubernetes",
		Long: `hostpath-csi turns a node's own disks into CSI volumes. "serve" runs the driver, and most other
commands talk to it over its socket: that of --endpoint, $HOSTPATH_CSI_ENDPOINT or $CSI_ENDPOINT, else
that of the driver on this machine, also under Nomad or Kubernetes. With --json, sizes are in bytes and times in UTC.

` + exitHelp,
		Example: `  hostpath-csi serve &
  hostpath-csi volume create notes --size 1GiB
  hostpath-csi volume mount notes /mnt/notes`,
		Version:       version.String(),
		SilenceUsage:  true,
		SilenceErrors: true,
	}
	root.AddCommand(
		serveCommand(),
		statusCommand(),
		volumeCommand(),
		snapshotCommand(),
		backupCommand(),
		nodeCommand(),
		pluginCommand(),
		doctorCommand(),
		stateCommand(),
		thawCommand(),
		secretCommand(),
		completionCommand(),
		versionCommand(),
	)
	acceptDaysAndWeeks(root)
	return root
}

// flagRun tells cobra's own errors, which are all about usage, from those of a command.
func flagRun(cmd *cobra.Command, ran *bool) {
	if run := cmd.RunE; run != nil {
		cmd.RunE = func(cmd *cobra.Command, args []string) error {
			*ran = true
			return run(cmd, args)
		}
	}
	for _, sub := range cmd.Commands() {
		flagRun(sub, ran)
	}
}

// group makes a command that only holds others. Left to cobra, a mistyped one would print help and succeed.
func group(name, short string, commands ...*cobra.Command) *cobra.Command {
	cmd := &cobra.Command{
		Use:                        name,
		Short:                      short,
		SuggestionsMinimumDistance: 2,
		DisableFlagsInUseLine:      true,
		Args:                       noSuchCommand,
		RunE:                       func(cmd *cobra.Command, _ []string) error { return cmd.Help() },
	}
	// The flags of a mistyped command are unknown too, but are not the mistake.
	cmd.SetFlagErrorFunc(func(failed *cobra.Command, err error) error {
		if failed != cmd {
			return err
		}
		return cmp.Or(noSuchCommand(cmd, cmd.Flags().Args()), err)
	})
	for _, command := range commands {
		command.SuggestFor = append(command.SuggestFor, otherWords[command.Name()]...)
		cmd.SuggestFor = append(cmd.SuggestFor, command.Name())
	}
	cmd.AddCommand(commands...)
	return cmd
}

// otherWords are what other tools call each command.
var otherWords = map[string][]string{
	"create":  {"add", "new", "make", "clone", "take", "restore"},
	"list":    {"ls", "get", "status"},
	"inspect": {"show", "describe", "info", "get", "status"},
	"expand":  {"resize", "grow", "extend", "enlarge"},
	"delete":  {"rm", "remove", "destroy"},
	"forget":  {"deregister"},
	"export":  {"backup", "save", "dump"},
	"import":  {"restore", "load"},
}

func noSuchCommand(group *cobra.Command, args []string) error {
	if len(args) == 0 {
		return nil
	}
	if near := group.SuggestionsFor(args[0]); len(near) > 0 {
		return fmt.Errorf("%s has no command %q: did you mean %s?", group.Name(), args[0], strings.Join(slices.Compact(near), " or "))
	}
	return fmt.Errorf("%s has no command %q", group.Name(), args[0])
}

// operands checks the number of arguments against the command's usage line, and names what is missing.
// There, [A] is optional and A... may be repeated.
func operands(cmd *cobra.Command, args []string) error {
	names := strings.Fields(cmd.Use)[1:]
	if len(args) < len(names) && !strings.HasPrefix(names[len(args)], "[") {
		return fmt.Errorf("%s is missing: %s", strings.TrimSuffix(names[len(args)], "..."), cmd.UseLine())
	}
	if len(args) > len(names) && !strings.HasSuffix(cmd.Use, "...") {
		return fmt.Errorf("unexpected argument %q: %s", args[len(names)], cmd.UseLine())
	}
	for i, arg := range args {
		if arg == "" {
			return fmt.Errorf("argument %d is empty: %s", i+1, cmd.UseLine())
		}
	}
	return nil
}

func versionCommand() *cobra.Command {
	return &cobra.Command{
		Use:     "version",
		Short:   "Print the version of this binary",
		Example: "  hostpath-csi version",
		Args:    operands,
		RunE:    func(cmd *cobra.Command, _ []string) error { return say(cmd, "%s", version.String()) },
	}
}
