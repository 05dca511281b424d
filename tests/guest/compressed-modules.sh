#!/bin/bash
# Prints a /lib/modules for the guest's kernel in which device-mapper is compressed, as distributions ship it.
# dm-snapshot has zstd, as on Ubuntu, and the rest xz, as on Debian 13 and Red Hat.
set -euo pipefail
kernel=${XDG_CACHE_HOME:-$HOME/.cache}/berth-guest/$("$(dirname "$0")/boot.sh")
tree=$kernel/compressed/lib/modules
if [ ! -e "$kernel/compressed/whole" ]; then
  rm -rf "$kernel/compressed"
  mkdir -p "$tree"
  cp -al "$kernel"/root/lib/modules/* "$tree"
  version=$(ls "$tree") mapper=$(echo "$tree"/*/kernel/drivers/md)
  find "$mapper" -name '*.ko.xz' -exec xz -df {} +
  zstd -q --rm "$mapper/dm-snapshot.ko"
  find "$mapper" -name '*.ko' -exec xz -f --check=crc32 {} +
  depmod -b "$kernel/compressed" "$version"
  touch "$kernel/compressed/whole"
fi >&2
echo "$tree"
