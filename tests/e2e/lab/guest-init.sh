#!/bin/bash
# What the emulated node runs at each boot. Usage: guest-init.sh STATE NODE_NUMBER MODULES
set -euo pipefail
state=$1 node=node$2
grep -q QEMU /sys/class/dmi/id/sys_vendor || { echo "guest-init.sh runs only in the emulated machine" >&2; exit 1; }
hostname "$node"
mount --make-rshared /
mkdir -p /lib/modules
mount --bind "$3" /lib/modules
modprobe -a virtio_net bridge veth
ip link set lo up
sh -e "$state/$node/address.sh"
echo 1 >/proc/sys/net/ipv4/ip_forward

# Images, kubelet's state and Berth's outlive a power cut, as on a real node.
blkid -p /dev/disk0 >/dev/null || mkfs.ext4 -q -E nodiscard,assume_storage_prezeroed=1 /dev/disk0
mount /dev/disk0 /var
mkdir -p /var/{lib/kubelet,log,tmp}
ln -sfn /run /var/run

containerd --config "$state/$node/containerd.toml" >>/out/containerd.log 2>&1 &
"$(dirname "$0")/sshd.sh" "$state" "$2" >>/out/sshd.log 2>&1 &
until [ -S /run/containerd/containerd.sock ]; do sleep 0.2; done
if [ ! -e /var/has-images ]; then
  while read -r name; do ctr -n k8s.io images import "$state/images/$name.tar"; done <"$state/$node/images"
  touch /var/has-images
  sync
fi
# Under emulation, gathering statistics at the usual pace would take most of the CPU.
sh "$state/$node/kubelet.sh" --housekeeping-interval 50s >>/out/kubelet.log 2>&1
