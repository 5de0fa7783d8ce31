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
	var began int64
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
			isLeader := p.pid == leader && p.group == leader && p.began <= began+ticksPerSecond
			if p.group != unix.Getpgrp() && p.group > 1 && (groups[p.group] || isLeader || p.serves(volume) && (leader == 0 || p.group == leader)) {
				groups[p.group], alive = true, true
				_ = unix.Kill(-p.group, unix.SIGKILL)
			}
		}
		if !alive {
			return os.Remove(path)
		}
	}
	return fmt.Errorf("an earlier run of the plugin for volume %s does not end though it was killed: look for a process in state D", volume)
}

type process struct {
	pid, group int
	began      int64
}

// processesSince lists the living processes that began at or after a time.
func processesSince(ticks int64) []process {
	const stateField, groupField, startField = 0, 2, 19 // counted from after the command's name
	var found []process
	entries, _ := os.ReadDir("/proc")
	for _, entry := range entries {
		pid, err := strconv.Atoi(entry.Name())
		if err != nil {
			continue
		}
		stat, _ := os.ReadFile("/proc/" + entry.Name() + "/stat")
		fields := strings.Fields(string(stat[bytes.LastIndexByte(stat, ')')+1:]))
		if len(fields) <= startField || fields[stateField] == "Z" {
			continue
		}
		group, _ := strconv.Atoi(fields[groupField])
		if began, _ := strconv.ParseInt(fields[startField], 10, 64); began >= ticks {
			found = append(found, process{pid, group, began})
		}
	}
	return found
}

func (p process) serves(volume string) bool {
	environ, _ := os.ReadFile("/proc/" + strconv.Itoa(p.pid) + "/environ")
	return bytes.Contains(environ, []byte(volumeIDVariable+volume+"\x00"))
}
