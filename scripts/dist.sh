#!/bin/bash
# Builds the release archives. Run it through `make dist`.
# An archive has the layout of a checkout that has been built, so the manual's commands work in both.
#   RESTIC_SOURCE=DIR RESTIC_TAGS=TAGS dist.sh OUT_DIR VERSION LDFLAGS ARCH...
set -euo pipefail
umask 022

out=$1 version=$2 ldflags=$3
shift 3
shopt -s nullglob
shipped=(README* CONTRIBUTING.md LICENSE* Dockerfile .dockerignore deploy docs examples)

stage=$(mktemp -d)
trap 'rm -rf "$stage"' EXIT
# The commit's time and a fixed order and owner make the same source give the same bytes.
epoch=${SOURCE_DATE_EPOCH:-$(git log -1 --format=%ct 2>/dev/null || date +%s)}

archives=()
for arch; do
	name=hostpath-csi_${version}_linux_$arch
	echo "Building $out/$name.tar.gz"
	mkdir -p "$stage/$name/bin"
	export CGO_ENABLED=0 GOOS=linux GOARCH=$arch
	go build -trimpath -ldflags "-s -w $ldflags" -o "$stage/$name/bin/hostpath-csi" ./cmd/hostpath-csi
	go build -C "$RESTIC_SOURCE" -trimpath -tags "$RESTIC_TAGS" -ldflags '-s -w' -o "$stage/$name/bin/restic" ./cmd/restic
	install -m 644 "$RESTIC_SOURCE/LICENSE" "$stage/$name/bin/restic.LICENSE"
	# Scripts for the first release unpack the binary by this name, perhaps alone. So it comes first, and the other is the link.
	ln "$stage/$name/bin/hostpath-csi" "$stage/$name/hostpath-csi"
	cp -RL "${shipped[@]}" "$stage/$name"
	mapfile -t rest < <(cd "$stage" && find "$name" -mindepth 1 -maxdepth 1 ! -name hostpath-csi | LC_ALL=C sort)
	tar -C "$stage" --sort=name --owner=0 --group=0 --numeric-owner --mode=go=u-w --mtime="@$epoch" -cf - \
		--no-recursion "$name" "$name/hostpath-csi" --recursion "${rest[@]}" |
		gzip -n >"$stage/$name.tar.gz"
	archives+=("$name.tar.gz")
done

mkdir -p "$out"
sums=hostpath-csi_${version}_checksums.txt
(cd "$stage" && sha256sum "${archives[@]}" >"$sums")
mv "$stage"/*.tar.gz "$stage/$sums" "$out"
