#!/bin/busybox sh
# The guest's first process. It runs /payload/test on the host's files, which it
# sees read-only, prints the exit code and powers off.
/bin/busybox --install -s /bin
export PATH=/bin
trap 'echo "guest exit code: $?"; poweroff -f' EXIT
set -e
. /settings

for module in /modules/*; do insmod "$module"; done
mount -t 9p -o ro,trans=virtio,version=9p2000.L,cache=loose,msize=512000 host /host
mount -t proc proc /host/proc
mount -t sysfs sysfs /host/sys
mount -t devtmpfs dev /host/dev
mount -t tmpfs run /host/run
mv /payload /host/run/

# Modules load on demand, as on a node. The kernel runs this path out here, and
# iptables-legacy runs it under /host.
printf '#!/bin/sh\nexec "%s" -d "%s" "$@"\n' "$MODPROBE" "$KERNEL" >/host/run/modprobe
printf '#!/bin/sh\nexec chroot /host "%s" -d "%s" "$@"\n' "$MODPROBE" "$KERNEL" >/run/modprobe
chmod +x /host/run/modprobe /run/modprobe
echo /run/modprobe >/host/proc/sys/kernel/modprobe

ip link set lo up
ip link set eth0 up
ip address add 10.0.2.15/24 dev eth0

chroot /host /usr/bin/env -i "$@"
