package cli

import (
	"errors"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/spf13/cobra"

	"github.com/hostpath-csi/hostpath-csi/internal/cli/command"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/display"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/exit"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/plugincheck"
)

type pluginCheckFlags struct {
	size    display.Size
	params  []string
	dir     string
	timeout time.Duration
}

func pluginCheckCommand() *cobra.Command {
	f := pluginCheckFlags{size: 512 << 20}
	cmd := &cobra.Command{
		Use:   "check FILE",
		Short: "Test an executable plugin against the protocol",
		Long: `Run a plugin as the driver would, in a scratch directory: fingerprint, create, create again, create after
its mounts are gone, a second volume, growth to twice the size, delete and delete again. No driver is needed.

The plugin really runs, with your privileges. One that mounts needs root, or for tmpfs "unshare -rm".

` + display.SizeHelp,
		Example: `  hostpath-csi plugin check ./my-plugin
  sudo hostpath-csi plugin check examples/plugins/loopfs --size 1GiB --param filesystem=xfs`,
		Args: command.Operands,
		RunE: func(cmd *cobra.Command, args []string) error { return f.check(cmd, args[0]) },
	}
	flags := cmd.Flags()
	flags.Var(command.VolumeSize{Size: &f.size}, "size", "the size of the test volumes")
	flags.StringArrayVar(&f.params, "param", nil, "a parameter for the plugin, as `KEY=VALUE`; repeatable")
	flags.StringVar(&f.dir, "dir", "", "make the scratch directory in `DIR` (default: $TMPDIR, else /tmp)")
	flags.DurationVar(&f.timeout, "plugin-timeout", time.Minute, "how long a create or delete may take")
	command.BindJSON(cmd)
	return cmd
}

func (f *pluginCheckFlags) check(cmd *cobra.Command, file string) error {
	parameters, err := command.ParseParameters(f.params)
	if err != nil {
		return err
	}
	if f.size <= 0 || f.size > 1<<60 || f.timeout <= 0 {
		return exit.Errorf(exit.Invalid, "--size must be between 1 byte and 1 EiB, and --plugin-timeout above zero")
	}
	ctx, stop := signal.NotifyContext(cmd.Context(), os.Interrupt, syscall.SIGTERM, syscall.SIGHUP)
	defer stop()
	results, err := plugincheck.Run(ctx, plugincheck.Config{
		File: file, Parameters: parameters, Bytes: int64(f.size), Timeout: f.timeout, Dir: f.dir,
	})
	if errors.Is(err, plugincheck.ErrNoPlugin) {
		return exit.Errorf(exit.Invalid, "%s", err)
	}
	if results == nil {
		return err
	}
	rows := [][]string{{"CHECK", "RESULT", "DETAIL"}}
	for _, r := range results {
		rows = append(rows, []string{r.Check, string(r.Status), r.Detail})
	}
	if err = errors.Join(command.Table(cmd, results, rows), err); err == nil && !plugincheck.Passed(results) {
		return exit.Errorf(exit.Failed, "plugin %q failed the check", file)
	}
	return err
}
