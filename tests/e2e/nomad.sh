#!/bin/bash
# Runs deploy/nomad's job and volume under a real Nomad, in namespaces of its own.
# Usage, as root: nomad.sh BERTH
set -euo pipefail
berth=$(realpath "$1")
cd "$(dirname "$0")/../.."
export STATE=${TMPDIR:-/tmp}/berth-e2e.$$
. tests/e2e/lab/lib.sh
. tests/e2e/check.sh
. tests/e2e/lab/s3.sh

need nomad "conda-forge has it."
need dockerd "Debian's docker.io has it."
scripts/install-packages.sh containerd:containerd ip:iproute2 busybox:busybox-static pgrep:procps jq:jq
nomad() { on host env NOMAD_CLI_SHOW_HINTS=false nomad "$@"; }
plugin_dir=/var/lib/nomad/client/csi/node/berth
pool=$STATE/host/var/lib/berth/pools/default

finish() {
  local status=$?
  set +e
  [ $status = 0 ] || tail -n 15 "$STATE/host/nomad.log" "$STATE"/host/var/lib/nomad/alloc/*/alloc/logs/*.stderr.*
  nomad job stop -purge berth >/dev/null 2>&1
  tests/e2e/lab/down.sh >/dev/null
  echo "e2e-nomad: $passed passed, $((status != 0)) failed"
}

# volume create|register SED_SCRIPT: submits the example volume, edited.
volume() { sed -E "$2" deploy/nomad/example.volume.hcl | nomad volume "$1" -; }
status() { nomad volume status -type csi -json data | jq -r "$1"; }
healthy() { nomad plugin status -type csi -json berth | jq -c '[.ControllersHealthy, .NodesHealthy]'; }
in_task() { nomad alloc exec -i=false -job user /bin/busybox sh -ec "$1"; }
refuses() {
  local output
  ! output=$(volume "$1" "$2" 2>&1) || fail "nomad volume $1 accepted $2"
  holds "the refusal" "$3" "$(tr -s '\n\t ' ' ' <<<"$output")"
}

# start_user [docker]
start_user() {
  local driver=${1:-exec} container=""
  [ "$driver" = exec ] || container=$'image = "localhost/busybox:dev"\nnetwork_mode = "none"'
  nomad job run -detach - >/dev/null <<E
job "user" {
  group "user" {
    volume "data" {
      type            = "csi"
      source          = "data"
      access_mode     = "single-node-writer"
      attachment_mode = "file-system"
    }
    task "user" {
      driver = "$driver"
      config {
        $container
        command = "/bin/busybox"
        args    = ["sleep", "86400"]
      }
      kill_timeout = "1s"
      volume_mount {
        volume      = "data"
        destination = "/data"
      }
    }
  }
}
E
  until_prints up in_task 'echo up'
}

stop_user() {
  nomad job stop -purge -detach user >/dev/null
  until_prints "" status .AccessMode
}

# The shipped job, with each container swapped for a plain process, so that no image is needed. run_job FLAG...
run_job() {
  nomad job run -output -var image=unused -var 'stores=["far=s3://bucket/berth,endpoint=http://127.0.0.1:9000"]' "$@" - <deploy/nomad/berth.nomad.hcl |
    jq --arg berth "$berth" --arg dir "$plugin_dir" '.Job.TaskGroups[].Tasks[] |=
      (.Driver = "raw_exec" | .Config = {command: $berth, args: .Config.args} | .CSIPluginConfig.StagePublishBaseDir = $dir)' |
    nomad job run -detach -json - >/dev/null
  until_prints "[1,1]" healthy
}

the_job_brings_up_an_agent_and_a_controller() {
  local identity
  "$berth" certs "$STATE/tls"
  for identity in node controller; do
    nomad var put "nomad/jobs/berth/$identity" "ca=@$STATE/tls/$identity/ca.crt" \
      "certificate=@$STATE/tls/$identity/tls.crt" "key=@$STATE/tls/$identity/tls.key" >/dev/null
  done
  start_s3 host 127.0.0.1 "$STATE/s3"
  nomad var put nomad/jobs/berth/node/berth "credentials=@$STATE/s3/credentials" "passphrase=@$STATE/s3/passphrase" >/dev/null
  run_job
}

a_volume_is_created_and_mounted() {
  volume create "" >/dev/null
  id=$(status .ExternalID)
  same "the topology" host "$(status '.Topologies[] | values | .Segments["berth.csi.local/node"]')"
  start_user
  holds "the filesystem" " xfs " "$(in_task '/bin/busybox grep " /data " /proc/mounts')"
  # The task is not root, and a new filesystem belongs to root.
  on host sh -c "chmod 777 $plugin_dir/per-alloc/*/data/*"
  in_task 'echo precious >/data/note'
}

grown='s/1GiB/2GiB/'
registered() { echo "$grown; \$a external_id = \"$id\""; }
has_its_data() {
  same "the volume" "$id" "$(status .ExternalID)"
  same "the pool" "$id" "$(ls "$pool/volumes")"
  same "the data" precious "$(in_task '/bin/busybox cat /data/note')"
}

it_grows_while_in_use() {
  volume create "$grown" >/dev/null
  same "the capacity" $((2 << 30)) "$(status .Capacity)"
  (($(in_task '/bin/busybox df -m /data' | awk 'END { print $(NF - 4) }') > 1900)) || fail "the filesystem has not grown"
}

incompatible_changes_are_refused() {
  local topology='s/^parameters/topology_request {\nrequired {\ntopology {\nsegments { "berth.csi.local\/node" = "far" }\n}\n}\n}\n&/'
  refuses create "$grown; $topology" topology
  refuses register "$topology; $(registered)" topology
  refuses create "$grown; s/thick/thin/" parameters
  refuses register "s/thick/thin/; $(registered)" parameters
  refuses create "$grown; s/single-node-writer/single-node-reader-only/" "in use"
  has_its_data
}

compatible_repeats_keep_the_volume() {
  local reader='s/^parameters/capability {\naccess_mode = "single-node-reader-only"\nattachment_mode = "file-system"\n}\n&/'
  volume create "$grown; $reader" >/dev/null
  volume register "$reader; $(registered)" >/dev/null
  has_its_data

  # Once Nomad has forgotten the volume, the verdicts are Berth's own.
  stop_user
  nomad volume deregister data >/dev/null
  refuses create "$grown; s/thick/thin/" "parameter provisioning"
  volume create "" >/dev/null
  start_user
  has_its_data
}

a_thin_snapshot_is_restored() {
  local snapshot sockets=("$STATE"/host/var/lib/nomad/client/csi/plugins/*/csi.sock)
  stop_user
  take() { nomad volume snapshot create -verbose -parameter provisioning=thin data nightly | awk "NR == 2 { print \$$1 }"; }
  until_prints true take NF
  snapshot=$(take 1)
  same "less than its size is booked" true \
    "$(on host "$berth" snapshot get nightly --endpoint "${sockets[0]#"$STATE"/host}" -o json | jq '.bookedBytes < 1e9')"
  nomad volume delete -type csi data >/dev/null
  volume create "$grown; \$a snapshot_id = \"$snapshot\"" >/dev/null
  nomad volume snapshot delete berth "$snapshot" >/dev/null
  id=$(status .ExternalID)
  start_user
  has_its_data
}

a_backup_outlives_its_volume() {
  local backup
  stop_user
  take() { nomad volume snapshot create -verbose -parameter store=far data offsite | awk "NR == 2 { print \$$1 }"; }
  until_prints true take NF
  backup=$(take 1)
  nomad volume delete -type csi data >/dev/null
  same "the pool" "" "$(ls "$pool/volumes")"
  volume create "$grown; \$a snapshot_id = \"$backup\"" >/dev/null
  nomad volume snapshot delete berth "$backup" >/dev/null
  same "the store" store.json "$(ls "$STATE/s3/data/bucket/berth")"
  id=$(status .ExternalID)
  start_user
  has_its_data
}

# What the doctor says of the controller's certificate and of the agent's.
certificates() {
  local socket
  for socket in "$STATE"/host/var/lib/nomad/client/csi/plugins/*/csi.sock; do
    on host "$berth" doctor --endpoint "${socket#"$STATE"/host}" -o json 2>/dev/null |
      jq -r 'map(select(.subject == "certificate").level) | select(length == 2) | join(" ")' || true
  done
}

the_client_gets_a_certificate_of_its_own() {
  same "the certificates" "ok warning" "$(certificates)"
  cp -r "$("$berth" certs "$STATE/tls" --node host)" "$STATE/host/var/lib/berth/tls"
  run_job -var node_tls_dir=/var/lib/berth/tls
  until_prints "ok ok" certificates
  until_prints "[1,1]" healthy
  has_its_data
}

# The rate of so many direct writes in the task.
iops() {
  local start=$EPOCHREALTIME
  in_task "/bin/busybox dd if=/dev/zero of=/data/io bs=4k count=$1 oflag=direct conv=notrunc 2>/dev/null"
  echo $(($1 * 1000000 / (${EPOCHREALTIME/./} - ${start/./})))
}

limits_hold_for_exec_and_docker_tasks() {
  local driver free slow sockets=("$STATE"/host/var/lib/nomad/client/csi/plugins/*/csi.sock)
  limit() { on host "$berth" volume modify data "iops=$1" --endpoint "${sockets[0]#"$STATE"/host}" >/dev/null; }
  limit 100
  # Docker makes its cgroup only with its first container, which comes after the limit.
  for driver in exec docker; do
    stop_user
    start_user $driver
    slow=$(iops 500)
    limit unlimited
    free=$(iops 2000)
    limit 100
    echo "    $driver: $free IOPS with no limit, and $slow under 100"
    ((slow <= 110 && free > 200)) || fail "the limit is not in force"
  done
}

a_delete_leaves_nothing() {
  stop_user
  nomad volume delete -type csi data >/dev/null
  same "the pool" "" "$(ls "$pool/volumes")"
  same "the loop devices" "" "$(losetup -l | grep -F "$id" || true)"
  same "the mounts" "" "$(on host grep -F "$plugin_dir/" /proc/mounts || true)"
}

start_docker() {
  # It writes a key under /etc.
  on host sh -c 'mkdir /run/etc /run/etc.work; mount -t overlay -o lowerdir=/etc,upperdir=/run/etc,workdir=/run/etc.work etc /etc'
  echo '{}' >"$STATE/docker.json"
  daemon host docker dockerd --config-file "$STATE/docker.json" --bridge none --iptables=false --storage-driver vfs
  await 60 on host docker info
  add_busybox "$STATE/busybox"
  image busybox "$STATE/busybox" '"Cmd":["sh"]'
  on host docker load <"$STATE/images/busybox.tar" >/dev/null
}

mkdir -p "$STATE"
touch "$STATE/.lab"
trap finish EXIT
boot host
start_docker
daemon host nomad nomad agent -dev -config "$PWD/tests/e2e/lab/nomad.hcl"
await 60 nomad node status -self
nomad version | sed -n 1p

scenario the_job_brings_up_an_agent_and_a_controller
scenario a_volume_is_created_and_mounted
scenario it_grows_while_in_use
scenario incompatible_changes_are_refused
scenario compatible_repeats_keep_the_volume
scenario a_thin_snapshot_is_restored
scenario a_backup_outlives_its_volume
scenario the_client_gets_a_certificate_of_its_own
scenario limits_hold_for_exec_and_docker_tasks
scenario a_delete_leaves_nothing
