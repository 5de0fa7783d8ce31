#!/bin/bash
# Fails if the packages under pkg/ have changed in a way that breaks programs written for a release.
#   apidiff.sh DIR   where DIR holds the source of that release
set -euo pipefail

module=$(go list -m)
released=$(mktemp)
trap 'rm -f "$released"' EXIT

(cd "$1" && apidiff -m -w "$released" "$module")
# The packages under test/ are no part of the promise, and apidiff leaves out internal ones by itself.
breaks=$(apidiff -m -incompatible "$released" "$module" 2>&1 | sed -E '/^Ignoring internal package/d; \#^- (\./|package .*/)test/#d')
if [ -n "$breaks" ]; then
	printf 'These changes break programs written for the release:\n%s\n' "$breaks" >&2
	exit 1
fi
