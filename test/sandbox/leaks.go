package sandbox

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"
)

// Mounts lists the mount points at or under dir, one entry for each layer, oldest first.
func Mounts(dir string) []string {
	infos, _ := mountinfo.GetMounts(mountinfo.PrefixFilter(dir))
	points := make([]string, len(infos))
	for i, info := range infos {
		points[i] = info.Mountpoint
	}
	return points
}

// Loops lists the loop devices that are backed by a file under dir, or by another such device.
func Loops(dir string) []string {
	files, _ := filepath.Glob("/sys/block/loop*/loop/backing_file")
	var direct, stacked []string
	backing := map[string]string{}
	for _, file := range files {
		text, _ := os.ReadFile(file)
		device := "/dev/" + strings.Split(file, "/")[3]
		backing[device] = strings.TrimSpace(string(text))
		if strings.HasPrefix(backing[device], dir+"/") {
			direct = append(direct, device)
		}
	}
	for device, file := range backing {
		if slices.Contains(direct, file) {
			stacked = append(stacked, device)
		}
	}
	return append(stacked, direct...)
}

// Release detaches the loop devices and takes off the mounts under dir, as a reboot would.
func Release(dir string) {
	// A device that is still mounted detaches itself with its last mount.
	for _, device := range Loops(dir) {
		// It may have cleared itself since, and be another test's by now. While it is open, it stays whose it is.
		if file, err := os.Open(device); err == nil {
			if slices.Contains(Loops(dir), device) {
				_ = unix.IoctlSetInt(int(file.Fd()), unix.LOOP_CLR_FD, 0)
			}
			_ = file.Close()
		}
	}
	for _, point := range slices.Backward(Mounts(dir)) {
		if unix.Unmount(point, 0) != nil {
			_ = unix.Unmount(point, unix.MNT_DETACH)
		}
	}
}

// processes reaps what has ended and describes every other process of the namespace but its init.
func processes() []string {
	for pid := 1; pid > 0; {
		pid, _ = unix.Wait4(-1, nil, unix.WNOHANG, nil)
	}
	entries, _ := os.ReadDir("/proc")
	var found []string
	for _, entry := range entries {
		if pid, _ := strconv.Atoi(entry.Name()); pid > 1 {
			args, _ := os.ReadFile(filepath.Join("/proc", entry.Name(), "cmdline"))
			found = append(found, strings.ReplaceAll(string(args), "\x00", " "))
		}
	}
	return found
}

// sweep reports and removes what the tests left under tmp.
func sweep(tmp string) error {
	// Killed processes and auto-clearing loop devices take a moment to go.
	Poller{Limit: 5 * time.Second}.Holds(func() bool { return len(processes())+len(Loops(tmp)) == 0 })
	var errs []error
	for kind, left := range map[string][]string{"processes": processes(), "mounts": Mounts(tmp), "loop devices": Loops(tmp)} {
		if len(left) > 0 {
			errs = append(errs, fmt.Errorf("the tests left %s: %q", kind, left))
		}
	}
	Release(tmp)
	return errors.Join(errs...)
}
