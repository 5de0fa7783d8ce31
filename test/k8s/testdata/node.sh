#!/bin/bash
# PID 1 of one node, in fresh mount, PID, network, UTS and IPC namespaces.
# The harness sets NODE, NODE_DIR, NODE_IP, GATEWAY, POD_SUBNET, DNS, CERT, KUBECONFIG, PAUSE_IMAGE, LOG,
# CGROUPS (directories to join) and DISKS (SOURCE:MOUNT_POINT pairs), and then plugs in eth0.
set -euo pipefail

if [ "${1:-}" != confined ]; then
	for cgroup in $CGROUPS; do echo 0 >"$cgroup/cgroup.procs"; done
	exec unshare --cgroup "$0" confined
fi

mount --make-rprivate /
mount -t proc proc /proc
hostname "$NODE"

until ip link show eth0 >/dev/null 2>&1; do sleep 0.1; done
ip link set lo up
ip address add "$NODE_IP/24" dev eth0
ip link set eth0 up
ip route add default via "$GATEWAY"

# The checkout may be under a directory that is about to be covered.
touch "$NODE_DIR/kubelet"
mount --bind "$(command -v kubelet)" "$NODE_DIR/kubelet"
exec 3>>"$LOG-containerd.log" 4>>"$LOG-kubelet.log"

mkdir -p "$NODE_DIR"/var/{lib,log,tmp} "$NODE_DIR/cni"
ln -sfn /run "$NODE_DIR/var/run"
mount --bind "$NODE_DIR/var" /var
mount -t tmpfs run /run
mount -t tmpfs srv /srv
for disk in $DISKS; do
	mkdir -p "${disk#*:}"
	mount --bind "${disk%:*}" "${disk#*:}"
done

umount --recursive /sys
mount -t sysfs sysfs /sys
if [ "$(wc -w <<<"$CGROUPS")" = 1 ]; then
	# In cgroup v2, only a group without processes may hand controllers down.
	mount -t cgroup2 cgroup2 /sys/fs/cgroup
	mkdir /sys/fs/cgroup/init
	echo 0 >/sys/fs/cgroup/init/cgroup.procs
	read -ra controllers </sys/fs/cgroup/cgroup.controllers
	echo "${controllers[@]/#/+}" >/sys/fs/cgroup/cgroup.subtree_control
else
	mount -t tmpfs cgroup /sys/fs/cgroup
	for cgroup in $CGROUPS; do
		hierarchy=$(cut -d/ -f5 <<<"$cgroup")
		mkdir "/sys/fs/cgroup/$hierarchy"
		mount -t cgroup -o "$hierarchy" cgroup "/sys/fs/cgroup/$hierarchy"
	done
fi

# The kubelet insists on these machine-wide settings, so it gets files of its own that have them.
for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
	kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
	file=$(mktemp /run/sysctl.XXXXXX)
	echo "${setting#*=}" >"$file"
	mount --bind "$file" "/proc/sys/${setting%=*}"
done

mount --make-rshared /

: >"$NODE_DIR/resolv.conf"
cat >"$NODE_DIR/cni/pods.conflist" <<EOF
{"cniVersion": "0.4.0", "name": "pods", "plugins": [{"type": "ptp",
  "ipam": {"type": "host-local", "dataDir": "/run/ipam", "subnet": "$POD_SUBNET", "routes": [{"dst": "0.0.0.0/0"}]}}]}
EOF
cat >"$NODE_DIR/containerd.toml" <<EOF
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt", "io.containerd.snapshotter.v1.aufs",
  "io.containerd.snapshotter.v1.btrfs", "io.containerd.snapshotter.v1.devmapper", "io.containerd.snapshotter.v1.zfs"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "$PAUSE_IMAGE"
restrict_oom_score_adj = true # lowering it would need CAP_SYS_RESOURCE
disable_apparmor = true
cni = { bin_dir = "/usr/lib/cni", conf_dir = "$NODE_DIR/cni" }
EOF
cat >"$NODE_DIR/kubelet.yaml" <<EOF
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
authentication: {anonymous: {enabled: false}, webhook: {enabled: false}, x509: {clientCAFile: $CERT}}
authorization: {mode: AlwaysAllow}
clusterDNS: [$DNS]
clusterDomain: cluster.local
resolvConf: $NODE_DIR/resolv.conf
volumePluginDir: /var/lib/kubelet/flex
# Leave the machine as it is, and take it as it is.
protectKernelDefaults: true
makeIPTablesUtilChains: false
oomScoreAdj: $(cat /proc/self/oom_score_adj)
maxOpenFiles: $(ulimit -Hn)
cgroupDriver: cgroupfs
cgroupsPerQOS: false
enforceNodeAllocatable: []
failCgroupV1: false
failSwapOn: false
evictionHard: {memory.available: "0%", nodefs.available: "0%", nodefs.inodesFree: "0%", imagefs.available: "0%"}
imageGCHighThresholdPercent: 100
# Notice expansions and usage sooner than after a minute.
syncFrequency: 10s
volumeStatsAggPeriod: 10s
EOF

containerd --config "$NODE_DIR/containerd.toml" >&3 2>&3 &
until [ -S /run/containerd/containerd.sock ]; do sleep 0.1; done
echo /var/lib/kubelet >/run/kubelet.dir
while true; do
	"$NODE_DIR/kubelet" --config "$NODE_DIR/kubelet.yaml" --kubeconfig "$KUBECONFIG" --node-ip "$NODE_IP" \
		--root-dir "$(cat /run/kubelet.dir)" -v 2 >&4 2>&4 &
	echo $! >/run/kubelet.pid
	wait $! || sleep 1
done
