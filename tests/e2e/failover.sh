#!/bin/bash
# The failover suite. It deletes nodes, so it runs only on a cluster of its own. Usage: failover.sh BERTH
set -euo pipefail
berth_binary=$(realpath "$1")
cd "$(dirname "$0")/../.."
unset KUBECONFIG
suite_flags="--set failover.lostAfter=8s --set failover.requireAcknowledgement=true --set node.transferBandwidth=8Mi --set pools[0].name=default,pools[0].path=/var/lib/berth-e2e-pool,pools[0].size=8Gi"
. tests/e2e/install.sh
. tests/e2e/nodes.sh

# database NAME MODE: a StatefulSet of one, with a class of its own.
database() {
  kube apply -f - >/dev/null <<E
kind: StorageClass
apiVersion: storage.k8s.io/v1
metadata: {name: $1, annotations: {berth.csi.local/accept-data-loss: "true"}}
provisioner: $driver_name
volumeBindingMode: WaitForFirstConsumer
parameters: {failover: $2}
E
  apply <<E
kind: StatefulSet
apiVersion: apps/v1
metadata: {name: $1}
spec:
  selector: {matchLabels: {app: $1}}
  template:
    metadata: {labels: {app: $1}}
    spec: {containers: [$(container "$mounting")]}
  volumeClaimTemplates:
    - {metadata: {name: data}, spec: $(claim_spec 128Mi | sed "s/berth-e2e/$1/")}
E
  ready "$1-0"
  write "$1"
}

declare -A sums
checksum() { inside "$1-0" 'sha256sum /data/io'; }
# Some six seconds' worth under the bandwidth cap.
write() {
  inside "$1-0" 'dd if=/dev/urandom of=/data/io bs=1M count=48 conv=fsync 2>/dev/null'
  sums[$1]=$(checksum "$1")
}
is_up_on() {
  until_prints "$2" node_of "$1"
  ready "$1-0"
}
is_intact_on() {
  is_up_on "$1" "$2"
  same "the data of $1" "${sums[$1]}" "$(checksum "$1")"
}

a_risky_claim_must_be_acknowledged() {
  kube apply -f - >/dev/null <<E
kind: StorageClass
apiVersion: storage.k8s.io/v1
metadata: {name: risky}
provisioner: $driver_name
parameters: {failover: Availability}
E
  try() {
    app create --dry-run=server -o name -f - 2>&1 <<E | grep -o 'berth.csi.local/accept-data-loss\|^persistentvolumeclaim/c'
kind: PersistentVolumeClaim
apiVersion: v1
metadata: {name: c, $2}
spec: $(claim_spec 1Mi | sed "s/berth-e2e/$1/")
E
  }
  until_prints berth.csi.local/accept-data-loss eval 'try risky "" || true'
  same "a claim that accepts" persistentvolumeclaim/c "$(try risky 'annotations: {berth.csi.local/accept-data-loss: "true"}')"
  same "a pod's claim" persistentvolumeclaim/c "$(try risky 'ownerReferences: [{apiVersion: v1, kind: Pod, name: p, uid: "1"}]')"
  same "a pinned claim" persistentvolumeclaim/c "$(try berth-e2e "")"
}

a_drain_takes_the_data_along() {
  database ledger durability
  local from to
  from=$(node_of ledger) to=$(other "$(node_of ledger)")
  drain_with_data "$from"
  same "the owner when the drain returns" "$to" "$(volume data-ledger-0 .node)"
  is_intact_on ledger "$to"
  same "the events" "Normal data-ledger-0 Normal data-ledger-0" "$(events VolumeMoving) $(events VolumeMoved)"
  same "the old copies" 1 "$(old_copies "$from")"
  kube uncordon "$from" >/dev/null
}

a_node_can_be_deleted_the_moment_its_drain_returns() {
  local from
  from=$(node_of ledger)
  write ledger
  drain_with_data "$from"
  power_off "$from"
  kube delete node "$from" >/dev/null
  is_intact_on ledger "$(other "$from")"
  power_on "$from"
}

kills_during_a_move_lose_nothing() {
  local from to victim
  # shellcheck disable=SC2317 # It is called by name.
  is_moving() { client volume get "$(volume_of data-ledger-0)" | jq '.copying.doneBytes > 0'; }
  for victim in source target controller; do
    from=$(node_of ledger) to=$(other "$(node_of ledger)")
    write ledger
    kube cordon "$from" >/dev/null
    remove pod/ledger-0
    until_prints true is_moving
    case $victim in
      source) kill_on "berth node" "$from" ;;
      target) kill_on "berth node" "$to" ;;
      controller) kill_on "berth controller" $first $second ;;
    esac
    is_intact_on ledger "$to"
    kube uncordon "$from" >/dev/null
    driver_is_up
  done
}

a_pod_that_admission_missed_gets_no_second_copy() {
  local from to
  from=$(node_of ledger) to=$(other "$(node_of ledger)")
  driver patch service e2e-controller -p '{"spec": {"selector": {"down": "yes"}}}' >/dev/null
  # shellcheck disable=SC2317 # It is called by name.
  placement() {
    app run probe --image none --dry-run=server -o 'jsonpath={.metadata.annotations}' \
      --overrides '{"spec": {"volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "data-ledger-0"}}]}}' | grep -c placement || true
  }
  until_prints 0 placement
  pod stray data-ledger-0 "$(on_node "$to")"
  # shellcheck disable=SC2317 # It is called by name.
  is_refused() { app get events --field-selector involvedObject.name=stray | grep -o -m1 "still staged on the node $from"; }
  until_prints "still staged on the node $from" is_refused
  is_intact_on ledger "$from"

  app scale statefulset/ledger --replicas 0 >/dev/null
  ready stray
  same "the data" "${sums[ledger]}" "$(inside stray 'sha256sum /data/io')"
  remove pod/stray
  driver patch service e2e-controller -p '{"spec": {"selector": {"down": null}}}' >/dev/null
  until_prints 1 placement
  app scale statefulset/ledger --replicas 1 >/dev/null
  is_intact_on ledger "$to"
}

a_node_that_is_not_ready_loses_nothing() {
  doomed=$(node_of ledger) survivor=$(other "$(node_of ledger)")
  kube cordon "$survivor" >/dev/null
  database cache availability
  database fixed pinned
  kube uncordon "$survivor" >/dev/null
  kube cordon "$doomed" >/dev/null
  drain "$doomed" --pod-selector app.kubernetes.io/component=controller
  kube uncordon "$doomed" >/dev/null
  driver_is_up

  power_off "$doomed"
  until_prints Unknown kube get node "$doomed" -o 'jsonpath={.status.conditions[?(@.type=="Ready")].status}'
  remove pod/cache-0 --force 2>/dev/null
  # shellcheck disable=SC2317 # It is called by name.
  waits() { app get events --field-selector involvedObject.name=cache-0 | grep -o -m1 "not confirmed lost"; }
  until_prints "not confirmed lost" waits
  sleep 20
  same "the replacements" "" "$(events VolumeReplaced)"
  power_on "$doomed"
  is_intact_on cache "$survivor"
  is_intact_on ledger "$doomed"

  kube cordon "$survivor" >/dev/null
  remove pod/cache-0
  is_intact_on cache "$doomed"
  kube uncordon "$survivor" >/dev/null
}

each_mode_after_a_node_is_deleted() {
  before=$(old_copies "$doomed")
  power_off "$doomed"
  kube delete node "$doomed" >/dev/null
  is_up_on cache "$survivor"
  same "the new volume" "" "$(inside cache-0 'ls /data')"
  same "the warning" "Warning data-cache-0" "$(events VolumeReplaced)"
  write cache
  until_prints "Warning data-ledger-0" events VolumeNodeLost
  same "the pods that wait" "Pending Pending" "$(field pod/ledger-0 '{.status.phase}') $(field pod/fixed-0 '{.status.phase}')"
}

the_node_returns() {
  power_on "$doomed"
  is_intact_on ledger "$survivor"
  is_intact_on fixed "$doomed"
  is_intact_on cache "$survivor"
  until_prints $((before + 2)) old_copies "$doomed"
  rbac_refused_nothing
}

a_delete_on_a_lost_node_completes() {
  power_off "$doomed"
  kube delete node "$doomed" >/dev/null
  remove statefulset --all
  remove pod --all --force 2>/dev/null
  remove pvc --all
  until_prints "" kube get pv -o name
  until_prints "" driver get pods,pdb -l berth.csi.local/guard -o name
}

scenario a_risky_claim_must_be_acknowledged
scenario a_drain_takes_the_data_along
scenario a_node_can_be_deleted_the_moment_its_drain_returns
scenario kills_during_a_move_lose_nothing
scenario a_pod_that_admission_missed_gets_no_second_copy
scenario a_node_that_is_not_ready_loses_nothing
scenario each_mode_after_a_node_is_deleted
scenario the_node_returns
scenario a_delete_on_a_lost_node_completes
