// Package nodecmd holds the commands under "hostpath-csi node".
package nodecmd

import (
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/hostpath-csi/hostpath-csi/internal/api/admin/adminpb"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/client"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/command"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/view"
	"github.com/hostpath-csi/hostpath-csi/internal/volume/ident"
)

// Command returns "hostpath-csi node".
func Command() *cobra.Command {
	return command.Group("node", "List the cluster's nodes, evacuate one, and forget lost ones", listCommand(), evacuateCommand(), forgetCommand())
}

func forgetCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "forget NODE",
		Short: "Say that a node is gone for good",
		Long: `Tell every node that one is gone for good. It is then no longer reported as missing, and deletes of its
volumes and snapshots succeed, so that Nomad and Kubernetes can let go of them. A node that answers is refused.
Nothing on the node is touched: if it returns, all its volumes are listed again, the deleted ones too.`,
		Example: "  hostpath-csi node forget db3",
	}
	return command.WithDriver(cmd, func(cmd *cobra.Command, c *client.Client, args []string) error {
		key := ident.NodeKey(args[0])
		outcome, err := c.Admin.ForgetNode(cmd.Context(), &adminpb.ForgetNodeRequest{Key: key})
		if err != nil {
			return err
		}
		if !outcome.GetKnown() {
			c.Warn(fmt.Sprintf("no node had heard of %q: check that it is spelt as after the @ in its volumes' IDs", key))
		}
		if untold := outcome.GetUntold(); len(untold) > 0 {
			c.Warn("these have not been told, and will hear it from the others once they answer and are upgraded: " + strings.Join(untold, ", "))
		}
		return command.Say(cmd, "Forgot node %s, and told %s.", key, strings.Join(outcome.GetTold(), ", "))
	})
}

func listCommand() *cobra.Command {
	list := &cobra.Command{
		Use:   "list",
		Short: "List the nodes, with their capacity and health",
		Long: `List the nodes that the driver has discovered, its own, and those that hold something and are missing.
AVAILABLE is what can still be promised to volumes with an enforced size. --json also gives each disk.`,
		Example: "  hostpath-csi node list",
	}
	command.BindJSON(list)
	return command.WithDriver(list, func(cmd *cobra.Command, c *client.Client, _ []string) error {
		nodes, err := c.Nodes(cmd.Context())
		if err != nil {
			return err
		}
		inventories := client.AskEachNode(nodes, func(key string) (*adminpb.Inventory, error) {
			return c.Admin.GetInventory(cmd.Context(), &adminpb.GetInventoryRequest{Node: key, Count: true})
		})
		views := make([]view.Node, len(nodes))
		rows := [][]string{{"NODE", "ADDRESS", "VERSION", "VOLUMES", "CAPACITY", "AVAILABLE", "STATUS"}}
		for i, node := range nodes {
			views[i] = view.NodeOf(node, inventories[i])
			rows = append(rows, views[i].Row())
		}
		defer command.RemarkSilent(cmd, nodes)
		return command.Table(cmd, views, rows)
	})
}
