# shellcheck shell=bash disable=SC2154
# What the Kubernetes suite asserts. The scenarios run in order and build on each other.

a_stateful_set_gets_volumes_on_both_nodes() {
  apply <<E
kind: StatefulSet
apiVersion: apps/v1
metadata: {name: db}
spec:
  replicas: 2
  podManagementPolicy: Parallel
  selector: {matchLabels: {app: db}}
  template:
    metadata: {labels: {app: db}}
    spec:
      containers: [$(container "$mounting")]
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - {topologyKey: berth.csi.local/node, labelSelector: {matchLabels: {app: db}}}
  volumeClaimTemplates:
    - {metadata: {name: data}, spec: $(claim_spec 320Mi 'volumeAttributesClassName: e2e-slow')}
E
  local pod
  for pod in db-0 db-1; do
    ready $pod
    holds "the filesystem" " xfs " "$(inside $pod 'grep " /data " /proc/mounts')"
    inside $pod 'dd if=/dev/urandom of=/data/io bs=1M count=32 conv=fsync 2>/dev/null; cd /data; sha256sum io >sum; sync sum'
  done
  first=$(volume data-db-0 .node) second=$(volume data-db-1 .node)
  [ "$first" != "$second" ] || fail "both volumes are on $first"
}

block_ephemeral_fs_group_and_read_write_once_pod_work() {
  claim raw 64Mi 'volumeMode: Block'
  pod raw raw "" 'volumeDevices: [{name: data, devicePath: /dev/data}]'
  pod scratch "ephemeral: {volumeClaimTemplate: {spec: $(claim_spec 300Mi)}}" 'securityContext: {runAsUser: 1000, fsGroup: 2000}'
  claim solo 300Mi "" ReadWriteOncePod
  pod solo solo
  ready raw
  ready scratch
  ready solo

  same "the block device" "hello $((64 << 20))" \
    "$(inside raw 'printf "hello " >/dev/data; head -c 6 /dev/data; blockdev --getsize64 /dev/data')"
  same "the owner" "1000:2000" "$(inside scratch 'touch /data/mine; stat -c %u:%g /data/mine')"
  inside solo 'echo kept >/data/note'
  pod rival solo
  until_prints Unschedulable field pod/rival '{.status.conditions[0].reason}'
  remove pod/solo
  ready rival
  same "the data" kept "$(inside rival 'cat /data/note')"
  remove pod/raw pod/scratch pod/rival pvc/raw pvc/solo
  until_prints 2 volume_count
}

# `make bench` measures how closely a limit is kept. Here it only has to hold, and to move.
a_class_change_changes_the_iops_inside_the_running_pod() {
  local pod slow fast
  for pod in db-0 db-1; do
    slow=$(iops $pod 500)
    set_class data-$pod '"e2e-fast"'
    class_is data-$pod e2e-fast
    fast=$(iops $pod 2500)
    echo "    $pod: $slow IOPS under a limit of 100, then $fast under 500"
    ((slow <= 110 && fast <= 550 && fast > 3 * slow)) || fail "the limits are not in force"
  done
}

modify_status() { field "pvc/$1" '{.status.modifyVolumeStatus.status}'; }
conditions() { field "pvc/$1" '{.status.conditions[*].message}'; }
is_infeasible() {
  until_prints Infeasible modify_status "$1"
  holds "the claim's message" 'it exceeds maxIops=100000 of the pool "default"; accepted: at most 100000' "$(conditions "$1")"
}

an_infeasible_class_shows_and_can_be_taken_back() {
  local before none
  before=$(volume data-db-0 .parameters)
  set_class data-db-0 '"e2e-impossible"'
  is_infeasible data-db-0
  same "the parameters" "$before" "$(volume data-db-0 .parameters)"
  set_class data-db-0 '"e2e-fast"'
  until_prints "" modify_status data-db-0
  until_prints "" conditions data-db-0
  class_is data-db-0 e2e-fast
  same "the parameters" "$before" "$(volume data-db-0 .parameters)"

  for none in null '""'; do
    claim plain 300Mi
    pod plain plain
    ready plain
    before=$(volume plain .parameters)
    set_class plain '"e2e-impossible"'
    is_infeasible plain
    set_class plain "$none"
    until_prints "" modify_status plain
    until_prints "" conditions plain
    same "the parameters" "$before" "$(volume plain .parameters)"
    class_is plain ""
    inside plain 'touch /data/still-writable'
    remove pod/plain pvc/plain
  done
  until_prints 2 volume_count
}

expansion_is_online_and_recovers_from_an_infeasible_size() {
  request_size data-db-0 600Mi
  request_size data-db-1 10Gi
  has_size data-db-0 600Mi
  (($(mebibytes_in db-0) > 500)) || fail "the filesystem has not grown"
  until_prints ControllerResizeInfeasible field pvc/data-db-1 '{.status.allocatedResourceStatuses.storage}'
  holds "the claim's message" "has no room to grow" "$(conditions data-db-1)"
  same "the size" $((320 << 20)) "$(volume data-db-1 .sizeBytes)"
  request_size data-db-1 600Mi
  has_size data-db-1 600Mi
  (($(mebibytes_in db-1) > 500)) || fail "the filesystem has not grown"
}

a_claim_too_large_for_one_node_lands_on_the_other() {
  claim filler 1000Mi
  pod filler filler "$(on_node "$first")"
  ready filler
  claim large 1000Mi
  pod large large "affinity: {nodeAffinity: {preferredDuringSchedulingIgnoredDuringExecution: [{weight: 100, preference:
    {matchExpressions: [{key: berth.csi.local/node, operator: In, values: ['$first']}]}}]}}"
  ready large
  same "the node" "$second" "$(volume large .node)"
  remove pod/filler pod/large pvc/filler pvc/large
  until_prints 2 volume_count
}

# disturb NAME SIZE COMMAND...: orders a claim and an expansion, runs COMMAND, and awaits both.
disturb() {
  claim "$1" 300Mi
  pod "$1" "$1"
  request_size data-db-0 "$2"
  "${@:3}"
  ready "$1"
  has_size data-db-0 "$2"
  remove "pod/$1" "pvc/$1"
}

kills_and_an_upgrade_disturb_no_writer() {
  secrets() { driver get secret e2e-authority -o 'jsonpath={.data}'; }
  local before
  before=$(secrets)
  start_writer db-0
  start_writer db-1
  # Frozen first, so that the work is certain to be pending when they die.
  signal_berth STOP controller
  disturb controllers 640Mi signal_berth KILL controller
  signal_berth STOP node
  disturb agents 680Mi signal_berth KILL node
  rbac_refused_nothing
  chart upgrade --set logLevel=debug
  disturb upgrade 720Mi driver_is_up
  same "the authority" "$before" "$(secrets)"
  check_writer db-0
  check_writer db-1
}

a_reinstall_finds_the_data() {
  app scale statefulset/db --replicas 0 >/dev/null
  until_prints "" field pods '{.items[*].metadata.name}'
  until_prints "" on_hosts "$loop_devices"
  rbac_refused_nothing
  uninstall
  chart install
  driver_is_up
  app scale statefulset/db --replicas 2 >/dev/null
  local pod
  for pod in db-0 db-1; do
    ready $pod
    same "the data" "io: OK" "$(inside $pod 'cd /data; sha256sum -c sum')"
  done
}

a_claim_deleted_by_mistake_is_undeleted() {
  claim precious 300Mi 'volumeAttributesClassName: e2e-kept'
  pod precious precious
  ready precious
  inside precious 'echo irreplaceable >/data/note'
  local id
  id=$(volume_of precious)
  remove pod/precious pvc/precious
  until_prints 2 volume_count
  same "the trash" "$id" "$(client volume list --deleted | jq -r '.[].deleted.id')"

  driver exec deploy/e2e-controller -c berth -- berth volume undelete berth-e2e-apps/precious |
    kube apply -f - >/dev/null
  claim precious 300Mi 'volumeAttributesClassName: e2e-kept'
  pod rescuer precious
  ready rescuer
  same "the data" irreplaceable "$(inside rescuer 'cat /data/note')"
  kube patch pv "$id" -p '{"spec": {"persistentVolumeReclaimPolicy": "Delete"}}' >/dev/null
  remove pod/rescuer pvc/precious
  until_prints 2 volume_count
  client volume purge "$id" >/dev/null
}

a_leak_is_swept() {
  rbac_refused_nothing
  chart upgrade --set sweeper.interval=2s --set sweeper.grace=0s --set sweeper.orphansWithData=trash
  driver_is_up
  claim leak 300Mi
  pod leak leak
  ready leak
  local id pv
  id=$(volume_of leak) pv=$(field pvc/leak '{.spec.volumeName}')
  kube patch pv "$pv" -p '{"spec": {"persistentVolumeReclaimPolicy": "Retain"}}' >/dev/null
  remove pod/leak pvc/leak
  kube delete pv "$pv" >/dev/null
  until_prints 2 volume_count
  same "the trash" "$id orphaned" "$(client volume list --deleted | jq -r '.[].deleted | "\(.id) \(.cause)"')"
  client volume purge "$id" >/dev/null
  rbac_refused_nothing
}

extra() { client pool list | jq -r '.[] | select(.name == "extra" and .problem == null) | "\(.node) \(.sizeBytes)"'; }

node_groups_get_their_own_pools() {
  local pools
  pools='[{"name": "default", "path": "/var/lib/berth-e2e-pool"}, {"name": "extra", "path": "/var/lib/berth-e2e/extra", "size": 1073741824}]'
  chart upgrade --set-json "nodeGroups=[{\"name\": \"big\", \"label\": \"berth.csi.local/node\", \"values\": [\"$first\"], \"pools\": $pools}]"
  until_prints "$first 1073741824" extra
  until_prints "1 1" driver get daemonset e2e-node e2e-node-big -o 'jsonpath={.items[*].status.numberReady}'
}

loop_devices="cat /sys/block/loop*/loop/backing_file 2>/dev/null | grep -F -f /tmp/ids || true"
leftovers="ls -A /pool/volumes /pool/scratch | grep '^[vst]-' || true; grep -F /$driver_name/ /proc/1/mountinfo || true; $loop_devices"

deleting_everything_leaves_nothing() {
  local in_use
  in_use=$(on_hosts "$leftovers")
  holds "the loop devices while in use" "$(volume_of data-db-0)/data.img" "$in_use"
  holds "the mounts while in use" globalmount "$in_use"
  remove statefulset/db
  remove pvc --all
  until_prints 0 volume_count
  until_prints "" on_hosts "$leftovers"
  rbac_refused_nothing
}
