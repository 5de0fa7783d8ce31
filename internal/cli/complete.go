package cli

import (
	"context"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/hostpath-csi/hostpath-csi/internal/api/admin/adminpb"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/display"
	"github.com/hostpath-csi/hostpath-csi/internal/volume/ident"
)

const completionTimeout = 3 * time.Second

func completionCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "completion SHELL",
		Short: "Print the completion script for bash, zsh or fish",
		Long: `Print the completion script for bash, zsh or fish. It completes commands and flags, and asks the driver
for the names of volumes, snapshots, nodes and plugins. For bash it needs the package bash-completion.`,
		Example:   "  source <(hostpath-csi completion bash)\n  hostpath-csi completion fish | source",
		ValidArgs: []string{"bash", "zsh", "fish"},
		Args:      operands,
		RunE: func(cmd *cobra.Command, args []string) error {
			switch root, out := cmd.Root(), cmd.OutOrStdout(); args[0] {
			case "bash":
				return root.GenBashCompletionV2(out, true)
			case "zsh":
				return root.GenZshCompletion(out)
			case "fish":
				return root.GenFishCompletion(out, true)
			default:
				return failf(exitInvalid, "there is no script for %q: give bash, zsh or fish", args[0])
			}
		},
	}
}

// words asks a driver for what may be typed next. Whatever it cannot learn is left out.
type words func(ctx context.Context, c *client) []string

func complete(sources ...words) cobra.CompletionFunc {
	return func(cmd *cobra.Command, _ []string, typed string) ([]cobra.Completion, cobra.ShellCompDirective) {
		want := wanted(cmd)
		want.atOnce = true
		c, err := connect(cmd, want)
		if err != nil {
			return nil, cobra.ShellCompDirectiveNoFileComp
		}
		defer c.close()
		ctx, cancel := context.WithTimeout(cmd.Context(), completionTimeout)
		defer cancel()
		var offered []string
		for _, source := range sources {
			offered = append(offered, source(ctx, c)...)
		}
		offered = slices.DeleteFunc(offered, func(word string) bool { return word == "" || !strings.HasPrefix(word, typed) })
		slices.Sort(offered)
		return slices.Compact(offered), cobra.ShellCompDirectiveNoFileComp
	}
}

// completeInOrder completes each argument by its own function.
func completeInOrder(each ...cobra.CompletionFunc) cobra.CompletionFunc {
	return func(cmd *cobra.Command, args []string, typed string) ([]cobra.Completion, cobra.ShellCompDirective) {
		if len(args) >= len(each) {
			return nil, cobra.ShellCompDirectiveNoFileComp
		}
		return each[len(args)](cmd, args, typed)
	}
}

var (
	completeFiles = cobra.FixedCompletions(nil, cobra.ShellCompDirectiveDefault)
	completeDirs  = cobra.FixedCompletions(nil, cobra.ShellCompDirectiveFilterDirs)
)

// isPlain reports whether a word means nothing to a shell or a terminal. Completion scripts expand what they are given.
func isPlain(word string) bool {
	return display.Line(word) == word && !strings.HasPrefix(word, "-") && !strings.ContainsAny(word, " !\"#$&'()*:;<>?[\\]^`{|}~")
}

// references offers each item's name, or its ID where the name would not do.
func references[T named](items []T) []string {
	holders := map[string]int{}
	for _, item := range items {
		holders[item.GetName()]++
	}
	refs := make([]string, len(items))
	for i, item := range items {
		_, likeID := ownerOf(item.GetName())
		if refs[i] = item.GetName(); likeID || !isPlain(refs[i]) || holders[refs[i]] > 1 {
			refs[i] = item.GetId()
		}
	}
	return refs
}

func volumeNames(ctx context.Context, c *client) []string {
	volumes, _ := c.gatherVolumes(ctx, query{})
	names := references(volumes)
	for _, volume := range volumes {
		if isPlain(volume.GetClaim()) {
			names = append(names, volume.GetClaim())
		}
	}
	return names
}

func deletedVolumeNames(ctx context.Context, c *client) []string {
	volumes, _ := c.gatherVolumes(ctx, query{deleted: true})
	return references(volumes)
}

func snapshotNames(ctx context.Context, c *client) []string {
	snapshots, _ := gather(ctx, c, c.snapshotsOn, query{})
	return references(snapshots)
}

func nodeKeys(ctx context.Context, c *client) (keys []string) {
	nodes, _ := c.admin.ListNodes(ctx, &adminpb.ListNodesRequest{})
	for _, node := range nodes.GetNodes() {
		keys = append(keys, node.GetKey())
	}
	return keys
}

// completeOtherHomes offers the homes of the volume that is the first argument, but for its primary.
func completeOtherHomes(cmd *cobra.Command, args []string, typed string) ([]cobra.Completion, cobra.ShellCompDirective) {
	return complete(func(ctx context.Context, c *client) []string {
		volume, err := c.findVolume(ctx, query{match: args[0]})
		if err != nil {
			return nil
		}
		return nodesOf(homesOf(volume)[1:])
	})(cmd, args, typed)
}

// completeDisks offers the disks of the node that is the second argument, or else those of all nodes.
func completeDisks(cmd *cobra.Command, args []string, typed string) ([]cobra.Completion, cobra.ShellCompDirective) {
	return complete(func(ctx context.Context, c *client) (names []string) {
		nodes, _ := c.admin.ListNodes(ctx, &adminpb.ListNodesRequest{})
		for _, node := range nodes.GetNodes() {
			for _, disk := range node.GetDisks() {
				if isPlain(disk.GetName()) && (len(args) < 2 || ident.NodeKey(args[1]) == node.GetKey()) {
					names = append(names, disk.GetName())
				}
			}
		}
		return names
	})(cmd, args, typed)
}

func pluginNames(ctx context.Context, c *client) (names []string) {
	nodes, _ := c.admin.ListNodes(ctx, &adminpb.ListNodesRequest{})
	for _, plugin := range tallyPlugins(nodes.GetNodes()) {
		if isPlain(plugin.Name) {
			names = append(names, plugin.Name)
		}
	}
	return names
}
