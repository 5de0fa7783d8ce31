// Package command holds what the commands share: connecting to a driver, common flags, and output.
package command

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"os/signal"
	"slices"
	"strings"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/hostpath-csi/hostpath-csi/internal/cli/client"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/complete"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/display"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/exit"
)

// Body is the body of a command that talks to a driver.
type Body func(cmd *cobra.Command, c *client.Client, args []string) error

// WithDriver makes a command connect to a driver, and then run. Its usage line says how to check and complete its arguments.
func WithDriver(cmd *cobra.Command, run Body) *cobra.Command {
	BindEndpoint(cmd)
	cmd.Args = Operands
	if cmd.ValidArgsFunction == nil {
		cmd.ValidArgsFunction = complete.Operands
	}
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		ctx, stop := Interruptible(cmd.Context())
		defer stop()
		cmd.SetContext(ctx)
		c, err := client.Connect(cmd, client.TargetOf(cmd))
		if err != nil {
			return cmp.Or(ctx.Err(), exit.Errorf(exit.Unavailable, "%v", err))
		}
		defer c.Close()
		c.Warn = func(text string) { cmd.PrintErrln("Warning:", display.Text(text)) }
		return run(cmd, c, args)
	}
	return cmd
}

// Interruptible lets a first signal cancel the calls, which leaves time to remove a partial file.
func Interruptible(ctx context.Context) (context.Context, context.CancelFunc) {
	// Asking for an ignored signal would undo nohup.
	signals := slices.DeleteFunc([]os.Signal{os.Interrupt, syscall.SIGHUP}, signal.Ignored)
	ctx, stop := signal.NotifyContext(ctx, append(signals, syscall.SIGTERM)...)
	context.AfterFunc(ctx, stop)
	return ctx, stop
}

// BindEndpoint gives a command --endpoint.
func BindEndpoint(cmd *cobra.Command) {
	cmd.Flags().String("endpoint", "", "the driver's `SOCKET` (default: that of the driver on this machine)")
}

// BindNode gives a command --node, which narrows its client's scope.
func BindNode(cmd *cobra.Command, usage string) {
	cmd.Flags().String("node", "", usage)
	_ = cmd.RegisterFlagCompletionFunc("node", complete.Nodes)
}

// Help that several commands share.
const (
	LookOnNode = "look for the name only on this `NODE`"

	ReferenceHelp = `Give a whole name, a whole ID, or for a volume its Kubernetes claim as NAMESPACE/CLAIM, or its ID in Nomad with
or without NAMESPACE/. A name that means several is refused: then give the ID, or --node. While a node cannot be
asked, a name works with a warning, except to delete, forget or accept what that node has never had.`
)

// Group makes a command that only holds others. Left to cobra, a mistyped one would print help and succeed.
func Group(name, short string, commands ...*cobra.Command) *cobra.Command {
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

// Operands checks the number of arguments against the command's usage line, and names what is missing.
// There, [A] is optional and A... may be repeated.
func Operands(cmd *cobra.Command, args []string) error {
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

// ParseParameters reads the values of --param.
func ParseParameters(pairs []string) (map[string]string, error) {
	parameters := map[string]string{}
	for _, pair := range pairs {
		key, value, ok := strings.Cut(pair, "=")
		if !ok || key == "" {
			return nil, exit.Errorf(exit.Invalid, "--param %q is not of the form KEY=VALUE", pair)
		}
		if earlier, given := parameters[key]; given && earlier != value {
			return nil, exit.Errorf(exit.Invalid, "parameter %q is given twice, as %q and as %q", key, earlier, value)
		}
		parameters[key] = value
	}
	return parameters, nil
}
