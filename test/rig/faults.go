package rig

import (
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

// Arm sets a fault point to "kill", "panic", "error" or "hold", optionally followed by a number of
// passes to let through first.
func (d *Driver) Arm(point, action string) {
	d.t.Helper()
	Check(d.t, os.WriteFile(filepath.Join(d.Dir, "faults", point), []byte(action), 0o600))
}

// Disarm clears a fault point, and resumes the calls that are held there.
func (d *Driver) Disarm(point string) { _ = os.Remove(filepath.Join(d.Dir, "faults", point)) }

// Trace starts a fresh record of the fault points passed, and returns a function that reads it.
func (d *Driver) Trace() func() []string {
	d.t.Helper()
	d.Arm("trace", "")
	return func() []string {
		text, _ := os.ReadFile(filepath.Join(d.Dir, "faults", "trace"))
		return strings.Fields(string(text))
	}
}

// Hold runs fn in the background, and returns once the driver is paused at the fault point.
// release resumes the driver, and returns the result of fn.
func (d *Driver) Hold(point string, fn func() error) (release func() error) {
	d.t.Helper()
	passed := d.Trace()
	d.Arm(point, "hold")
	result := make(chan error, 1)
	go func() { result <- fn() }()
	sandbox.Await(d.t, "the driver reaches "+point, func() bool { return slices.Contains(passed(), point) })
	return func() error {
		d.Disarm(point)
		return <-result
	}
}
