#!/bin/bash
# Fills DIR as the Dockerfile fills the image, with no container engine: its Debian release is bootstrapped, once.
# Usage: image-rootfs.sh DIR BERTH
set -euo pipefail
root=$(realpath -m "$1") berth=$(realpath "$2")
cd "$(dirname "$0")/.."
release=$(sed -n 's/^ARG TOOLS_IMAGE=.*debian:\([a-z]*\)-slim$/\1/p' Dockerfile)
packages=$(sed -n 's/^ARG TOOLS="\(.*\)"$/\1/p' Dockerfile)
tree=${XDG_CACHE_HOME:-$HOME/.cache}/berth-image/${release:?the Dockerfile names no Debian release}-$(cksum <<<"${packages:?}" | cut -d' ' -f1)
if [ ! -e "$tree/bootstrapped" ]; then
  scripts/install-packages.sh mmdebstrap:mmdebstrap
  rm -rf --one-file-system "$tree"
  mkdir -p "$tree"
  unshare --mount mmdebstrap --quiet --variant=minbase --include="$packages" "$release" "$tree"
  touch "$tree/bootstrapped"
fi
mkdir -p "$root" "$tree/rootfs" "$tree/input"
# shellcheck disable=SC2016 # The inner shell expands them.
unshare --mount sh -ec 'mount --bind "$1" "$0/rootfs"; mount -t tmpfs input "$0/input"
  cp scripts/make-rootfs.sh "$0/input"; strip -o "$0/input/berth" "$2"
  env -i PATH=/input:/usr/sbin:/usr/bin "$(command -v chroot)" "$0" make-rootfs.sh /rootfs berth' "$tree" "$root" "$berth"
chroot "$tree" sh -c 'tar -ch /usr/share/doc/*/copyright 2>/dev/null' | tar -x -C "$root"
