package rig

import (
	"os"
	"path/filepath"
	"strings"
	"syscall"
)

// Plugin installs a shell script as a plugin.
func (d *Driver) Plugin(name, script string) {
	d.t.Helper()
	// A file that this process has open for writing, even in a child about to exec, cannot be run.
	syscall.ForkLock.RLock()
	defer syscall.ForkLock.RUnlock()
	path := filepath.Join(d.PluginDir, name)
	Check(d.t, os.WriteFile(filepath.Join(d.Dir, "plugin.new"), []byte(script), 0o755))
	Check(d.t, os.Rename(filepath.Join(d.Dir, "plugin.new"), path))
}

// Example installs one of the example plugins.
func (d *Driver) Example(name string) {
	d.t.Helper()
	script, err := os.ReadFile(Source("examples/plugins/" + name))
	Check(d.t, err)
	d.Plugin(name, string(script))
}

// Script returns a plugin that keeps a directory for each volume. The shell code in onCreate and onDelete
// runs first, with that directory in $dir, and may exit or answer by itself.
func Script(onCreate, onDelete string) string {
	return `#!/bin/sh
dir=$DHV_VOLUMES_DIR/$DHV_VOLUME_ID
[ "$1" = fingerprint ] || echo "$1 $DHV_VOLUME_NAME $DHV_CREATED_PATH" >>"$DHV_PLUGIN_DIR/../calls"
case $1 in
fingerprint) echo '{"version":"1.0.0"}' ;;
create)
	` + onCreate + `
	mkdir -p "$dir" && printf '{"path":"%s","bytes":%s}' "$dir" "${bytes:-$DHV_CAPACITY_MIN_BYTES}" ;;
delete)
	` + onDelete + `
	rm -rf "$DHV_CREATED_PATH" ;;
esac
`
}

// Calls returns the runs of plugins made by Script, each as "OPERATION NAME [CREATED_PATH]".
func (d *Driver) Calls() []string {
	text, _ := os.ReadFile(filepath.Join(d.Dir, "calls"))
	var calls []string
	for line := range strings.Lines(string(text)) {
		calls = append(calls, strings.TrimSpace(line))
	}
	return calls
}
