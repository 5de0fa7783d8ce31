package cli

import (
	"cmp"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/hostpath-csi/hostpath-csi/internal/api/admin/adminpb"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/client"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/command"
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
