// Package propagation finds out whether the driver's mounts will reach the workloads. Where they don't,
// every call still succeeds, and workloads write into a bare directory that is later thrown away.
//
// Private mounts are no fault in themselves: a driver on the host shares its namespace with whatever it
// serves. So only a driver that an orchestrator has put into a container is ever refused.
package propagation

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/moby/sys/mountinfo"

	"github.com/hostpath-csi/hostpath-csi/internal/linux/filesystem"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/watchdog"
)

// Needs names the directories that the driver works in.
type Needs struct {
	// KubeletDir is empty unless the driver registers with a kubelet.
	KubeletDir string
	// Disks are the data directory and the other disks. Plugins mount filesystems in them.
	Disks []string
	// Borrowed are the allowed and static directories, which need only be the host's own.
	Borrowed []string
}

// Check returns an error that gives the fix, if this process can't serve volumes from where it runs.
// It changes nothing. It reads the environment that the orchestrator gave the driver, so another command
// gets the same answer only if it is run in the same task or container.
func Check(needs Needs) error {
	if task, ok := currentNomadTask(); ok {
		return task.check(needs)
	}
	if needs.KubeletDir != "" && os.Getenv("KUBERNETES_SERVICE_HOST") != "" {
		needs.Disks = append([]string{
			filepath.Join(needs.KubeletDir, "pods"),
			filepath.Join(needs.KubeletDir, "plugins"),
		}, needs.Disks...)
		return checkContainer(needs, podFixes)
	}
	return nil
}

// fixes say, in one orchestrator's words, how to bring a directory into the container.
type fixes struct{ mount, share string }

var podFixes = fixes{
	mount: "mount a hostPath volume there",
	share: "set mountPropagation: Bidirectional on its volumeMount",
}

func checkContainer(needs Needs, fix fixes) error {
	var errs []error
	inspect := func(dir string, mustShare bool) {
		mount, err := watchdog.Try(watchdog.For(dir), watchdog.ShortWait, func() (*mountinfo.Info, error) { return mountHolding(dir) })
		switch {
		case errors.Is(err, watchdog.ErrHung): // Only a mount can hang, and that must affect only its own volumes.
		case err != nil:
			errs = append(errs, err)
		case mount.Mountpoint == "/":
			advice := fix.mount
			if mustShare {
				advice += ", and " + fix.share
			}
			errs = append(errs, fmt.Errorf(
				"%q is not mounted from the host, so what it holds would vanish with this container: %s", dir, advice))
		case mustShare && !strings.Contains(mount.Optional, "shared:"):
			errs = append(errs, fmt.Errorf("mounts made under %q would not reach the host: %s", dir, fix.share))
		}
	}
	for _, dir := range needs.Disks {
		inspect(dir, true)
	}
	for _, dir := range needs.Borrowed {
		inspect(dir, false)
	}
	return errors.Join(errs...)
}

// mountHolding finds the mount that dir is on, or would be on once it is made.
func mountHolding(dir string) (*mountinfo.Info, error) {
	mount, err := filesystem.MountOf(dir)
	switch parent := filepath.Dir(dir); {
	case errors.Is(err, os.ErrNotExist) && parent != dir:
		return mountHolding(parent)
	case err != nil:
		return nil, fmt.Errorf("find the mount of %q: %w", dir, err)
	case mount == nil:
		// The table leaves out a mount that begins above the process's root, as in a plain chroot.
		return &mountinfo.Info{Mountpoint: "/"}, nil
	}
	return mount, nil
}
