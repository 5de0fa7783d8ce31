package cli

import (
	"cmp"
	"errors"
	"os"
	"os/signal"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/spf13/cobra"

	"github.com/hostpath-csi/hostpath-csi/internal/api/admin/adminpb"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/client"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/command"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/display"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/exit"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/plugincheck"
)

// pluginView is a plugin across the cluster, as --json gives it.
type pluginView struct {
	Name     string          `json:"name"`
	Builtin  bool            `json:"builtin"`
	Versions []string        `json:"versions"`
	Healthy  int             `json:"healthy"`
	Expected int             `json:"expected"`
	Failures []pluginFailure `json:"failures"`
}

type pluginFailure struct {
	Node  string `json:"node"`
	Error string `json:"error"`
}

func tallyPlugins(nodes []*adminpb.Node) []*pluginView {
	views := []*pluginView{}
	byName := map[string]*pluginView{}
	for _, node := range nodes {
		for _, plugin := range node.GetPlugins() {
			shown := byName[plugin.GetName()]
			if shown == nil {
				shown = &pluginView{Name: plugin.GetName(), Builtin: plugin.GetBuiltin(), Versions: []string{}, Failures: []pluginFailure{}}
				byName[plugin.GetName()], views = shown, append(views, shown)
			}
			shown.Expected++
			if plugin.GetError() == "" {
				shown.Healthy++
			} else {
				shown.Failures = append(shown.Failures, pluginFailure{node.GetKey(), plugin.GetError()})
			}
			if plugin.GetVersion() != "" && !slices.Contains(shown.Versions, plugin.GetVersion()) {
				shown.Versions = append(shown.Versions, plugin.GetVersion())
			}
		}
	}
	slices.SortFunc(views, func(a, b *pluginView) int { return cmp.Compare(a.Name, b.Name) })
	return views
}

func pluginCommand() *cobra.Command {
	return command.Group("plugin", "List and test storage plugins", pluginListCommand(), pluginCheckCommand())
}

func pluginListCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "list",
		Short: "List the plugins of all nodes, with their health",
		Long: `List the plugins of all nodes. EXPECTED counts the answering nodes that have the plugin, and HEALTHY
those where it works. The first failure follows the table; --json gives each node's.`,
		Example: "  hostpath-csi plugin list",
	}
	command.BindJSON(cmd)
	return command.WithDriver(cmd, func(cmd *cobra.Command, c *client.Client, _ []string) error {
		nodes, err := c.Nodes(cmd.Context())
		if err != nil {
			return err
		}
		plugins := tallyPlugins(nodes)
		rows := [][]string{{"PLUGIN", "KIND", "VERSION", "HEALTHY", "EXPECTED"}}
		for _, p := range plugins {
			kind := "executable"
			if p.Builtin {
				kind = "built-in"
			}
			rows = append(rows, []string{p.Name, kind, strings.Join(p.Versions, ", "), strconv.Itoa(p.Healthy), strconv.Itoa(p.Expected)})
		}
		err = command.Table(cmd, plugins, rows)
		for _, p := range plugins {
			if len(p.Failures) > 0 && !command.WantsJSON(cmd) {
				command.Remark(cmd, "Plugin %s on %s: %s", p.Name, p.Failures[0].Node, p.Failures[0].Error)
			}
		}
		command.RemarkSilent(cmd, nodes)
		return err
	})
}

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
