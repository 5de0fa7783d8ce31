#!/bin/bash
# Takes one volume through its life with the real binary. It works in a temporary directory and in a
# mount namespace of its own, so it leaves nothing behind.
#   demo.sh BINARY
set -euo pipefail

binary=$(realpath "$1")
plugin=$(cd "$(dirname "$0")/.." && pwd)/examples/plugins/tmpfs

if [ $# = 1 ]; then
	isolate=(unshare --mount --propagation private)
	[ "$(id -u)" = 0 ] || isolate+=(--map-root-user)
	if ! refusal=$("${isolate[@]}" true 2>&1); then
		echo "The demo needs a mount namespace, and this machine refuses one ($refusal)." >&2
		echo "Run it as root, or allow unprivileged user namespaces. In a container, it needs --privileged." >&2
		exit 1
	fi
	work=$(mktemp -d)
	trap 'rm -rf "$work"' EXIT
	"${isolate[@]}" "$0" "$binary" "$work"
	exit
fi

cd "$2"
# Settings meant for a real driver must not lead the demo to it.
unset "${!HOSTPATH_CSI_@}" CSI_ENDPOINT "${!NOMAD_@}"
export HOSTPATH_CSI_ENDPOINT=unix://$PWD/csi.sock
driver=

step() { printf '\n# %s\n' "$*"; }

run() {
	echo "\$ $*"
	"$@"
}

hostpath-csi() { "$binary" "$@"; }

start_driver() {
	echo "\$ hostpath-csi serve --node-id demo --data-dir $PWD/data --plugin-dir $PWD/plugins --keep-deleted 1h &"
	"$binary" serve --node-id demo --data-dir "$PWD/data" --plugin-dir "$PWD/plugins" --keep-deleted 1h 2>>driver.log &
	driver=$!
	until hostpath-csi node list >/dev/null 2>&1; do
		kill -0 "$driver"
		sleep 0.1
	done
}

finish() {
	local status=$?
	[ -z "$driver" ] || { kill "$driver" && wait "$driver"; } 2>/dev/null || true
	[ $status = 0 ] || { echo "The demo failed. The driver's log:" && cat driver.log; } >&2
}
trap finish EXIT

step "Start the driver, with the example tmpfs plugin: an executable in Nomad's host-volume protocol."
install -D -m 755 "$plugin" plugins/tmpfs
start_driver

step "Create a volume through the plugin, mount it and write to it."
run hostpath-csi volume create notes --plugin tmpfs --size 16MiB
run hostpath-csi volume mount notes mnt
echo "\$ echo 'still here' >mnt/note"
echo 'still here' >mnt/note

step "The size is a real limit: 24 MiB do not fit."
if run dd if=/dev/zero of=mnt/big bs=1M count=24 status=none 2>&1; then
	echo "The write should have failed." >&2
	exit 1
fi

step "Expand the volume while it is mounted. Now they do."
run hostpath-csi volume expand notes --size 64MiB
run dd if=/dev/zero of=mnt/big bs=1M count=24 status=none
run hostpath-csi volume list

step "Kill the driver without warning, and start it again."
run kill -KILL "$driver"
wait "$driver" 2>/dev/null || true
start_driver

step "Mount the volume anew, and read the data back."
run hostpath-csi volume unmount notes
run hostpath-csi volume mount notes again
run cat again/note
[ "$(cat again/note)" = 'still here' ]

step "A volume in use cannot be deleted."
if run hostpath-csi volume delete notes 2>&1; then
	echo "The delete should have been refused." >&2
	exit 1
fi

step "Take a snapshot, lose the note, and go back."
run hostpath-csi snapshot create notes monday
run rm again/note
run hostpath-csi volume unmount notes
run hostpath-csi volume revert notes monday

step "Delete the volume by accident, and bring it back."
run hostpath-csi volume delete notes
run hostpath-csi volume list --deleted
run hostpath-csi volume undelete notes
run hostpath-csi volume mount notes back
run cat back/note
[ "$(cat back/note)" = 'still here' ]

step "Unmount it, and remove it for good."
run hostpath-csi volume unmount notes
run hostpath-csi volume delete notes
run hostpath-csi volume purge notes
run hostpath-csi volume list

step "Done: the data outlived an expansion, a crash and two mistakes."
