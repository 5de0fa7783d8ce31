#!/bin/bash
# Fails if the packages under pkg/ have changed in a way that breaks programs written for a release.
#   apidiff.sh DIR   where DIR holds the source of that release
set -euo pipefail

module=$(go list -m)
released=$(mktemp)
trap 'rm -f "$released"' EXIT

# pkg/hostvol exports types of these internal packages by alias. To a program that is the same type, but to apidiff
# it is another. So a change that is only in a type's package does not count, and the released types are also
# compared, member by member, with those that they now stand for.
aliased=(volume disk recovery)
without_moves() {
	sed -E "s#$module/(pkg/hostvol|internal/($(IFS='|' && echo "${aliased[*]}")))\.##g; /: changed from (.*) to \1\$/d"
}

compare() {
	(cd "$1" && apidiff -m -w "$released" "$module")
	# The packages under test/ are no part of the promise, and apidiff leaves out internal ones by itself.
	apidiff -m -incompatible "$released" "$module" 2>&1 | sed -E '/^Ignoring internal package/d; \#^- (\./|package .*/)test/#d'

	(cd "$1" && apidiff -w "$released" "$module/pkg/hostvol")
	for package in "${aliased[@]}"; do
		# Each has only some of the names, and the comparison above has found that pkg/hostvol has them all.
		apidiff -allow-internal -incompatible "$released" "$module/internal/$package" 2>&1 | sed -E '/^- \w+: removed$/d'
	done
}

shopt -s inherit_errexit
breaks=$(compare "$1" | without_moves)
if [ -n "$breaks" ]; then
	printf 'These changes break programs written for the release:\n%s\n' "$breaks" >&2
	exit 1
fi
