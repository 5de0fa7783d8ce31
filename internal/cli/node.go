package cli

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/hostpath-csi/hostpath-csi/internal/admin/adminpb"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/display"
)

// nodeView is a node as --json gives it. Of one that did not answer, little but the error is known.
type nodeView struct {
	Node      string       `json:"node"`
	Address   string       `json:"address"`
	Error     string       `json:"error"`
	Version   string       `json:"version"`
	Volumes   int64        `json:"volumes"`
	Replaying int64        `json:"replaying"`
	Disks     []diskView   `json:"disks"`
	Plugins   []nodePlugin `json:"plugins"`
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

type nodePlugin struct {
	Name    string `json:"name"`
	Version string `json:"version"`
	Builtin bool   `json:"builtin"`
	Error   string `json:"error"`
}

// nodes describes every member of the cluster.
func (c *client) nodes(ctx context.Context) ([]nodeView, error) {
	list, err := c.admin.ListNodes(ctx, &adminpb.ListNodesRequest{})
	if err != nil {
		return nil, err
	}
	views := make([]nodeView, len(list.GetMembers()))
	eachMember(list.GetMembers(), func(i int, member *adminpb.Member) {
		view := nodeView{Node: member.GetKey(), Address: member.GetAddress(), Error: member.GetError(), Disks: []diskView{}, Plugins: []nodePlugin{}}
		if view.Error == "" {
			if node, err := c.admin.GetNode(ctx, &adminpb.GetNodeRequest{Node: view.Node}); err != nil {
				view.Error = message(err)
			} else {
				view.fill(node)
			}
		}
		views[i] = view
	})
	slices.SortFunc(views, func(a, b nodeView) int { return cmp.Or(cmp.Compare(a.Node, b.Node), cmp.Compare(a.Address, b.Address)) })
	return views, ctx.Err()
}

func (n *nodeView) fill(node *adminpb.Node) {
	n.Version, n.Volumes, n.Replaying = node.GetVersion(), node.GetVolumes(), node.GetReplaying()
	for _, d := range node.GetDisks() {
		n.Disks = append(n.Disks, diskView{
			Name: d.GetName(), Dir: d.GetDir(), Problems: viewProblems(d.GetProblems()),
			TotalBytes: display.Size(d.GetTotalBytes()), FreeBytes: display.Size(d.GetFreeBytes()),
			ReservedBytes: display.Size(d.GetReservedBytes()), AvailableBytes: display.Size(d.GetAvailableBytes()),
		})
	}
	for _, p := range node.GetPlugins() {
		n.Plugins = append(n.Plugins, nodePlugin{p.GetName(), p.GetVersion(), p.GetBuiltin(), p.GetError()})
	}
}

func (n nodeView) row() []string {
	if n.Error != "" {
		return []string{n.Node, n.Address, "", "", "", "", "unreachable"}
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
func remarkSilent(cmd *cobra.Command, nodes []nodeView) {
	for _, node := range nodes {
		if node.Error != "" {
			remark(cmd, "No answer from %s: %s", cmp.Or(node.Node, node.Address), node.Error)
		}
	}
}

func nodeCommand() *cobra.Command {
	var json jsonFlag
	list := &cobra.Command{
		Use:   "list",
		Short: "List the nodes, with their capacity and health",
		Long: `List the nodes that the driver has discovered, and its own. AVAILABLE is what can still be promised
to volumes with an enforced size. --json also gives each disk and each plugin.`,
		Example: "  hostpath-csi node list",
	}
	json.bind(list)
	return group("node", "List the cluster's nodes", withDriver(list, func(cmd *cobra.Command, c *client, _ []string) error {
		nodes, err := c.nodes(cmd.Context())
		if err != nil {
			return err
		}
		rows := [][]string{{"NODE", "ADDRESS", "VERSION", "VOLUMES", "CAPACITY", "AVAILABLE", "STATUS"}}
		for _, node := range nodes {
			rows = append(rows, node.row())
		}
		defer remarkSilent(cmd, nodes)
		return json.table(cmd, nodes, rows)
	}))
}
