package executable

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"
)

// pidFile is a file, named after a volume, that exists while a plugin runs for it. It lets the next driver
// end a run that has outlived this one. It holds the boot ID, the time of the start in clock ticks, and,
// once known, the process ID. Its methods take nil as no file.
type pidFile struct{ file *os.File }

const ticksPerSecond = 100 // USER_HZ, the unit of times in /proc

func (c *Catalog) writePIDFile(r run) (*pidFile, error) {
	if r.volume == "" {
		return nil, nil
	}
	path := filepath.Join(c.cfg.RunDir, r.volume)
	const flags = os.O_WRONLY | os.O_CREATE | os.O_EXCL
	file, err := os.OpenFile(path, flags, 0o600)
	if os.IsExist(err) {
		if err := c.endOrphan(path, r.volume); err != nil {
			return nil, err
		}
		file, err = os.OpenFile(path, flags, 0o600)
	} else if os.IsNotExist(err) && os.MkdirAll(c.cfg.RunDir, 0o700) == nil {
		file, err = os.OpenFile(path, flags, 0o600)
	}
	if err == nil {
		var now unix.Timespec
		_ = unix.ClockGettime(unix.CLOCK_BOOTTIME, &now)
		if _, err = fmt.Fprintf(file, "%s %d", c.bootID, now.Nano()/(1e9/ticksPerSecond)); err == nil {
			return &pidFile{file}, nil
		}
		(&pidFile{file}).end()
	}
	if r.operation == "delete" {
		return nil, nil // On a full disk, a delete matters more than its PID file.
	}
	return nil, declined{fmt.Errorf("write the PID file: %w", err)}
}

func (n *pidFile) started(pid int) {
	if n != nil {
		_, _ = fmt.Fprintf(n.file, " %d", pid)
	}
}

func (n *pidFile) end() {
	if n != nil {
		_ = os.Remove(n.file.Name())
		_ = n.file.Close()
	}
}

func readBootID() string {
	id, _ := os.ReadFile("/proc/sys/kernel/random/boot_id")
	return cmp.Or(strings.TrimSpace(string(id)), "unknown")
}

// EndOrphans ends the runs that an earlier driver left behind. Only the driver that has the state may call
// it, before it runs any plugin for a volume.
func (c *Catalog) EndOrphans() error {
	entries, _ := os.ReadDir(c.cfg.RunDir)
	var errs []error
	for _, entry := range entries {
		errs = append(errs, c.endOrphan(filepath.Join(c.cfg.RunDir, entry.Name()), entry.Name()))
	}
	return errors.Join(errs...)
}

// endOrphan removes a PID file, once no process of its run is left.
func (c *Catalog) endOrphan(path, volume string) error {
	var bootID string
	var began uint64
	var leader int
	text, _ := os.ReadFile(path)
	if n, _ := fmt.Sscan(string(text), &bootID, &began, &leader); n < 2 || bootID != c.bootID {
		return os.Remove(path)
	}
	groups := map[int]bool{}
	for deadline := time.Now().Add(5 * time.Second); time.Now().Before(deadline); time.Sleep(5 * time.Millisecond) {
		alive := false
		for _, p := range processesSince(began) {
			// A process ID alone could be another's by now, or of another PID namespace.
			isLeader := p.PID == leader && p.PGRP == leader && p.Starttime <= began+ticksPerSecond
			if p.PGRP != unix.Getpgrp() && p.PGRP > 1 && (groups[p.PGRP] || isLeader || serves(p.PID, volume) && (leader == 0 || p.PGRP == leader)) {
				groups[p.PGRP], alive = true, true
				_ = unix.Kill(-p.PGRP, unix.SIGKILL)
			}
		}
		if !alive {
			return os.Remove(path)
		}
	}
	return fmt.Errorf("an earlier run of the plugin for volume %s does not end though it was killed: look for a process in state D", volume)
}

// processesSince lists the living processes that began at or after a time.
func processesSince(ticks uint64) (found []procfs.ProcStat) {
	all, _ := procfs.AllProcs()
	for _, process := range all {
		if stat, err := process.Stat(); err == nil && stat.State != "Z" && stat.Starttime >= ticks {
			found = append(found, stat)
		}
	}
	return found
}

// serves reports whether a process was started for a volume.
func serves(pid int, volume string) bool {
	environ, _ := os.ReadFile("/proc/" + strconv.Itoa(pid) + "/environ")
	return bytes.Contains(environ, []byte(volumeIDVariable+volume+"\x00"))
}
