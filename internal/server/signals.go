package server

import (
	"os"
	"os/signal"
	"syscall"

	"github.com/hostpath-csi/hostpath-csi/internal/storage/attach"
)

// HandleSignals calls stop at the first SIGTERM or SIGINT. A second one, SIGQUIT and SIGABRT end the process as they
// would have, but only after it has thawed what it had frozen. The channel that is returned receives each SIGHUP.
func HandleSignals(stop func()) <-chan os.Signal {
	reload, ending := make(chan os.Signal, 1), make(chan os.Signal, 2)
	signal.Notify(reload, syscall.SIGHUP)
	signal.Notify(ending, syscall.SIGTERM, syscall.SIGINT, syscall.SIGQUIT, syscall.SIGABRT)
	// Go would end the process at the next line of the log, if whatever reads that has gone.
	signal.Notify(make(chan os.Signal, 1), syscall.SIGPIPE)
	go func() {
		received := <-ending
		if received == syscall.SIGTERM || received == syscall.SIGINT {
			stop()
			received = <-ending
		}
		attach.ThawAll()
		signal.Reset(received)
		_ = syscall.Kill(os.Getpid(), received.(syscall.Signal))
	}()
	return reload
}
