package cli

import (
	"cmp"
	"context"
	"net"
	"os"
	"os/signal"
	"slices"
	"syscall"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/spf13/cobra"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"

	"github.com/hostpath-csi/hostpath-csi/internal/api/admin/adminpb"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/display"
	"github.com/hostpath-csi/hostpath-csi/internal/cluster/transport"
	"github.com/hostpath-csi/hostpath-csi/internal/volume/ident"
)

const retryPause = 500 * time.Millisecond

// client is a connection to a driver.
type client struct {
	conn       *grpc.ClientConn
	admin      adminpb.AdminClient
	controller csi.ControllerClient
	groups     csi.GroupControllerClient
	node       csi.NodeClient
	scope      string // the key of the one node to look at, if --node was given
	found      bool   // nobody named the socket: it is that of a process on this machine
	warn       func(text string)
}

// dial connects to the driver at an endpoint, or if none is named, to the one on this machine.
func dial(ctx context.Context, want wantedDriver) (*client, error) {
	socket, err := want.await(ctx)
	if err != nil {
		return nil, err
	}
	connect := func(ctx context.Context, _ string) (net.Conn, error) { return socket.Dial(ctx) }
	conn, err := grpc.NewClient("passthrough:///localhost",
		grpc.WithContextDialer(connect), grpc.WithUnaryInterceptor(asAdministrator), grpc.WithTransportCredentials(insecure.NewCredentials()))
	if err != nil {
		return nil, err
	}
	return &client{
		conn:       conn,
		admin:      adminpb.NewAdminClient(conn),
		controller: csi.NewControllerClient(conn),
		groups:     csi.NewGroupControllerClient(conn),
		node:       csi.NewNodeClient(conn),
		found:      socket.PID != 0,
		warn:       func(string) {},
	}, nil
}

// asAdministrator exempts a call from the checks that keep Nomad's namespaces apart.
func asAdministrator(ctx context.Context, method string, req, reply any, conn *grpc.ClientConn, invoke grpc.UnaryInvoker, opts ...grpc.CallOption) error {
	return invoke(transport.AsAdministrator(ctx), method, req, reply, conn, opts...)
}

func (c *client) close() { _ = c.conn.Close() }

// unscoped returns a client that looks at every node.
func (c *client) unscoped() *client {
	everywhere := *c
	everywhere.scope = ""
	return &everywhere
}

// clientRun is the body of a command that talks to a driver.
type clientRun func(cmd *cobra.Command, c *client, args []string) error

// withDriver makes a command connect to a driver, and then run.
func withDriver(cmd *cobra.Command, run clientRun) *cobra.Command {
	bindEndpoint(cmd)
	cmd.Args = operands
	if cmd.ValidArgsFunction == nil {
		cmd.ValidArgsFunction = cobra.NoFileCompletions
	}
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		ctx, stop := interruptible(cmd.Context())
		defer stop()
		cmd.SetContext(ctx)
		c, err := connect(cmd, wanted(cmd))
		if err != nil {
			return cmp.Or(ctx.Err(), failf(exitUnavailable, "%v", err))
		}
		defer c.close()
		c.warn = func(text string) { cmd.PrintErrln("Warning:", display.Text(text)) }
		return run(cmd, c, args)
	}
	return cmd
}

// interruptible lets a first signal cancel the calls, which leaves time to remove a partial file.
func interruptible(ctx context.Context) (context.Context, context.CancelFunc) {
	// Asking for an ignored signal would undo nohup.
	signals := slices.DeleteFunc([]os.Signal{os.Interrupt, syscall.SIGHUP}, signal.Ignored)
	ctx, stop := signal.NotifyContext(ctx, append(signals, syscall.SIGTERM)...)
	context.AfterFunc(ctx, stop)
	return ctx, stop
}

func bindEndpoint(cmd *cobra.Command) {
	cmd.Flags().String("endpoint", "", "the driver's `SOCKET` (default: that of the driver on this machine)")
}

// bindNode gives a command --node, which narrows its client's scope.
func bindNode(cmd *cobra.Command, usage string) {
	cmd.Flags().String("node", "", usage)
	_ = cmd.RegisterFlagCompletionFunc("node", complete(nodeKeys))
}

// connect dials a driver, with the scope that a command's flags give.
func connect(cmd *cobra.Command, want wantedDriver) (*client, error) {
	c, err := dial(cmd.Context(), want)
	if node, _ := cmd.Flags().GetString("node"); err == nil && node != "" {
		c.scope = ident.NodeKey(node)
	}
	return c, err
}

// patiently shows progress during a call, and repeats it for as long as the driver says that it is still at work.
func patiently[T any](cmd *cobra.Command, doing string, call func(context.Context) (T, error)) (T, error) {
	defer display.StartProgress(cmd.ErrOrStderr(), doing, 0).Stop()
	return whileAtWork(cmd.Context(), call)
}

// whileAtWork is patiently without the progress.
func whileAtWork[T any](ctx context.Context, call func(context.Context) (T, error)) (T, error) {
	for {
		answer, err := call(ctx)
		if status.Code(err) != codes.Aborted {
			return answer, err
		}
		select {
		case <-ctx.Done():
			return answer, ctx.Err()
		case <-time.After(retryPause):
		}
	}
}
