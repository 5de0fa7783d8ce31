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
	// No fork may happen while the file is open for writing. The child would inherit the descriptor, and until its exec
	// the script would fail with "text file busy".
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

// DevicePlugin is a plugin whose volumes are loop devices. A volume may get another device after a reboot.
// The plugin never syncs: that is left to the driver.
const DevicePlugin = `#!/bin/sh
set -e
image=$DHV_VOLUMES_DIR/$DHV_VOLUME_ID.img
attached() { grep -lsxF "$image" /sys/block/loop*/loop/backing_file | sed 's|/sys/block|/dev|; s|/loop/.*||'; }
case $1 in
fingerprint) echo '{"version":"1.0.0"}' ;;
create)
	truncate -s ">$DHV_CAPACITY_MIN_BYTES" "$image"
	device=$(attached)
	if [ -n "$device" ]; then losetup --set-capacity "$device"; else device=$(losetup --find --show "$image"); fi
	printf '{"path":"%s","bytes":%s}' "$device" "$DHV_CAPACITY_MIN_BYTES" ;;
delete)
	echo "$DHV_CREATED_PATH" >>"$DHV_PLUGIN_DIR/../deleted"
	for device in $(attached); do losetup --detach "$device"; done
	rm -f "$image" ;;
esac
`

// ByName returns a plugin that keeps each volume at store/NAME in the scratch directory and deletes it by
// that name, as published plugins do. The shell code in afterMkdir runs just before the answer.
func ByName(afterMkdir string) string {
	const locate = `dir=$(dirname "$DHV_PLUGIN_DIR")/store/$DHV_VOLUME_NAME; `
	return Script(locate+`mkdir -p "$dir"; `+afterMkdir, locate+`rm -rf "$dir"; exit`)
}
