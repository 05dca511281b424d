#!/bin/bash
# PostgreSQL under load is drained and loses its node, on pools with reflinks. Usage: standbys.sh BERTH
# SCALES lists pgbench's scales, of which 70 are 1 GiB. The times are printed, and only a release build's mean anything.
# BANDWIDTH caps each transfer's bytes a second, as a network would.
# DRAINS is how often each database is drained. COMPRESS=1 puts the drained node's disk on a btrfs that compresses,
# for a machine that has room for only one copy of the database. One pass writes to that disk, and so is no baseline then.
set -euo pipefail
shopt -s inherit_errexit
berth_binary=$(realpath "$1")
cd "$(dirname "$0")/../.."
unset KUBECONFIG
suite_flags="--set failover.lostAfter=8s"
. tests/e2e/install.sh
. tests/e2e/nodes.sh
. tests/e2e/postgres.sh
pool_path=/var/lib/berth-e2e-xfs

# loop_on_btrfs NODE IMAGE: a loop device on a copy of IMAGE that is stored compressed.
loop_on_btrfs() {
  local path=$STATE/btrfs
  truncate -s 256G "$STATE/btrfs.disk"
  mkfs.btrfs -q "$STATE/btrfs.disk" >/dev/null
  on "$1" mount --mkdir -o compress-force=lzo,discard "$(losetup --find --show --direct-io=on "$STATE/btrfs.disk")" "$path"
  # mkfs has reserved blocks in its file, and btrfs would never compress that one.
  on "$1" cp --sparse=always "$2" "$path/disk"
  on "$1" losetup --find --show "$path/disk"
}

the_nodes_get_pools_on_xfs() {
  local node disk
  make_postgres_image
  for node in $first $second; do
    truncate -s 256G "$STATE/$node.disk"
    mkfs.xfs -q "$STATE/$node.disk"
    if [ "$node" = $second ] && [ -n "${COMPRESS:-}" ]; then
      disk=$(loop_on_btrfs "$node" "$STATE/$node.disk")
    else
      disk=$(losetup --find --show --direct-io=on "$STATE/$node.disk")
    fi
    on "$node" mount --mkdir "$disk" $pool_path
  done
  chart_flags+=(--set-json "pools=[{\"name\": \"xfs\", \"path\": \"$pool_path\"}]"
    --set-string "node.transferBandwidth=${BANDWIDTH:-}"
    --set-json 'volumeAttributesClasses.e2e-standby={"standbyEvery": "10s"}')
  chart upgrade
  driver_is_up
  kube apply -f - >/dev/null <<E
kind: StorageClass
apiVersion: storage.k8s.io/v1
metadata: {name: movable}
provisioner: $driver_name
volumeBindingMode: WaitForFirstConsumer
parameters: {pool: xfs, failover: durability}
E
}

# database NAME SCALE: a StatefulSet of one.
database() {
  apply <<E
kind: StatefulSet
apiVersion: apps/v1
metadata: {name: $1}
spec:
  selector: {matchLabels: {app: $1}}
  template:
    metadata: {labels: {app: $1}}
    spec:
      securityContext: {runAsUser: 999, fsGroup: 999, fsGroupChangePolicy: OnRootMismatch}
      containers:
        - name: main
          image: localhost/postgres:dev
          args: [-c, shared_buffers=128MB, -c, max_wal_size=256MB, -c, wal_level=minimal, -c, max_wal_senders=0]
          $mounting
  volumeClaimTemplates:
    - {metadata: {name: data}, spec: $(claim_spec $(($2 * 20 + 1024))Mi | sed s/berth-e2e/movable/)}
E
  await_database "$1-0"
  set_up_bank "$1-0" --scale "$2" --init-steps dtgp
}

# Keeps the same rate of writes at any size. load_database POD [COMMITS]
load_database() {
  local before commits
  before=$(query "$1" 'select count(*) from receipts')
  run_bank "$1" 3600 --rate 200 --scale "$(query "$1" 'select count(*) from pgbench_branches')" >"$STATE/pgbench.log" 2>&1 &
  for commits in $(seq 1000 1000 "${2:-1000}"); do
    until_prints t query "$1" "select count(*) > $before + $commits from receipts"
  done
}

# agent_log NODE SINCE
agent_log() { driver logs "$(driver get pods -l app.kubernetes.io/component=node --field-selector "spec.nodeName=$1" -o name)" -c berth --since-time "$2"; }
# calls NODE METHOD SINCE: the start and the end of each such call, in seconds.
calls() {
  agent_log "$1" "$3" |
    sed -nE "/method=\"$2\"/ s/^([^ ]+) .* micros=([0-9]+).*/\\1 \\2/p" |
    while read -r time micros; do date -d "$time" "+%s.%N $micros"; done | awk '{ printf "%.3f %.3f\n", $1 - $2 / 1e6, $1 }'
}
# From the first one's start to the last one's end, so kubelet's pauses between its tries count too.
span() { awk 'NR == 1 { start = $1 } { end = $2 } END { if (!NR) exit 1; printf "%.2f", end - start }'; }
# time_of WORDS: that of the log's last line with them, in seconds.
time_of() { grep "$1" | tail -n 1 | cut -d' ' -f1 | date -f - +%s.%N; }
# last_round OLD_NODE NEW_NODE SINCE: from the end of the unstage until the new node has all data.
last_round() {
  local whole
  whole=$(agent_log "$2" "$3" | time_of 'the copy is whole')
  calls "$1" NodeUnstageVolume "$3" | awk -v whole="$whole" '{ end = $2 } END { printf "%.2f", whole - end }'
}
# berths_steps OLD_NODE NEW_NODE SINCE: the time of all that the next pod depends on, also while Kubernetes is yet to make it.
berths_steps() {
  local whole
  whole=$(agent_log "$2" "$3" | time_of 'the copy is whole')
  {
    calls "$1" NodeUnpublishVolume "$3"
    calls "$1" NodeUnstageVolume "$3" | awk -v whole="$whole" '{ print $1, whole }'
    calls "$1" 'Custodian.(Release|Seal|Retire)' "$3"
    calls "$2" 'Custodian.(Adopt|Confirm)' "$3"
    calls "$2" 'Node(Stage|Publish)Volume' "$3"
  } | sort -n | awk '$2 > end { sum += $2 - ($1 > end ? $1 : end); end = $2 } END { printf "%.2f", sum }'
}
has_answered() { calls "$@" | awk 'END { print (NR > 0) }'; }
now() { date -u +%FT%T.%NZ; }
# outage POD NODE SINCE: from the last commit until the old pod has stopped on NODE, and until the next server is ready.
outage() {
  local commits last rate stopped ready
  commits=$(find "$STATE"/bank.* -name "$1.*" -exec awk '{ printf "%d.%06d\n", $5, $6 }' {} + | sort -n)
  last=$(tail -n 1 <<<"$commits")
  rate=$(awk -v last="$last" '$1 > last - 30 { count++ } END { printf "%d", count / 30 }' <<<"$commits")
  stopped=$(calls "$2" NodeUnpublishVolume "$3" | awk 'NR == 1 { print $1 } END { exit !NR }')
  ready=$(app logs --timestamps "$1" | time_of 'ready to accept connections')
  echo "$last $stopped $ready $rate" |
    awk '{ printf "down for %.2f s, of which the old pod took %.2f s to stop, after %d commits a second", $3 - $1, $2 - $1, $4 }'
}
# The trim returns the room to the machine's disk.
purge() {
  local node
  client volume purge "$(volume_of "$1")" >/dev/null
  for node in $first $second; do on "$node" fstrim $pool_path; done
}

# one_pass NAME: moves it to the second node while no pod uses it.
one_pass() {
  local since answered took
  app scale "statefulset/$1" --replicas 0 >/dev/null
  until_prints '[]' volume "data-$1-0" .mounts
  until_prints "" app get pods -o name
  since=$(now)
  client volume move "$(volume_of "data-$1-0")" --to $second >/dev/null
  answered=$(echo "$(date -d "$since" +%s.%N) $(date +%s.%N)" | awk '{ printf "%.2f", $2 - $1 }')
  took=$(calls $second 'Custodian.(Adopt|Confirm)' "$since" | span)
  echo "    one pass: $took s, and $answered s by the client's clock"
  purge "data-$1-0"
  app scale "statefulset/$1" --replicas 1 >/dev/null
  await_database "$1-0"
}

# drain_under_load NAME SECONDS: from the second node to the first.
drain_under_load() {
  local since unpublish unstage stage publish round down steps
  # Until its buffers have all been used, a database has less to write at shutdown the earlier it is stopped.
  load_database "$1-0" 12000
  since=$(now)
  drain_with_data $second --timeout="$2s"
  same "the owner when the drain returns" $first "$(volume "data-$1-0" .node)"
  await_database "$1-0"
  unpublish=$(calls $second NodeUnpublishVolume "$since" | span)
  unstage=$(calls $second NodeUnstageVolume "$since" | span)
  stage=$(calls $first NodeStageVolume "$since" | span)
  publish=$(calls $first NodePublishVolume "$since" | span)
  round=$(last_round $second $first "$since")
  echo "    pods waited for unpublish $unpublish s, stage $stage s and publish $publish s; unstage $unstage s, last round $round s"
  wait
  down=$(outage "$1-0" $second "$since")
  steps=$(berths_steps $second $first "$since")
  echo "    the drain: $down; Berth's steps took $steps s"
  kube uncordon $second >/dev/null
  holds "the events" "Normal data-$1-0" "$(events VolumeCopying)"
  purge "data-$1-0"
  driver_is_up
}

# On the second node, so that it stops on the same disk as in the drain.
restart_under_load() {
  local since down
  load_database "$1-0" 12000
  since=$(now)
  app delete pod "$1-0" >/dev/null
  await_database "$1-0"
  wait
  down=$(outage "$1-0" $second "$since")
  echo "    a restart in place: $down"
}

a_drain_loses_no_commit_and_waits_only_for_the_rest() {
  local scale name
  for scale in ${SCALES:-28 280}; do
    name=db$scale
    kube cordon $second >/dev/null
    database "$name" "$scale"
    kube uncordon $second >/dev/null
    echo "    a database of $(query "$name-0" "select pg_size_pretty(pg_database_size('postgres'))")"
    for _ in $(seq "${DRAINS:-1}"); do
      one_pass "$name"
      restart_under_load "$name"
      drain_under_load "$name" $((240 + scale / 3))
    done
    check_bank "$name-0"
    remove "statefulset/$name" "pvc/data-$name-0"
    on $first fstrim $pool_path
  done
}

# Which is why the unstage counts as downtime only as far as it holds up the stage.
no_pod_waits_for_an_unstage_but_in_its_stage() {
  local from to since staging holder
  database held 1
  from=$(node_of held) to=$(other "$(node_of held)")
  load_database held-0
  staging=$(on "$from" findmnt --list --noheadings --output TARGET | grep "$(printf %s "$(volume_of data-held-0)" | sha256sum | cut -d' ' -f1)")
  # shellcheck disable=SC2016 # The node's shell expands it.
  holder=$(on "$from" sh -c 'cd "$1" && { sleep 600 >/dev/null 2>&1 & echo $!; }' - "$staging")
  since=$(now)
  kube cordon "$from" >/dev/null
  app delete pod held-0 >/dev/null
  until_prints "$to" node_of held
  until_prints 1 has_answered "$to" NodeStageVolume "$since"
  same "the owner while its unstage fails" "$from" "$(volume data-held-0 .node)"
  on "$from" kill "$holder"
  await_database held-0
  check_bank held-0
  kube uncordon "$from" >/dev/null
  purge data-held-0
  remove statefulset/held pvc/data-held-0
}

a_class_gives_a_standby_which_a_drain_goes_to() {
  local from to
  database ledger 1
  from=$(node_of ledger) to=$(other "$(node_of ledger)")
  set_class data-ledger-0 '"e2e-standby"'
  until_prints "[\"$to\",true]" volume data-ledger-0 '.standby | [.node, .dataAt != null]'
  load_database ledger-0
  drain_with_data "$from"
  same "the owner and the standby" "[\"$to\",\"$from\"]" "$(volume data-ledger-0 '[.node, .standby.node]')"
  same "the old copies" 0 "$(old_copies "$from")"
  await_database ledger-0
  check_bank ledger-0
  kube uncordon "$from" >/dev/null
  driver_is_up
}

the_standby_of_a_lost_node_is_promoted() {
  local doomed survivor id time
  doomed=$(node_of ledger) survivor=$(other "$(node_of ledger)") id=$(volume_of data-ledger-0)
  kube cordon "$doomed" >/dev/null
  drain "$doomed" --pod-selector app.kubernetes.io/component=controller
  kube uncordon "$doomed" >/dev/null
  driver_is_up
  load_database ledger-0
  until_prints true volume data-ledger-0 ".standby.dataAt > \"$(now)\""
  holds "the refusal" "not confirmed lost" "$(client volume promote "$id" 2>&1 || true)"
  power_off "$doomed"
  kube delete node "$doomed" >/dev/null
  until_prints "Warning data-ledger-0" events VolumeNodeLost
  client volume promote "$id" >/dev/null
  until_prints "$survivor" node_of ledger
  await_database ledger-0
  wait
  time=$(app get events --field-selector reason=StandbyPromoted -o 'jsonpath={.items[0].message}' | grep -oE '[0-9-]+T[0-9:.]+Z')
  check_bank ledger-0 "$(acknowledged ledger-0 "$(date -d "$time" +%s.%N)")"

  power_on "$doomed"
  until_prints 1 old_copies "$doomed"
  until_prints "[\"$doomed\",true]" volume data-ledger-0 '.standby | [.node, .dataAt != null]'
  same "the old copies beside the new standby" 1 "$(old_copies "$doomed")"
  rbac_refused_nothing
}

scenario the_nodes_get_pools_on_xfs
scenario a_drain_loses_no_commit_and_waits_only_for_the_rest
scenario no_pod_waits_for_an_unstage_but_in_its_stage
scenario a_class_gives_a_standby_which_a_drain_goes_to
scenario the_standby_of_a_lost_node_is_promoted
