#!/busybox sh
# shellcheck shell=sh
# The guest's first process. It borrows the host's programs, read-only, and runs guest.sh.
set -e
/busybox mkdir /tools
/busybox --install -s /tools
export PATH=/tools:/usr/bin
for module in /modules/*; do
	insmod "$module" 2>/dev/null || true # some are for processors other than the emulated one
done

# The tests need a root that is a mount like any other, which the initial one is not.
mkdir /guest
mount -t tmpfs -o mode=755,size=90% root /guest
cd /guest
mkdir usr etc share proc sys dev run tmp
chmod 1777 tmp
ln -s usr/bin usr/sbin usr/lib usr/lib64 .
for tag in usr etc share; do
	mount -t 9p -o ro,trans=virtio,cache=loose,msize=512000 $tag $tag
done
mount -t proc proc proc
mount -t sysfs sysfs sys
mount -t devtmpfs dev dev
ln -s /proc/self/fd dev/fd
cp /busybox .
# shellcheck disable=SC2016 # for the shell on the other side
exec switch_root /guest /bin/sh -c '/share/guest.sh; echo "guest exited with $?"; /busybox poweroff -f'
