#!/bin/bash
# Builds the release archives. Run it through `make dist`.
# An archive for macOS has only the operator. One for Linux has the layout of a checkout that has been built, so the manual's commands work in both.
#   RESTIC_SOURCE=DIR RESTIC_TAGS=TAGS dist.sh OUT_DIR VERSION LDFLAGS OS/ARCH...
set -euo pipefail
umask 022

out=$1 version=$2 ldflags=$3
shift 3
shopt -s nullglob
shipped=(README* CHANGELOG.md CONTRIBUTING.md LICENSE* Dockerfile .dockerignore deploy docs examples)

stage=$(mktemp -d)
trap 'rm -rf "$stage"' EXIT
# The commit's time and a fixed order and owner make the same source give the same bytes.
epoch=${SOURCE_DATE_EPOCH:-$(git log -1 --format=%ct 2>/dev/null || date +%s)}

build() { go build -trimpath -ldflags "-s -w $ldflags" -o "$2/$1" "./cmd/$1"; }

stage_linux() {
	mkdir -p "$1/bin"
	build hostpath-csi "$1/bin"
	build hostpath-operator "$1/bin"
	go build -C "$RESTIC_SOURCE" -trimpath -tags "$RESTIC_TAGS" -ldflags '-s -w' -o "$1/bin/restic" ./cmd/restic
	install -m 644 "$RESTIC_SOURCE/LICENSE" "$1/bin/restic.LICENSE"
	# Scripts for the first release unpack the binary by this name, perhaps alone. So it comes first, and the other is the link.
	ln "$1/bin/hostpath-csi" "$1/hostpath-csi"
	cp -RP "${shipped[@]}" "$1"
}

stage_darwin() {
	mkdir -p "$1"
	build hostpath-operator "$1"
	ln -s hostpath-operator "$1/kubectl-hostpath"
	ln -s hostpath-operator "$1/nomad-hostpath"
	find . -maxdepth 1 -name 'LICENSE*' -exec cp {} "$1" \;
}

archives=()
for platform; do
	export CGO_ENABLED=0 GOOS=${platform%/*} GOARCH=${platform#*/}
	if [ "$GOOS" = linux ]; then
		program=hostpath-csi
	else
		program=hostpath-operator
	fi
	name=${program}_${version}_${GOOS}_$GOARCH
	echo "Building $out/$name.tar.gz"
	if [ "$GOOS" = linux ]; then stage_linux "$stage/$name"; else stage_darwin "$stage/$name"; fi
	mapfile -t rest < <(cd "$stage" && find "$name" -mindepth 1 -maxdepth 1 ! -name "$program" | LC_ALL=C sort)
	tar -C "$stage" --sort=name --owner=0 --group=0 --numeric-owner --mode=go=u-w --mtime="@$epoch" -cf - \
		--no-recursion "$name" "$name/$program" --recursion "${rest[@]}" |
		gzip -n >"$stage/$name.tar.gz"
	archives+=("$name.tar.gz")
done

mkdir -p "$out"
sums=hostpath-csi_${version}_checksums.txt
(cd "$stage" && sha256sum "${archives[@]}" >"$sums")
mv "$stage"/*.tar.gz "$stage/$sums" "$out"
