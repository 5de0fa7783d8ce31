#!/bin/bash
# postgres.sh PROGRAMS: gathers what the PostgreSQL in that directory needs to run under the exec driver. Nomad's default
# would copy all of /usr for each task. These files are on the mount of the allocations, so Nomad only links them.
set -euo pipefail
programs=$1 root=/opt/nomad/data/postgres
needed=("$programs"/{initdb,postgres} "$programs"/../lib/{dict_snowball,plpgsql}.so)
mapfile -t libraries < <(ldd "${needed[@]}" | grep -o '/[^ ]* (' | tr -d ' (' | sort -u)
mkdir -p "$root"
cp --parents --dereference --recursive "${needed[@]}" "${libraries[@]}" /etc/passwd "$root"
cp --parents --recursive "$(dirname "${programs/lib/share}")" "$root"
chmod -R a+rX "$root"
