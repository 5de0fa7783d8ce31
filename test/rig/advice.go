package rig

import (
	"regexp"
	"strings"
)

var quotedCommand = regexp.MustCompile(`"hostpath-csi ([^"]+)"`)

// Follow runs the first command that a message quotes and that begins with some words, exactly as it is printed.
func (d *Driver) Follow(message, words string) string {
	d.t.Helper()
	for _, quoted := range quotedCommand.FindAllStringSubmatch(message, -1) {
		if strings.HasPrefix(quoted[1], words) {
			return d.Run(strings.Fields(quoted[1])...)
		}
	}
	d.t.Fatalf("there is no advice to run %q in:\n%s", words, message)
	return ""
}

// Refusal returns what a command that must fail has printed.
func (d *Driver) Refusal(args ...string) string {
	d.t.Helper()
	out, err := d.TryRun(args...)
	if err == nil {
		d.t.Fatalf("%q has succeeded:\n%s", args, out)
	}
	return out
}
