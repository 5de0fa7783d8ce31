package client

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/spf13/cobra"

	"github.com/hostpath-csi/hostpath-csi/internal/cli/running"
	"github.com/hostpath-csi/hostpath-csi/internal/server"
)

// A command may follow "serve &" at once. It waits a moment for that process to appear, and then longer for its socket.
const (
	waitForProcess = 500 * time.Millisecond
	waitForSocket  = 10 * time.Second
	lookAgain      = 50 * time.Millisecond
)

// ErrNoDriver means that nothing listens on the socket.
var ErrNoDriver = errors.New("no driver is listening")

// Target says which driver a command is to talk to.
type Target struct {
	Endpoint string
	Named    bool // the endpoint is the user's choice, so no other driver will do
	AtOnce   bool // one that is starting is not waited for
}

// TargetOf returns the driver that a command's flags and the environment name.
func TargetOf(cmd *cobra.Command) Target {
	given, _ := cmd.Flags().GetString("endpoint")
	given = cmp.Or(given, os.Getenv("HOSTPATH_CSI_ENDPOINT"), os.Getenv("CSI_ENDPOINT"))
	return Target{Endpoint: cmp.Or(given, server.DefaultEndpoint()), Named: given != ""}
}

// await returns a socket that takes connections. gRPC connects later, and would bury the cause of a failure.
func (w Target) await(ctx context.Context) (running.Socket, error) {
	path, err := server.SocketPath(w.Endpoint)
	if err != nil {
		return running.Socket{}, err
	}
	for began := time.Now(); ; {
		socket, timeout, err := w.look(ctx, path)
		if !errors.Is(err, ErrNoDriver) || w.AtOnce || time.Since(began) > timeout {
			return socket, err
		}
		select {
		case <-ctx.Done():
			return socket, ctx.Err()
		case <-time.After(lookAgain):
		}
	}
}

// look makes one attempt, and also tells how long it is worth repeating.
func (w Target) look(ctx context.Context, path string) (socket running.Socket, timeout time.Duration, err error) {
	socket = running.Socket{Path: path}
	if err = try(ctx, socket); !errors.Is(err, ErrNoDriver) {
		return socket, 0, err
	}
	drivers := slices.DeleteFunc(running.Drivers(), func(d running.Socket) bool { return w.Named && d.Path != path })
	switch {
	case len(drivers) == 0:
		return socket, waitForProcess, err
	case w.Named:
		return socket, waitForSocket, err
	case len(drivers) > 1:
		var paths []string
		for _, d := range drivers {
			paths = append(paths, d.PathFromHere())
		}
		return socket, 0, fmt.Errorf("%d drivers run on this machine; give one of their sockets with --endpoint:\n%s", len(drivers), strings.Join(paths, "\n"))
	}
	return drivers[0], waitForSocket, try(ctx, drivers[0])
}

func try(ctx context.Context, socket running.Socket) error {
	conn, err := socket.Dial(ctx)
	switch {
	case errors.Is(err, fs.ErrNotExist), errors.Is(err, syscall.ECONNREFUSED):
		return fmt.Errorf("%w at %s: start `hostpath-csi serve`, run this as its user (sudo), or give its socket with --endpoint", ErrNoDriver, socket.Path)
	case errors.Is(err, fs.ErrPermission):
		return fmt.Errorf("no permission to use %s: run this as the driver's user, usually root", socket.Path)
	case err != nil:
		return fmt.Errorf("cannot reach the driver: %w", err)
	}
	return conn.Close()
}
