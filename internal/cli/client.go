package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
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

	"github.com/hostpath-csi/hostpath-csi/internal/admin/adminpb"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/display"
	"github.com/hostpath-csi/hostpath-csi/internal/ident"
	"github.com/hostpath-csi/hostpath-csi/internal/server"
)

const retryPause = 500 * time.Millisecond

var errNoDriver = errors.New("no driver is listening")

// client is a connection to a driver.
type client struct {
	conn       *grpc.ClientConn
	admin      adminpb.AdminClient
	controller csi.ControllerClient
	node       csi.NodeClient
	scope      string // the key of the one node to look at, if --node was given
}

func dial(ctx context.Context, endpoint string) (*client, error) {
	socket, err := server.SocketPath(endpoint)
	if err != nil {
		return nil, err
	}
	connect := func(ctx context.Context, _ string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, "unix", socket)
	}
	// gRPC connects later, and would bury the cause.
	probe, err := connect(ctx, "")
	switch {
	case errors.Is(err, fs.ErrNotExist), errors.Is(err, syscall.ECONNREFUSED):
		return nil, fmt.Errorf("%w at %s: start `hostpath-csi serve`, run this as its user (sudo), or give its socket with --endpoint",
			errNoDriver, socket)
	case errors.Is(err, fs.ErrPermission):
		return nil, fmt.Errorf("no permission to use %s: run this as the driver's user, usually root", socket)
	case err != nil:
		return nil, fmt.Errorf("cannot reach the driver: %w", err)
	}
	_ = probe.Close()
	conn, err := grpc.NewClient("passthrough:///localhost",
		grpc.WithContextDialer(connect), grpc.WithTransportCredentials(insecure.NewCredentials()))
	if err != nil {
		return nil, err
	}
	return &client{
		conn:       conn,
		admin:      adminpb.NewAdminClient(conn),
		controller: csi.NewControllerClient(conn),
		node:       csi.NewNodeClient(conn),
	}, nil
}

func (c *client) close() { _ = c.conn.Close() }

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
		c, err := connect(cmd)
		if err != nil {
			return failf(exitUnavailable, "%v", err)
		}
		defer c.close()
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
	cmd.Flags().String("endpoint", "", "the driver's `SOCKET` (default: as for serve)")
}

// bindNode gives a command --node, which narrows its client's scope.
func bindNode(cmd *cobra.Command, usage string) {
	cmd.Flags().String("node", "", usage)
	_ = cmd.RegisterFlagCompletionFunc("node", complete(nodeKeys))
}

// connect dials the driver that a command's flags name.
func connect(cmd *cobra.Command) (*client, error) {
	c, err := dial(cmd.Context(), endpointOf(cmd))
	if node, _ := cmd.Flags().GetString("node"); err == nil && node != "" {
		c.scope = ident.NodeKey(node)
	}
	return c, err
}

func endpointOf(cmd *cobra.Command) string {
	given, _ := cmd.Flags().GetString("endpoint")
	return cmp.Or(given, os.Getenv("HOSTPATH_CSI_ENDPOINT"), server.DefaultEndpoint())
}

// patiently shows progress during a call, and repeats it for as long as the driver says that it is still at work.
func patiently[T any](cmd *cobra.Command, doing string, call func(context.Context) (T, error)) (T, error) {
	defer display.StartProgress(cmd.ErrOrStderr(), doing, 0).Stop()
	ctx := cmd.Context()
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
