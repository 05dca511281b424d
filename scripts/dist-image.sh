#!/bin/bash
# Writes the Dockerfile's image to DIR, with no container engine. Usage, as root: dist-image.sh DIR BERTH
set -euo pipefail
version=$("$2" --version | cut -d' ' -f2)
root=$(mktemp -d)
trap 'rm -r --one-file-system "$root"' EXIT
chmod 755 "$root"
"$(dirname "$0")/image-rootfs.sh" "$root" "$2"
# This fails where the binary was built on a newer C library than the image has.
chroot "$root" /usr/bin/berth --version >/dev/null
"$(dirname "$0")/image-archive.sh" "$1/berth-image-$version.tar" "$root" "berth:$version" \
  '"Env":["PATH=/usr/bin"],"Entrypoint":["berth"],"Cmd":["serve"]'
