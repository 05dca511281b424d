#!/bin/bash
# Writes a directory as an image that `docker load` and `ctr images import` take.
# CONFIG is a part of its configuration, such as '"Entrypoint":["berth"]'. Usage: image-archive.sh ARCHIVE DIR TAG CONFIG
set -euo pipefail
parts=$(mktemp -d "$1.XXXX")
trap 'rm -r "$parts"' EXIT
tar -C "$2" -cf "$parts/layer.tar" .
printf '{"architecture":"%s","os":"linux","config":{%s},"rootfs":{"type":"layers","diff_ids":["sha256:%s"]}}' \
  "$(dpkg --print-architecture)" "$4" "$(sha256sum <"$parts/layer.tar" | cut -d' ' -f1)" >"$parts/config.json"
printf '[{"Config":"config.json","RepoTags":["%s"],"Layers":["layer.tar"]}]' "$3" >"$parts/manifest.json"
tar -C "$parts" -cf "$1" manifest.json config.json layer.tar
