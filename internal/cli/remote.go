package cli

import (
	"cmp"
	"context"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/hostpath-csi/hostpath-csi/internal/api/remotepb"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/archive"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/client"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/command"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/exit"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/homes"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/page/loopback"
	"github.com/hostpath-csi/hostpath-csi/internal/volume/ident"
)

// remoteNeeds is what a command needs beyond any one driver, when kubectl-hostpath or nomad-hostpath runs it.
type remoteNeeds struct {
	place  remotepb.Plan_Place // where it runs if --node does not say
	locate locator             // finds the node by the first operand
	stream remotepb.Plan_Stream
	file   int // which operand names the stream's file, from 1
}

// locator returns a node's key, or nothing if the command is going to fail anyway.
type locator func(context.Context, *client.Client, client.Query) string

var needsOf = map[string]remoteNeeds{
	"volume mount":     {locate: primaryOf},
	"volume unmount":   {locate: primaryOf},
	"volume expand":    {locate: primaryOf},
	"volume export":    {locate: primaryOf, stream: remotepb.Plan_OUTPUT, file: 2},
	"snapshot export":  {locate: holderOf, stream: remotepb.Plan_OUTPUT, file: 2},
	"snapshot get":     {locate: holderOf, stream: remotepb.Plan_OUTPUT, file: 3},
	"snapshot mount":   {locate: holderOf},
	"snapshot unmount": {locate: holderOf},
	"backup get":       {stream: remotepb.Plan_OUTPUT, file: 3},
	"volume import":    {stream: remotepb.Plan_INPUT, file: 2},
	"state backup":     {place: remotepb.Plan_ONLY_NODE, stream: remotepb.Plan_OUTPUT, file: 1},
	"state check":      {place: remotepb.Plan_ONLY_NODE},
	"plugin check":     {place: remotepb.Plan_ONLY_NODE},
	"node list":        {},
	"status":           {},
	"version":          {},
	"doctor":           {place: remotepb.Plan_EACH_NODE},
}

var changeOf = map[string]remotepb.Change_Action{
	"volume move":           remotepb.Change_MOVE,
	"volume promote":        remotepb.Change_PROMOTE,
	"volume standby add":    remotepb.Change_ADD_STANDBY,
	"volume standby remove": remotepb.Change_REMOVE_STANDBY,
	"node evacuate":         remotepb.Change_EVACUATE,
	"records update":        remotepb.Change_UPDATE_RECORDS,
}

func primaryOf(ctx context.Context, c *client.Client, q client.Query) string {
	if volume, err := c.FindVolume(ctx, q); err == nil {
		return homes.Primary(volume)
	}
	return ""
}

func holderOf(ctx context.Context, c *client.Client, q client.Query) string {
	snapshot, _ := c.FindSnapshot(ctx, q)
	return cmp.Or(snapshot.GetNodes()...)
}

// remoteRoot is the command line as kubectl-hostpath and nomad-hostpath offer it.
func remoteRoot() *cobra.Command {
	root := rootCommand()
	root.AddCommand(command.Group("records", "Keep the orchestrator's records of volumes right", &cobra.Command{
		Use:   "update [VOLUME]",
		Short: "Make the orchestrator's records name the homes of a volume, or of all",
		Long: `Make each PersistentVolume, or each of Nomad's volumes, name the nodes that are its volume's homes now. Run it after
you have turned the operator off, and on Nomad for a volume with mount_flags, which the operator cannot register again.`,
		Args: command.Operands,
		// The work is done on the user's machine, as after any command that changes homes.
		RunE: func(*cobra.Command, []string) error { return nil },
	}))
	prepareRemote(root)
	return root
}

// prepareRemote gives every command the flag --node, and takes away the one that would start a second driver.
func prepareRemote(root *cobra.Command) {
	for _, cmd := range root.Commands() {
		switch {
		case cmd.Name() == "serve":
			root.RemoveCommand(cmd)
		case cmd.HasSubCommands():
			prepareRemote(cmd)
		case cmd.Flags().Lookup("node") == nil:
			cmd.Flags().String("node", "", "run this on that `NODE`")
		}
	}
}

func (remoteServer) Prepare(ctx context.Context, req *remotepb.Command) (*remotepb.Plan, error) {
	root, args, plan := remoteRoot(), argumentsOf(req), new(remotepb.Plan)
	cmd, rest, err := root.Find(args)
	if err != nil || cmd.ParseFlags(rest) != nil || cmd.ValidateArgs(cmd.Flags().Args()) != nil {
		return plan, nil //nolint:nilerr // The command fails in the same way, or prints its help.
	}
	cmd.SetContext(ctx)
	c, err := client.Connect(cmd, client.TargetOf(cmd))
	if err == nil {
		defer c.Close()
		plan.Self, err = c.LocalKey(ctx)
	}
	if err != nil {
		return nil, status.Error(codes.Unavailable, exit.Message(err))
	}
	name, operands := nameOf(cmd), cmd.Flags().Args()
	needs, special := needsOf[name]
	if cmd.Flags().Changed(archive.FromDirFlag) {
		needs = remoteNeeds{place: remotepb.Plan_ONLY_NODE}
	}
	plan.Place, plan.Stream = needs.place, needs.stream
	plan.Force, _ = cmd.Flags().GetBool("force")
	if needs.file > 0 && needs.file <= len(operands) && operands[needs.file-1] != archive.StandardStream {
		plan.File = uint32(slices.Index(args, operands[needs.file-1]) + 1)
	}
	if special && c.Scope != "" {
		plan.Node = c.Scope
	} else if needs.locate != nil {
		plan.Node = needs.locate(ctx, c, client.Query{Match: operands[0]})
	}
	if plan.Node != "" {
		plan.Place = remotepb.Plan_NAMED_NODE
	}
	if dryRun, _ := cmd.Flags().GetBool("dry-run"); !dryRun {
		plan.Change = changeFor(name, operands, c.Scope)
	}
	return plan, nil
}

// isForPeople reports whether a command's standard output is messages, and none of the user's data or a script's.
func isForPeople(args []string) bool {
	cmd, rest, err := remoteRoot().Find(args)
	if err != nil || cmd.ParseFlags(rest) != nil {
		return true // It prints its help, which is no flag yet, or fails.
	}
	isStream := needsOf[nameOf(cmd)].stream == remotepb.Plan_OUTPUT
	return !isStream && !command.WantsJSON(cmd) && !slices.Contains([]string{"ls", "manifest", loopback.CommandName}, cmd.Name())
}

// nameOf returns a command's key in needsOf and changeOf.
func nameOf(cmd *cobra.Command) string {
	return strings.TrimPrefix(cmd.CommandPath(), cmd.Root().Name()+" ")
}

func changeFor(name string, operands []string, scope string) *remotepb.Change {
	action, changes := changeOf[name]
	switch {
	case !changes:
		return nil
	case action == remotepb.Change_EVACUATE:
		return &remotepb.Change{Action: action, Volume: new(remotepb.VolumeQuery), Node: ident.NodeKey(operands[0])}
	case action == remotepb.Change_UPDATE_RECORDS:
		return &remotepb.Change{Action: action, Volume: &remotepb.VolumeQuery{Match: cmp.Or(operands...), Scope: scope}}
	}
	return &remotepb.Change{Action: action, Volume: &remotepb.VolumeQuery{Match: operands[0], Scope: scope}, Node: ident.NodeKey(operands[1])}
}

func argumentsOf(req *remotepb.Command) []string {
	args := []string{} // For nil, cobra would take the process's own.
	for _, arg := range req.GetArgs() {
		args = append(args, string(arg))
	}
	return args
}
