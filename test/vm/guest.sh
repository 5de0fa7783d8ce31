#!/bin/bash
# The tests that need project quotas or online growth of ext4, and those that depend on the kernel's age.
set -uo pipefail
export PATH=/usr/sbin:/usr/bin HOSTPATH_CSI_VM=1 CI=1 RIG_BINARY=/share/hostpath-csi
cd /tmp || exit
uname -sr

run() {
	"/share/$1.test" -test.v -test.timeout 12m "${@:2}" 2>&1 | grep --line-buffered -v '^=== '
}

storage=(
	SanityOfExt4Expansion
	'WritesPastTheSize/(quota|ext4)'
	'ThickImageStaysAllocated/image-ext4$'
	ThickImageMayTakeMostOfItsDisk/on-xfs
	'(CopiesAreIndependent|FullVolumeRestores|StatsAreTheVolumesOwn|FullDiskStillDeletes)/quota'
)

status=0
(run loop && run fsquota && run quota -test.skip Btrfs && run undo -test.run RevertPutsTheContentBack) >packages.log &
run storage -test.run "$(IFS='|' && echo "${storage[*]}")" || status=1
wait $! || status=1
cat packages.log
exit $status
