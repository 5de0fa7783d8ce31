package server

import (
	"sync"
	"time"

	"github.com/coreos/go-systemd/v22/daemon"
)

// mountsPatience is how long a persistent mount that hangs may hold up the machine's boot. The unit allows a start more.
const mountsPatience = 2 * time.Minute

// becomeReady makes the persistent mounts, and then tells systemd, if that has started the driver. A mount that fails
// keeps no other volume's workload from starting.
func (in *instance) becomeReady() {
	notify := sync.OnceFunc(func() {
		if _, err := daemon.SdNotify(false, daemon.SdNotifyReady); err != nil {
			in.cfg.Log.Warn("the service manager could not be told that the driver is ready", "error", err)
		}
	})
	if in.mounts == nil {
		notify()
		return
	}
	timer := time.AfterFunc(mountsPatience, notify)
	// A stop does not wait for this, since a target may hang. The engine waits for the mounts that it has begun.
	go func() {
		in.mounts.Restore()
		timer.Stop()
		notify()
	}()
}
