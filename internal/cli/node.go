package cli

import (
	"cmp"
	"fmt"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/hostpath-csi/hostpath-csi/internal/api/admin/adminpb"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/display"
	"github.com/hostpath-csi/hostpath-csi/internal/volume/ident"
)

// nodeView is a node as --json gives it. Of one that did not answer, little but the error is known.
type nodeView struct {
	Node      string     `json:"node"`
	Address   string     `json:"address"`
	Error     string     `json:"error"`
	Missing   bool       `json:"missing"` // it holds something, and is no longer discovered
	Local     bool       `json:"local"`
	Pool      string     `json:"pool"`
	Version   string     `json:"version"`
	Volumes   int64      `json:"volumes"`
	Replaying int64      `json:"replaying"`
	Disks     []diskView `json:"disks"`
}

type diskView struct {
	Name           string        `json:"name"`
	Dir            string        `json:"dir"`
	TotalBytes     display.Size  `json:"total_bytes"`
	FreeBytes      display.Size  `json:"free_bytes"`
	ReservedBytes  display.Size  `json:"reserved_bytes"`
	AvailableBytes display.Size  `json:"available_bytes"`
	Problems       []problemView `json:"problems"`
}

func viewNode(node *adminpb.Node, inventory *adminpb.Inventory) nodeView {
	view := nodeView{
		Node: node.GetKey(), Address: node.GetAddress(), Error: node.GetError(), Missing: node.GetMissing(), Local: node.GetLocal(), Pool: node.GetPool(),
		Version: node.GetVersion(), Volumes: inventory.GetVolumes(), Replaying: inventory.GetReplaying(), Disks: []diskView{},
	}
	for _, d := range node.GetDisks() {
		view.Disks = append(view.Disks, diskView{
			Name: d.GetName(), Dir: d.GetDir(), Problems: viewProblems(d.GetProblems()),
			TotalBytes: display.Size(d.GetTotalBytes()), FreeBytes: display.Size(d.GetFreeBytes()),
			ReservedBytes: display.Size(d.GetReservedBytes()), AvailableBytes: display.Size(d.GetAvailableBytes()),
		})
	}
	return view
}

func (n nodeView) row() []string {
	if n.Missing {
		return []string{n.Node, n.Address, "", "", "", "", "missing"}
	}
	if n.Error != "" {
		return []string{n.Node, n.Address, "", "", "", "", "unavailable"}
	}
	var total, available display.Size
	var notes []string
	for _, disk := range n.Disks {
		total, available = total+disk.TotalBytes, available+disk.AvailableBytes
		for _, problem := range disk.Problems {
			notes = append(notes, fmt.Sprintf("%s (%s)", problem.Reason, disk.Name))
		}
	}
	if n.Replaying > 0 {
		notes = append(notes, fmt.Sprintf("replaying %d", n.Replaying))
	}
	return []string{
		n.Node, n.Address, n.Version, strconv.FormatInt(n.Volumes, 10), total.String(), available.String(),
		cmp.Or(strings.Join(notes, ", "), "ok"),
	}
}

// remarkSilent tells why nodes did not answer.
func remarkSilent(cmd *cobra.Command, nodes []*adminpb.Node) {
	for _, node := range nodes {
		if node.GetError() != "" {
			remark(cmd, "%s is unavailable: %s", cmp.Or(node.GetKey(), node.GetAddress()), node.GetError())
		}
	}
}

func nodeCommand() *cobra.Command {
	return group("node", "List the cluster's nodes, evacuate one, and forget lost ones", nodeListCommand(), nodeEvacuateCommand(), nodeForgetCommand())
}

func nodeForgetCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "forget NODE",
		Short: "Say that a node is gone for good",
		Long: `Tell every node that one is gone for good. It is then no longer reported as missing, and deletes of its
volumes and snapshots succeed, so that Nomad and Kubernetes can let go of them. A node that answers is refused.
Nothing on the node is touched: if it returns, all its volumes are listed again, the deleted ones too.`,
		Example:           "  hostpath-csi node forget db3",
		ValidArgsFunction: completeInOrder(complete(nodeKeys)),
	}
	return withDriver(cmd, func(cmd *cobra.Command, c *client, args []string) error {
		key := ident.NodeKey(args[0])
		outcome, err := c.admin.ForgetNode(cmd.Context(), &adminpb.ForgetNodeRequest{Key: key})
		if err != nil {
			return needsUpgrade(err, "forget a node")
		}
		if !outcome.GetKnown() {
			c.warn(fmt.Sprintf("no node had heard of %q: check that it is spelt as after the @ in its volumes' IDs", key))
		}
		if untold := outcome.GetUntold(); len(untold) > 0 {
			c.warn("these have not been told, and will hear it from the others once they answer and are upgraded: " + strings.Join(untold, ", "))
		}
		return say(cmd, "Forgot node %s, and told %s.", key, strings.Join(outcome.GetTold(), ", "))
	})
}

func nodeListCommand() *cobra.Command {
	var json jsonFlag
	list := &cobra.Command{
		Use:   "list",
		Short: "List the nodes, with their capacity and health",
		Long: `List the nodes that the driver has discovered, its own, and those that hold something and are missing.
AVAILABLE is what can still be promised to volumes with an enforced size. --json also gives each disk.`,
		Example: "  hostpath-csi node list",
	}
	json.bind(list)
	return withDriver(list, func(cmd *cobra.Command, c *client, _ []string) error {
		cluster, err := c.admin.ListNodes(cmd.Context(), &adminpb.ListNodesRequest{})
		if err != nil {
			return err
		}
		views := make([]nodeView, len(cluster.GetNodes()))
		eachNode(cluster.GetNodes(), func(i int, node *adminpb.Node) {
			var inventory *adminpb.Inventory
			if node.GetError() == "" {
				var err error
				if inventory, err = c.admin.GetInventory(cmd.Context(), &adminpb.GetInventoryRequest{Node: node.GetKey(), Count: true}); err != nil {
					node.Error = message(err)
				}
			}
			views[i] = viewNode(node, inventory)
		})
		rows := [][]string{{"NODE", "ADDRESS", "VERSION", "VOLUMES", "CAPACITY", "AVAILABLE", "STATUS"}}
		for _, view := range views {
			rows = append(rows, view.row())
		}
		defer remarkSilent(cmd, cluster.GetNodes())
		return json.table(cmd, views, rows)
	})
}
