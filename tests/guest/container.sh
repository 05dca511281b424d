#!/bin/bash
# Serves an lvm pool from the image's files alone, in namespaces of its own, with the chart's mounts.
# Usage: container.sh ROOTFS VG
set -euo pipefail
[ $$ = 1 ] || exec unshare --mount --ipc --pid --fork "$0" "$@"
root=$1 group=$2
mkdir -p "$root"/{dev,sys,proc,run/lock/lvm,work} /run/lock/lvm
for dir in dev sys run/lock/lvm; do mount --rbind "/$dir" "$root/$dir"; done
mount -t proc proc "$root/proc"
mount -t tmpfs work "$root/work"
mount --rbind "$root" "$root"
mount -o remount,bind,ro "$root"
berth() { env -i PATH=/usr/bin CSI_ENDPOINT=unix:///work/csi.sock "$(command -v chroot)" "$root" berth "$@"; }

berth serve --node-id contained --state-dir /work/state --pool "default=lvm:$group" --log-level warn &
for _ in $(seq 600); do [ -S "$root/work/csi.sock" ] || sleep 0.1; done
echo secret >"$root/work/key"
for volume in thick:btrfs:none thin:ext4:luks2; do
  IFS=: read -r provisioning filesystem encryption <<<"$volume"
  berth volume create db --size 128Mi --fs "$filesystem" -p "provisioning=$provisioning" -p "encryption=$encryption" \
    --passphrase-file /work/key >/dev/null
  berth volume mount db /work/db --passphrase-file /work/key >/dev/null
  echo kept >"$root/work/db/note"
  berth volume unmount db >/dev/null
  berth volume mount db /work/db --passphrase-file /work/key >/dev/null
  grep -qx kept "$root/work/db/note"
  berth volume unmount db >/dev/null
  berth volume delete db >/dev/null
done
berth disk list | grep -q 'in the pool'
echo "container: ok"
