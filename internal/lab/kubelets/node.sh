#!/bin/bash
# A node's first process, in namespaces of its own. It runs containerd and the
# kubelet, and keeps all that they write away from the machine.
set -euo pipefail
here=$(dirname "$0")

# The kubelet takes the root of its cgroup namespace for the whole machine.
if [[ ${1:-} != in-cgroup ]]; then
	for parent in $CGROUPS; do
		mkdir "$parent/$NODE_NAME"
		echo $$ >"$parent/$NODE_NAME/cgroup.procs"
	done
	exec unshare --cgroup bash "$0" in-cgroup
fi
hostname "$NODE_NAME"

# The machine's sysfs would show the machine's interfaces and cgroups.
mount -t sysfs sysfs /sys
if [[ $(</proc/self/cgroup) == 0::/ ]]; then
	mount -t cgroup2 cgroup2 /sys/fs/cgroup
	# With version 2, a cgroup must be empty to give its controllers to the pods' cgroups.
	mkdir /sys/fs/cgroup/system
	echo $$ >/sys/fs/cgroup/system/cgroup.procs
	for controller in $(</sys/fs/cgroup/cgroup.controllers); do
		echo "+$controller" >/sys/fs/cgroup/cgroup.subtree_control
	done
else
	mount -t tmpfs cgroups /sys/fs/cgroup
	while IFS=: read -r _ controllers _; do
		[[ $controllers ]] || continue
		dir=/sys/fs/cgroup/${controllers#name=}
		mkdir "$dir"
		[[ $controllers != name=* ]] || controllers=none,$controllers
		mount -t cgroup -o "$controllers" cgroup "$dir"
	done </proc/self/cgroup
fi

mount -t tmpfs state /var/lib
mount -t tmpfs logs /var/log
mkdir -p /var/lib/node/{cni,images}
cp "$here"/{kubeconfig,containerd.toml,kubelet.yaml} /var/lib/node
cp "$here/pods.conflist" /var/lib/node/cni
mount --bind "$IMAGES" /var/lib/node/images
mount -t tmpfs run /run
export HOME=/var/lib/node TMPDIR=/run PATH=$CONTAINERD_BIN:$PATH
ln -s "$CNI_BIN" /var/lib/node/cni-bin

# containerd and the kubelet create directories in these, such as kube-proxy's hostPath /lib/modules.
for dir in /etc /lib /opt /usr; do
	[[ ! -L $dir ]] || continue
	mkdir -p /var/lib/overlays$dir/{upper,work}
	mount -t overlay overlay -o "lowerdir=$dir,upperdir=/var/lib/overlays$dir/upper,workdir=/var/lib/overlays$dir/work" $dir
done
mount -o remount,bind,ro /

# The kubelet sets these, and no namespace covers them. It gets plain files.
for key in vm/{overcommit_memory,panic_on_oom} kernel/{panic,panic_on_oops,keys/root_maxkeys,keys/root_maxbytes}; do
	copy=/var/lib/node/${key//\//.}
	cat /proc/sys/$key >"$copy"
	mount --bind "$copy" /proc/sys/$key
done

# The kubelet needs shared mounts. unshare made them private first, so none is shared with the machine.
mount --make-rshared /

containerd --config=/var/lib/node/containerd.toml --log-level=warn &
for image in /var/lib/node/images/*.tar; do
	# The kubelet sees no other namespace. ctr waits for containerd to listen.
	ctr --namespace=k8s.io images import "$image"
done
"$KUBELET" --config=/var/lib/node/kubelet.yaml --kubeconfig=/var/lib/node/kubeconfig --node-ip="$NODE_IPS" &
wait -n
