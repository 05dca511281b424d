#!/bin/bash
# Runs the README's first example with its own /var/lib, /run and /mnt. Usage, as root: readme.sh BIN_DIR README
set -euo pipefail
[ $$ = 1 ] || exec unshare --mount --net --pid --fork --kill-child --mount-proc "$0" "$@"
# shellcheck source=tests/e2e/check.sh
. "$(dirname "$0")/../e2e/check.sh"
PATH=$1:$PATH
steps=$(sed -n '/^berth volume create/,/^```/p' "$2" | sed '/^```/,$d')
holds "the example" "berth volume delete" "$steps"

state=$(mktemp -d)
finish() {
  berth volume unmount db >/dev/null 2>&1 || true
  rm -rf --one-file-system "$state"
}
trap finish EXIT
mount --bind "$state" /var/lib
for dir in /run /mnt; do mount -t tmpfs tmpfs $dir; done
berth serve 2>/run/berth.log &
until_prints "[]" berth volume list -o json

while read -r step; do
  case $step in
  *"# refused"*) ! bash -c "$step" </dev/null 2>/dev/null || fail "accepted: $step" ;;
  *unmount*) same "the greeting" hello "$(cat /mnt/db/greeting)" ;&
  *) bash -c "$step" </dev/null >/dev/null || fail "$step" ;;
  esac
done <<<"$steps"
same "the volumes" "[]" "$(berth volume list -o json)"
