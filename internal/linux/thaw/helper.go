package thaw

import (
	"errors"
	"os"
	"os/signal"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

const (
	// helperName is the helper's whole command line.
	helperName = "thaw-helper"
	// overdue is when the helper thaws for a driver that is alive. A driver that works has thawed a second earlier.
	overdue = volume.MostFrozen + time.Second
)

// The helper is chosen here and not in main, so that it also works in a program that embeds pkg/hostvol.
func init() {
	if len(os.Args) == 1 && os.Args[0] == helperName {
		serve(unix.Stdin)
		os.Exit(0)
	}
}

// serve watches over each freeze that the driver announces, until the driver has gone and all are thawed.
func serve(requests int) {
	// A service manager may send its signal to every process of the service.
	signal.Ignore(unix.SIGTERM, unix.SIGINT, unix.SIGHUP, unix.SIGQUIT, unix.SIGABRT)
	_ = os.WriteFile("/proc/self/comm", []byte(helperName), 0) // This only names it in "top".
	var watches sync.WaitGroup
	defer watches.Wait()
	if unix.SetNonblock(requests, false) != nil {
		return
	}
	for {
		rights := make([]byte, unix.CmsgSpace(2*4))
		_, length, _, _, err := unix.Recvmsg(requests, make([]byte, 1), rights, 0)
		if errors.Is(err, unix.EINTR) {
			continue
		} else if err != nil {
			return
		}
		messages, err := unix.ParseSocketControlMessage(rights[:length])
		if err != nil || len(messages) != 1 {
			return // The driver has gone.
		}
		fds, err := unix.ParseUnixRights(&messages[0])
		if err != nil || len(fds) != 2 || unix.SetNonblock(fds[1], true) != nil {
			return
		}
		watches.Go(func() { watch(fds[0], os.NewFile(uintptr(fds[1]), "socket")) })
	}
}

// watch thaws a filesystem if the driver dies or takes too long before it releases the guard.
func watch(root int, conn *os.File) {
	defer func() { _, _ = unix.Close(root), conn.Close() }()
	if _, err := conn.Write([]byte{msgWatching}); err != nil {
		return // The driver freezes nothing without this answer.
	}
	for {
		switch message, err := receive(conn, overdue); {
		case errors.Is(err, os.ErrDeadlineExceeded):
			// If the filesystem is not frozen, the driver was held up before its freeze, which may still come.
			if wasFrozen, _ := Filesystem(root); wasFrozen {
				return
			}
		case err != nil:
			_, _ = Filesystem(root) // If this fails, the driver's next start tries again and reports it.
			return
		case message == msgReleased:
			return
		}
	}
}
