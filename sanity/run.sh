#!/bin/bash
# Runs every spec of the official csi-sanity against a berth binary, in mount and in block mode:
# first against `berth serve`, then through a controller and an agent.
# Given a volume group, it runs on that instead, with thick or with thin volumes.
# Usage, as root: run.sh BERTH CSI_SANITY [VG thick|thin [luks2]]. MODES=mount runs one mode.
set -euo pipefail
berth=$1 sanity=$2 group=${3:-} provisioning=${4:-} encryption=${5:-none}
work=$(mktemp -d -t berth-sanity.XXXXXX)
servers=()

stop_servers() {
  local pid
  for pid in "${servers[@]}"; do
    kill "$pid" 2>/dev/null || true
    wait "$pid" || true
  done
  servers=()
}

loop_devices() { losetup -ln -O NAME,BACK-FILE | awk -v dir="$work/" 'index($2, dir) == 1 { print $1 }'; }
mounts() { findmnt -rn -o TARGET | awk -v dir="$work/" 'index($1, dir) == 1' | sort -r; }
volumes() {
  if [ -n "$group" ]; then lvs --noheadings -o lv_name -S 'lv_name=~^[vst]-' "$group"; else find "$work"/pool/{volumes,scratch} -mindepth 1; fi
}

clean_up() {
  local status=$?
  stop_servers
  [ "$status" = 0 ] || tail -n 30 "$work"/*.log
  mounts | xargs -r umount
  loop_devices | xargs -r losetup -d
  rm -rf --one-file-system "$work"
}
trap clean_up EXIT

# start NAME SUBCOMMAND FLAG...: serves on $work/NAME.sock.
start() {
  local name=$1
  shift
  "$berth" "$@" --endpoint "unix://$work/$name.sock" 2>"$work/$name.log" &
  servers+=($!)
  for _ in $(seq 600); do
    [ ! -S "$work/$name.sock" ] || return 0
    sleep 0.1
  done
  echo "berth $1 did not start" >&2
  return 1
}

check() {
  local mode
  for mode in ${MODES:-mount block}; do
    echo "csi-sanity: $mode mode, $*"
    "$sanity" "$@" --ginkgo.no-color --ginkgo.silence-skips \
      --csi.mountdir "$work/target" --csi.stagingdir "$work/staging" \
      --csi.testvolumeaccesstype "$mode" \
      --csi.testvolumesize $((64 << 20)) --csi.testvolumeexpandsize $((128 << 20)) \
      --csi.testvolumemutableparameters "$work/mutable.yaml"
  done
}

check_for_leaks() {
  local left
  left=$(loop_devices && mounts && volumes)
  if [ -n "$left" ]; then
    echo "left behind: $left" >&2
    return 1
  fi
}

if [ -n "$group" ]; then
  echo 'iops: unlimited' >"$work/mutable.yaml"
  start serve serve --state-dir "$work/state" --pool "default=lvm:$group"
  echo "{provisioning: $provisioning, encryption: $encryption}" >"$work/$provisioning.yaml"
  printf '%sSecret: {passphrase: sane}\n' CreateVolume NodeStageVolume >"$work/secrets.yaml"
  export CSI_ENDPOINT=unix://$work/serve.sock
  # With no volume that stays, each spec would wait for a new thin pool.
  "$berth" volume create resident --block --size 4Mi -p "provisioning=$provisioning" >/dev/null
  check --csi.endpoint "$CSI_ENDPOINT" --csi.testvolumeparameters "$work/$provisioning.yaml" --csi.secrets "$work/secrets.yaml"
  "$berth" volume delete resident >/dev/null
  check_for_leaks
  exit
fi

echo 'provisioning: thin' >"$work/mutable.yaml"
node=(--node-id sanity --state-dir "$work/state" --pool "default=dir:$work/pool")

start serve serve "${node[@]}"
check --csi.endpoint "unix://$work/serve.sock"
check_for_leaks
stop_servers

"$berth" certs "$work/tls"
start node node "${node[@]}" --listen 127.0.0.1:0 --tls-dir "$work/tls/node"
peer=$(sed -n 's/.* listening address=//p' "$work/node.log")
start controller controller --peer "$peer" --tls-dir "$work/tls/controller"
check --csi.endpoint "unix://$work/node.sock" --csi.controllerendpoint "unix://$work/controller.sock"
check_for_leaks
