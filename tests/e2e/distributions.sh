#!/bin/bash
# The chart on a cluster as unlike the usual one as the lab can make it. Usage: distributions.sh BERTH
# It has GKE's admission and k0s's kubelet root, which on node2 is a symbolic link. node1 has a read-only root, as
# Talos has. The chart is applied as a rendering, and the Kubernetes on PATH must be the chart's oldest.
set -euo pipefail
berth_binary=$(realpath "$1")
cd "$(dirname "$0")/../.."
unset KUBECONFIG
export KUBELET_DIR=/var/lib/k0s/kubelet ADMISSION_CONFIGURATION=$PWD/tests/e2e/lab/gke-admission.yaml
# shellcheck disable=SC2016 # The node's shell expands it.
export PREPARE_NODE='mkdir -p /var/lib/k0s /var/lib/elsewhere
  if [ "$(hostname)" = node1 ]; then mount --rbind /tmp /tmp; mount -o remount,bind,ro /; else ln -s ../elsewhere /var/lib/k0s/kubelet; fi'
suite_flags="--set node.kubeletDir=$KUBELET_DIR" is_rendered=yes
. tests/e2e/install.sh
. tests/e2e/nodes.sh
. tests/e2e/manual.sh

the_cluster_is_as_it_is_meant_to_be() {
  same "the version" "$(sed -n 's/^kubeVersion: ">=\([0-9]*\.[0-9]*\).*/\1/p' deploy/chart/Chart.yaml)" \
    "$(kube version -o json | jq -r '.serverVersion | "\(.major).\(.minor)"')"
  holds "a system pod with no quota" "insufficient quota" \
    "$(app run intruder --image none --overrides '{"spec": {"priorityClassName": "system-node-critical"}}' 2>&1 || true)"
  holds "the root of $first" "Read-only" "$(on $first mkdir /berth-e2e 2>&1 || true)"
  same "kubelet's root on $second" ../elsewhere "$(on $second readlink "$KUBELET_DIR")"
}

volumes_work_on_both_nodes() {
  local node
  for node in $first $second; do
    claim "$node" 300Mi
    pod "$node" "$node" "$(on_node "$node")"
    claim "raw-$node" 16Mi 'volumeMode: Block'
    pod "raw-$node" "raw-$node" "$(on_node "$node")" 'volumeDevices: [{name: data, devicePath: /dev/data}]'
  done
  for node in $first $second; do
    ready "$node"
    inside "$node" "echo $node >/data/note"
    request_size "$node" 400Mi
    ready "raw-$node"
    same "the block device" hello "$(inside "raw-$node" 'printf hello >/dev/data; head -c 5 /dev/data')"
  done
  for node in $first $second; do
    has_size "$node" 400Mi
    (($(mebibytes_in "$node") > 300)) || fail "the filesystem on $node has not grown"
  done
}

a_snapshot_is_restored_on_the_other_node() {
  snapshot nightly $second
  until_prints true field volumesnapshot/nightly '{.status.readyToUse}'
  claim restored 400Mi 'dataSource: {apiGroup: snapshot.storage.k8s.io, kind: VolumeSnapshot, name: nightly}'
  pod restored restored "$(on_node $first)"
  ready restored
  same "the data" $second "$(inside restored 'cat /data/note')"
}

the_plugin_changes_limits_where_no_class_can() {
  install_plugin
  plugin volume modify $second iops=100 >/dev/null
  inside $second 'dd if=/dev/zero of=/data/io bs=1M count=2 conv=fsync 2>/dev/null'
  (($(iops $second 300) <= 110)) || fail "the limit is not in force"
  same "the doctor's failures" "[]" "$(plugin doctor | jq -c 'map(select(.level == "failure"))')"
}

deleting_everything_leaves_no_mount() {
  local node
  remove pod,pvc,volumesnapshot --all
  until_prints 0 volume_count
  for node in $first $second; do same "the mounts on $node" "" "$(on "$node" grep ^/dev/loop /proc/mounts || true)"; done
  rbac_refused_nothing
}

scenario the_cluster_is_as_it_is_meant_to_be
scenario volumes_work_on_both_nodes
scenario a_snapshot_is_restored_on_the_other_node
scenario the_plugin_changes_limits_where_no_class_can
scenario deleting_everything_leaves_no_mount
