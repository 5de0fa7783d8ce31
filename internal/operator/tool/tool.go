// Package tool is kubectl-hostpath and nomad-hostpath. They run a command of hostpath-csi from the user's own machine,
// in the driver on the right node, with the user's own credentials.
//
// The tool does not know the driver's commands. It starts "hostpath-csi remote-serve" through the orchestrator's exec,
// and asks it where a command must run, which argument is a file on this machine, and whether homes will change. If
// they do and no operator runs, the tool also changes the orchestrator's records.
package tool

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/hostpath-csi/hostpath-csi/internal/cli/display"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/exit"
)

// flavor is the tool for one orchestrator.
type flavor struct {
	name, command, usage string
	options              []string
	open                 func(options map[string]string) (orchestrator, error)
}

var flavors = []flavor{
	{"kubectl", "kubectl hostpath", "[--context C] [--kubeconfig F] [--namespace N] [--release R] COMMAND...",
		[]string{"--context", "--kubeconfig", "--namespace", "--release"}, openKubernetes},
	{"nomad", "nomad-hostpath", "[--namespace N] [--job J] COMMAND...", []string{"--namespace", "--job"}, openNomad},
}

const about = `Runs a command of hostpath-csi in the driver on the right node. The options say where the driver is, and come first.
The FILE of an export, an import or a state backup is a file on this machine.`

// orchestrator is what differs between Kubernetes and Nomad.
type orchestrator interface {
	// drivers lists those that count as running, of which there is at least one. Some may be on a dead node.
	drivers(context.Context) ([]driver, error)
	// serve runs "hostpath-csi remote-serve" in a driver, on a connection. It returns nil if that seems to have ended well.
	serve(ctx context.Context, d driver, conn io.ReadWriter, stderr io.Writer) error
	recordKeeper
}

// driver is a pod or an allocation.
type driver struct{ id, nodeName, nodeID string }

// Main runs the tool if the program has one of its names, and returns the exit code.
func Main(args []string) (code int, ran bool) {
	for _, f := range flavors {
		if strings.HasPrefix(filepath.Base(args[0]), f.name) {
			return f.main(args[1:]), true
		}
	}
	return 0, false
}

// Commands returns the tools as subcommands.
func Commands() (commands []*cobra.Command) {
	for _, f := range flavors {
		commands = append(commands, &cobra.Command{
			Use: f.name + " COMMAND...", Short: "Run a command in the driver, as " + f.name + "-hostpath does", Long: about,
			DisableFlagParsing: true,
			Run:                func(_ *cobra.Command, args []string) { os.Exit(f.main(args)) },
		})
	}
	return commands
}

func (f flavor) main(args []string) int {
	// A first signal leaves time to remove a partial file. Asking for an ignored signal would undo nohup.
	signals := slices.DeleteFunc([]os.Signal{os.Interrupt, syscall.SIGHUP}, signal.Ignored)
	ctx, stop := signal.NotifyContext(context.Background(), append(signals, syscall.SIGTERM)...)
	defer stop()
	context.AfterFunc(ctx, stop)
	return report(f.run(ctx, args))
}

func (f flavor) run(ctx context.Context, typed []string) error {
	options, args, err := f.parseOptions(typed)
	if err != nil {
		return err
	}
	if len(args) == 0 || slices.Contains([]string{"-h", "--help"}, args[0]) {
		fmt.Printf("Usage: %s %s\n\n%s\nThe command \"help\" lists the commands.\n", f.command, f.usage, about)
		return nil
	}
	o, err := f.open(options)
	if err != nil {
		return err
	}
	drivers, err := o.drivers(ctx)
	if err != nil {
		return err
	}
	slices.SortFunc(drivers, func(a, b driver) int { return cmp.Compare(a.nodeName, b.nodeName) })
	tool := strings.Join(append([]string{f.command}, typed[:len(typed)-len(args)]...), " ")
	return invocation{o, drivers, tool, args}.run(ctx)
}

// parseOptions takes the tool's own options off the front. All that follows is the driver's to parse.
func (f flavor) parseOptions(args []string) (options map[string]string, rest []string, _ error) {
	options = map[string]string{}
	for len(args) > 0 {
		name, value, hasValue := strings.Cut(args[0], "=")
		if name == "-n" {
			name = "--namespace"
		}
		if !slices.Contains(f.options, name) {
			break
		}
		if args = args[1:]; !hasValue {
			if len(args) == 0 {
				return nil, nil, exit.Errorf(exit.Invalid, "%s needs a value", name)
			}
			value, args = args[0], args[1:]
		}
		options[name] = value
	}
	return options, args, nil
}

// exited is the exit code of a failure that the user has already been told of.
type exited int

func (e exited) Error() string { return fmt.Sprintf("exit code %d", int(e)) }

// report tells the user of an error, and returns its exit code.
func report(err error) int {
	if err == nil {
		return 0
	}
	if code, told := errors.AsType[exited](err); told {
		return int(code)
	}
	remark("Error: %s", exit.Message(err))
	return exit.Code(err)
}

func remark(format string, args ...any) {
	fmt.Fprintln(os.Stderr, display.Text(fmt.Sprintf(format, args...)))
}

func errNoDriver(namespace string) error {
	return exit.Errorf(exit.Unavailable, "no driver runs in the namespace %s: give its own with --namespace, before the command", namespace)
}
