#!/bin/bash
# Fills DIR with berth, the filesystem, LVM, LUKS and copying tools that it and an operator need, and their libraries.
# Usage: make-rootfs.sh DIR BERTH
set -euo pipefail
root=$1
lacks() {
  echo "make-rootfs.sh: $1 is not installed, and the image needs it" >&2
  exit 1
}

mkdir -p "$root"/{usr/{bin,lib},etc}
# LVM runs its helpers by their full paths, and modprobe looks in one of the two lib directories.
ln -sfn bin "$root/usr/sbin"
ln -sfn usr/bin "$root/sbin"
ln -sfn usr/lib "$root/lib"
files=()
for name in "$2" mke2fs e2fsck e2undo resize2fs dumpe2fs mkfs.xfs xfs_repair xfs_db xfs_logprint mkfs.btrfs btrfs \
  lvm dmsetup thin_check wipefs cryptsetup modprobe rsync; do
  files+=("$(command -v "$name")") || lacks "$name"
done
cp -L "${files[@]}" "$root/usr/bin/"
cp /etc/mke2fs.conf "$root/etc/"
cp -L --parents /etc/ssl/certs/ca-certificates.crt "$root" || lacks ca-certificates
ln -sf mke2fs "$root/usr/bin/mkfs.ext4"
for name in thin_dump thin_delta; do ln -sf thin_check "$root/usr/bin/$name"; done

# modprobe opens these only when it meets a compressed module, so ldd does not list them.
for name in liblzma.so.5 libzstd.so.1; do
  library=$(ldconfig -p | awk -v name=$name '$1 == name && !found++ { print $NF }')
  [ -n "$library" ] || lacks $name
  files+=("$library")
  cp -L --parents "$library" "$root"
done
ldd "${files[@]}" | sed -n 's/.*\s\(\/[^ ]*\) (0x.*/\1/p' | sort -u | xargs cp -L --parents -t "$root"
