#!/bin/bash
# init.sh NAME DISK SERVICES CGROUP...: PID 1 of one machine, in fresh mount, PID, UTS and IPC namespaces.
# What the machine writes goes to DISK, which survives a reboot. Each CGROUP is HIERARCHY=DIRECTORY.
set -euo pipefail
name=$1 disk=$2 services=$3

if [ -z "${JOINED:-}" ]; then
	mount --make-rprivate /
	mount -t proc proc /proc
	for cgroup in "${@:4}"; do echo $$ >"${cgroup#*=}/cgroup.procs"; done
	JOINED=1 exec unshare --cgroup "$0" "$@"
fi
echo "$name" >/proc/sys/kernel/hostname
mount -t tmpfs run /run

# Nomad and Docker use fixed cgroup names, so the machine sees its own cgroups as the roots.
mkdir /run/cgroup
for cgroup in "${@:4}"; do
	hierarchy=${cgroup%%=*}
	mount --bind "${cgroup#*=}" /run/cgroup
	umount "$hierarchy"
	mount --move /run/cgroup "$hierarchy"
done
if mountpoint -q /sys/fs/cgroup/unified; then umount /sys/fs/cgroup/unified; fi
if [ -e /sys/fs/cgroup/cgroup.controllers ]; then
	# In cgroup v2, a group that hands controllers down may hold no process itself.
	mkdir /sys/fs/cgroup/init
	echo $$ >/sys/fs/cgroup/init/cgroup.procs
	for controller in $(</sys/fs/cgroup/cgroup.controllers); do
		echo "+$controller" >/sys/fs/cgroup/cgroup.subtree_control
	done
fi

# The shipped files run with their default paths, and the real ones stay untouched.
for dir in /etc /opt /usr/local/bin /var/lib; do
	mkdir -p "$disk/upper$dir" "$disk/work$dir"
	mount -t overlay overlay -o "lowerdir=$dir,upperdir=$disk/upper$dir,workdir=$disk/work$dir" "$dir"
done
for dir in /etc/hostpath-csi /opt/exports /opt/nomad/data /var/lib/docker /var/lib/hostpath-csi; do
	mkdir -p "$disk$dir" "$dir"
	mount --bind "$disk$dir" "$dir"
done
mount --make-rshared /

# The root of tasks under the exec driver.
if [ ! -d /opt/chroot ]; then
	mkdir /opt/chroot
	cp "$(command -v busybox)" /opt/chroot/
	for applet in cat fallocate head mv rm sh sha256sum sleep stat; do ln -s busybox "/opt/chroot/$applet"; done
fi

if [[ $services == *docker* ]]; then
	echo '{"bridge": "none", "iptables": false, "ip-forward": false, "ip-masq": false, "storage-driver": "overlay2",
		"exec-opts": ["native.cgroupdriver=cgroupfs"]}' >/run/docker.json
	dockerd --config-file /run/docker.json >>"$disk/docker.log" 2>&1 &
	until docker info >/dev/null 2>&1; do
		kill -0 $!
		sleep 0.2
	done
fi

# Nomad's executors would leave their sockets in /tmp, which is the host's.
export PLUGIN_UNIX_SOCKET_DIR=/run

# Like a service manager, start the agent again if it ends. While it waits, bash reaps the orphans too.
while :; do
	nomad agent -config "$disk/nomad.d" &
	echo $! >/run/nomad.pid
	wait $! || sleep 1
done
