package rig

import (
	"regexp"
	"strings"
)

var quotedCommand = regexp.MustCompile(`"hostpath-csi ([^"]+)"`)

// Follow tests the advice in a message. Of the "hostpath-csi ..." commands that the message quotes, it runs the first
// that begins with the given words, exactly as printed.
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

// Refusal runs a command that must fail, and returns its output.
func (d *Driver) Refusal(args ...string) string {
	d.t.Helper()
	out, err := d.TryRun(args...)
	if err == nil {
		d.t.Fatalf("%q has succeeded:\n%s", args, out)
	}
	return out
}
