#!/bin/bash
# Installs what is missing, and is safe to run several times at once.
#   need.sh apt PACKAGE...   Debian packages
#   need.sh conda SPEC...    conda-forge packages (NAME or NAME=VERSION), into .cache/conda
set -euo pipefail

cache=$(cd "$(dirname "$0")/.." && pwd)/.cache
prefix=$cache/conda

fail() {
	printf 'need.sh: %s\n' "$*" >&2
	exit 1
}

has_apt() {
	[ "$(dpkg-query --show --showformat '${db:Status-Status}' "$1" 2>/dev/null)" = installed ]
}

# conda-meta holds NAME-VERSION-BUILD.json for each package that is fully installed.
has_conda() {
	local name=${1%%=*} version='[0-9]*'
	[[ $1 != *=* ]] || version="${1##*=}[-.]*"
	compgen -G "$prefix/conda-meta/$name-$version.json" >/dev/null
}

# Sets the array "missing", and succeeds if there is anything in it.
find_missing() {
	local kind=$1 package
	shift
	missing=()
	for package; do
		"has_$kind" "$package" || missing+=("$package")
	done
	((${#missing[@]}))
}

# Output is shown only on failure.
quietly() {
	local output
	output=$("$@" 2>&1) || {
		printf '%s\n' "$output" >&2
		fail "failed: $*"
	}
}

need_apt() {
	if ! command -v apt-get >/dev/null; then
		echo "need.sh: this is not Debian, so assuming that you have the equivalents of: $*" >&2
		return
	fi
	find_missing apt "$@" || return 0
	[ "$(id -u)" = 0 ] || fail "as root, run: apt-get install ${missing[*]}"
	exec 9</var/lib/apt
	flock 9
	find_missing apt "$@" || return 0
	echo "Installing ${missing[*]}" >&2
	export DEBIAN_FRONTEND=noninteractive
	quietly apt-get update 9<&-
	quietly apt-get install --yes --no-install-recommends -o DPkg::Lock::Timeout=600 "${missing[@]}" 9<&-
}

need_conda() {
	# Lock first: a package may be listed while another run is still linking what it depends on.
	mkdir -p "$cache"
	exec 9>"$cache/conda.lock"
	flock 9
	find_missing conda "$@" || return 0
	command -v micromamba >/dev/null ||
		fail "micromamba is needed to install ${missing[*]} from conda-forge. It is a single static program:" \
			"install it with your package manager, or from a release of the mamba-org/mamba project, and put it on PATH."
	echo "Installing ${missing[*]}" >&2
	local verb=install
	[ -d "$prefix/conda-meta" ] || verb=create
	quietly micromamba "$verb" --yes --prefix "$prefix" --override-channels --channel conda-forge "${missing[@]}" 9>&-
}

case ${1:-} in
apt) need_apt "${@:2}" ;;
conda) need_conda "${@:2}" ;;
*) fail "usage: need.sh apt PACKAGE... | need.sh conda SPEC..." ;;
esac
