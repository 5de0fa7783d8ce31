package cli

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

var errNoDriver = errors.New("no driver is listening")

// wantedDriver says which driver a command is to talk to.
type wantedDriver struct {
	endpoint string
	named    bool // the endpoint is the user's choice, so no other driver will do
	atOnce   bool // one that is starting is not waited for
}

func wanted(cmd *cobra.Command) wantedDriver {
	given, _ := cmd.Flags().GetString("endpoint")
	given = cmp.Or(given, os.Getenv("HOSTPATH_CSI_ENDPOINT"), os.Getenv("CSI_ENDPOINT"))
	return wantedDriver{endpoint: cmp.Or(given, server.DefaultEndpoint()), named: given != ""}
}

// await returns a socket that takes connections. gRPC connects later, and would bury the cause of a failure.
func (w wantedDriver) await(ctx context.Context) (running.Socket, error) {
	path, err := server.SocketPath(w.endpoint)
	if err != nil {
		return running.Socket{}, err
	}
	for began := time.Now(); ; {
		socket, patience, err := w.look(ctx, path)
		if !errors.Is(err, errNoDriver) || w.atOnce || time.Since(began) > patience {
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
func (w wantedDriver) look(ctx context.Context, path string) (socket running.Socket, patience time.Duration, err error) {
	socket = running.Socket{Path: path}
	if err = try(ctx, socket); !errors.Is(err, errNoDriver) {
		return socket, 0, err
	}
	drivers := slices.DeleteFunc(running.Drivers(), func(d running.Socket) bool { return w.named && d.Path != path })
	switch {
	case len(drivers) == 0:
		return socket, waitForProcess, err
	case w.named:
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
		return fmt.Errorf("%w at %s: start `hostpath-csi serve`, run this as its user (sudo), or give its socket with --endpoint", errNoDriver, socket.Path)
	case errors.Is(err, fs.ErrPermission):
		return fmt.Errorf("no permission to use %s: run this as the driver's user, usually root", socket.Path)
	case err != nil:
		return fmt.Errorf("cannot reach the driver: %w", err)
	}
	return conn.Close()
}
