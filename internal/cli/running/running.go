// Package running finds the drivers that run on this machine, wherever an orchestrator has put their sockets.
package running

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/prometheus/procfs"
	"github.com/spf13/pflag"
	"golang.org/x/sys/unix"

	"github.com/hostpath-csi/hostpath-csi/internal/server"
)

// Socket is where a driver listens.
type Socket struct {
	Path string
	PID  int // of the process in whose root directory Path lies, or 0 for this one
}

// PathFromHere returns a path by which this process can name the socket.
func (s Socket) PathFromHere() string { return s.root() + s.Path }

func (s Socket) root() string { return fmt.Sprintf("/proc/%d/root", s.PID) }

// Dial connects to the socket.
func (s Socket) Dial(ctx context.Context) (net.Conn, error) {
	path := s.Path
	if s.PID != 0 {
		root, err := os.OpenFile(s.root(), unix.O_PATH, 0)
		if err != nil {
			return nil, err
		}
		defer func() { _ = root.Close() }()
		// Links are followed as that process would. The descriptor's path is also short enough for a socket's address.
		fd, err := unix.Openat2(int(root.Fd()), s.Path, &unix.OpenHow{Flags: unix.O_PATH | unix.O_CLOEXEC, Resolve: unix.RESOLVE_IN_ROOT})
		if err != nil {
			return nil, err
		}
		defer func() { _ = unix.Close(fd) }()
		path = fmt.Sprintf("/proc/self/fd/%d", fd)
	}
	return new(net.Dialer).DialContext(ctx, "unix", path)
}

// Drivers returns the sockets of this user's drivers, which may not listen yet. Gateways are left out.
func Drivers() (sockets []Socket) {
	processes, _ := procfs.AllProcs()
	for _, p := range processes {
		// Reading the arguments of a process can hang with it, so its name comes first.
		if name, _ := p.Comm(); !strings.HasPrefix(name, "hostpath-csi") {
			continue
		}
		args, _ := p.CmdLine()
		environment, _ := p.Environ()
		dir, _ := p.Cwd()
		if path, serves := socketOf(args, environment, dir); serves && isOwn(p) {
			sockets = append(sockets, Socket{path, p.PID})
		}
	}
	return sockets
}

// isOwn reports whether a process may be trusted with this user's commands and archives. Any container can run
// a program of the driver's name as root, but only a privileged one may mount.
func isOwn(p procfs.Proc) bool {
	status, err := p.NewStatus()
	if err != nil || status.UIDs[1] != uint64(os.Geteuid()) {
		return false
	}
	// A child that the driver has forked looks like it until it runs its own program.
	if stat, err := p.Stat(); err != nil || stat.NumThreads == 1 {
		return false
	}
	theirs, _ := os.Readlink(fmt.Sprintf("/proc/%d/ns/user", p.PID))
	ours, _ := os.Readlink("/proc/self/ns/user")
	return os.Geteuid() != 0 || theirs == ours && status.CapEff&(1<<unix.CAP_SYS_ADMIN) != 0
}

// socketOf returns the socket of a process that serves volumes, from its arguments, environment and working directory.
func socketOf(args, environment []string, dir string) (path string, serves bool) {
	if len(args) < 2 || args[1] != "serve" {
		return "", false
	}
	variable := func(name string) string {
		for _, entry := range environment {
			if value, found := strings.CutPrefix(entry, name+"="); found {
				return value
			}
		}
		return ""
	}
	flags := pflag.NewFlagSet("", pflag.ContinueOnError)
	flags.ParseErrorsAllowlist.UnknownFlags = true
	flags.SetOutput(io.Discard)
	isGateway, _ := strconv.ParseBool(variable("HOSTPATH_CSI_GATEWAY"))
	gateway := flags.Bool("gateway", isGateway, "")
	endpoint := flags.String("endpoint", cmp.Or(variable("HOSTPATH_CSI_ENDPOINT"), variable("CSI_ENDPOINT"), server.DefaultEndpoint()), "")
	if flags.Parse(args[2:]) != nil || *gateway {
		return "", false
	}
	if path = server.TrimScheme(*endpoint); !filepath.IsAbs(path) {
		path = filepath.Join(dir, path)
	}
	return filepath.Clean(path), true
}
