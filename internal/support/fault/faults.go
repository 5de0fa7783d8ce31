//go:build faults

package fault

import (
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"time"
)

// dir holds one file for each armed point, named after it and holding "ACTION [SKIP]". The action is
// kill, panic, error or hold (until the file is removed); the first SKIP passes are let through. All but
// hold fire once. The name of each point passed is appended to the file "trace", if that exists.
var dir = os.Getenv("HOSTPATH_CSI_FAULTS")

var mu sync.Mutex

// Point marks a place where a test may crash or hold the driver.
func Point(name string) { _ = Error(name) }

// Error is a Point at which a test may also make the step fail.
func Error(name string) error {
	if dir == "" {
		return nil
	}
	file := filepath.Join(dir, name)
	switch pass(name, file) {
	case "kill":
		_ = syscall.Kill(os.Getpid(), syscall.SIGKILL)
		select {}
	case "panic":
		panic("injected panic at " + name)
	case "error":
		return fmt.Errorf("injected fault at %s: %w", name, syscall.EIO)
	case "hold":
		for _, err := os.Stat(file); err == nil; _, err = os.Stat(file) {
			time.Sleep(5 * time.Millisecond)
		}
	}
	return nil
}

// pass traces one pass of a point and returns the action that is due.
func pass(name, file string) string {
	mu.Lock()
	defer mu.Unlock()
	if trace, err := os.OpenFile(filepath.Join(dir, "trace"), os.O_WRONLY|os.O_APPEND, 0); err == nil {
		_, _ = trace.WriteString(name + "\n")
		_ = trace.Close()
	}
	text, err := os.ReadFile(file)
	if err != nil {
		return ""
	}
	action, count, _ := strings.Cut(strings.TrimSpace(string(text)), " ")
	if skip, _ := strconv.Atoi(count); skip > 0 {
		_ = os.WriteFile(file, fmt.Appendf(nil, "%s %d", action, skip-1), 0o600)
		return ""
	}
	if action != "hold" {
		_ = os.Remove(file)
	}
	return action
}
