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

func pluginCheckCommand() *cobra.Command {
	cfg := plugincheck.Config{Bytes: 512 << 20}
	var params []string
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
		RunE: func(cmd *cobra.Command, args []string) error { return checkPlugin(cmd, args[0], params, cfg) },
	}
	flags := cmd.Flags()
	flags.Var((*display.Size)(&cfg.Bytes), "size", "the size of the test volumes")
	flags.StringArrayVar(&params, "param", nil, "a parameter for the plugin, as `KEY=VALUE`; repeatable")
	flags.StringVar(&cfg.Dir, "dir", "", "make the scratch directory in `DIR` (default: $TMPDIR, else /tmp)")
	flags.DurationVar(&cfg.Timeout, "plugin-timeout", time.Minute, "how long a create or delete may take")
	command.BindJSON(cmd)
	return cmd
}

func checkPlugin(cmd *cobra.Command, file string, params []string, cfg plugincheck.Config) (err error) {
	cfg.File = file
	if cfg.Parameters, err = command.ParseParameters(params); err != nil {
		return err
	}
	if cfg.Bytes <= 0 || cfg.Bytes > 1<<60 || cfg.Timeout <= 0 {
		return exit.Errorf(exit.Invalid, "--size must be between 1 byte and 1 EiB, and --plugin-timeout above zero")
	}
	ctx, stop := signal.NotifyContext(cmd.Context(), os.Interrupt, syscall.SIGTERM, syscall.SIGHUP)
	defer stop()
	results, err := plugincheck.Run(ctx, cfg)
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
