#!/bin/bash
# The tests that need project quotas or online growth of ext4, and those that depend on the kernel's age.
set -uo pipefail
export PATH=/usr/sbin:/usr/bin HOSTPATH_CSI_VM=1 CI=1
cd /tmp || exit
uname -sr

status=0
run() {
	"/share/$1.test" -test.v -test.timeout 10m "${@:2}" 2>&1 | grep --line-buffered -v '^=== ' || status=1
}

run loop
run fsquota
run quota -test.skip Btrfs
exit $status
