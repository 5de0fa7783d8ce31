#!/bin/bash
# Builds the release archives. Run it through `make dist`.
#   dist.sh OUT_DIR VERSION LDFLAGS ARCH...
set -euo pipefail
umask 022

out=$1 version=$2 ldflags=$3
shift 3
shopt -s nullglob
shipped=(README* LICENSE* deploy docs examples)

stage=$(mktemp -d)
trap 'rm -rf "$stage"' EXIT
# The commit's time and a fixed order and owner make the same source give the same bytes.
epoch=${SOURCE_DATE_EPOCH:-$(git log -1 --format=%ct 2>/dev/null || date +%s)}

archives=()
for arch; do
	name=hostpath-csi_${version}_linux_$arch
	echo "Building $out/$name.tar.gz"
	mkdir "$stage/$name"
	CGO_ENABLED=0 GOOS=linux GOARCH=$arch go build -trimpath -ldflags "-s -w $ldflags" -o "$stage/$name/hostpath-csi" ./cmd/hostpath-csi
	cp -RL "${shipped[@]}" "$stage/$name"
	tar -C "$stage" --sort=name --owner=0 --group=0 --numeric-owner --mode=go=u-w --mtime="@$epoch" -cf - "$name" |
		gzip -n >"$stage/$name.tar.gz"
	archives+=("$name.tar.gz")
done

mkdir -p "$out"
sums=hostpath-csi_${version}_checksums.txt
(cd "$stage" && sha256sum "${archives[@]}" >"$sums")
mv "$stage"/*.tar.gz "$stage/$sums" "$out"
