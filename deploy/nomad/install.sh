#!/bin/bash
set -euo pipefail

usage() {
	cat <<-EOF
		Usage: $0 [KEY=VALUE...] [FLAG...]

		Starts or upgrades the driver's job, with its policy and a peer secret, and waits until Nomad can use it.
		The keys repository, password, env, ssh_key and known_hosts set the repository for backups. Those that you leave out stay,
		and @FILE stands for what a file holds.
		The flags are those of "nomad job run", such as -var-file, which each run needs again. See docs/database.md.
	EOF
}

fail() {
	echo "$*" >&2
	exit 1
}

job=$(dirname "$0")/hostpath-csi.nomad.hcl policy=$(dirname "$0")/hostpath-csi.policy.hcl
peers=nomad/jobs/hostpath-csi backups=nomad/jobs/hostpath-csi/driver
keys=() flags=() password='' has_file=''
# given has a line for each variable that -var or the environment sets.
given=$(compgen -e | sed -n 's/^NOMAD_VAR_//p')
while (($#)); do
	case $1 in
	-h | -help | --help)
		usage
		exit
		;;
	-var | --var | -var-file | --var-file)
		(($# > 1)) || fail "$1 needs a value."
		set -- "$1=$2" "${@:3}"
		continue
		;;
	repository=* | password=* | env=* | ssh_key=* | known_hosts=*)
		key=${1%%=*} value=${1#*=}
		[[ $value != @* ]] || value=$(cat -- "${value#@}")
		[ -n "$value" ] || fail "$key= is empty, which would erase it: set the shell's variable for it, or leave it out."
		[ "$key" != password ] || password=$value
		keys+=("$key=${value/#@/\\@}")
		;;
	[!-]*=*) fail "There is no key ${1%%=*}: see $0 --help." ;;
	*)
		flags+=("$1")
		[[ $1 != *-var-file=* ]] || has_file=yes
		[[ ! $1 =~ ^--?var=([^=]*) ]] || given+=$'\n'${BASH_REMATCH[1]}
		;;
	esac
	shift
done

if ! answer=$(nomad acl policy apply -namespace "${NOMAD_NAMESPACE:-default}" -job hostpath-csi hostpath-csi "$policy" 2>&1) &&
	[[ $answer != *"ACL support disabled"* ]]; then
	fail "The driver's policy was not applied, for which NOMAD_TOKEN must be a management token: $answer"
fi

# Nomad gives a variable that a run leaves out its default, which would turn off undelete or backups without a word.
if [ -z "$has_file" ] && version=$(nomad job inspect -t '{{.Version}}' hostpath-csi 2>/dev/null); then
	submission=$(nomad operator api "/v1/job/hostpath-csi/submission?version=$version&namespace=${NOMAD_NAMESPACE:-default}" </dev/null)
	dropped=
	[[ $submission != *'"Variables":"'[!\"]* ]] || dropped=' its -var-file'
	while read -r name; do
		[[ $submission != *[\{,]\"$name\":* ]] || grep -qx "$name" <<<"$given" || dropped+=" -var $name"
	done < <(sed -n 's/^variable "\(.*\)" {/\1/p' "$job")
	[ -z "$dropped" ] || fail "This run leaves out what the job runs with:$dropped. Give that again, or a -var-file with all that the job is to have."
fi

paths=$(nomad var list -out terse $peers)
stored="{\"Path\": \"$backups\", \"Items\": {}}"
if grep -qx $backups <<<"$paths"; then
	stored=$(nomad var get -out json $backups)
	kept=$(nomad var get -item password $backups 2>/dev/null) || kept=
	[[ -z $password || -z $kept || $password == "$kept" ]] ||
		fail "The backups so far need the password that Nomad has, so it was not replaced. Leave out password=, or save the old one and then run \"nomad var purge $backups\"."
fi
# A new secret would part the running instances from those that restart.
if ! grep -qx $peers <<<"$paths"; then
	head -c 32 /dev/urandom | base64 | nomad var put -out none $peers secret=-
fi
((${#keys[@]} == 0)) || nomad var put -in json -out none - "${keys[@]}" <<<"$stored"
nomad job run "${flags[@]}" "$job"

healthy='{{and (gt .ControllersHealthy 0) (eq .ControllersHealthy .ControllersExpected) (eq .NodesHealthy .NodesExpected)}}'
for _ in {1..90}; do
	[ "$(nomad plugin status -type csi -t "$healthy" hostpath 2>/dev/null)" != true ] || exit 0
	sleep 2
done
fail "The driver is not healthy on every client after 3 minutes: see nomad alloc logs -stderr -job -group driver hostpath-csi"
