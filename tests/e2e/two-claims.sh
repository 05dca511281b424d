# shellcheck shell=bash disable=SC2154
# A pod with a claim for data and one for its log. It prefers the first node, where either fits, and not both.

preferring() {
  echo "{nodeAffinity: {preferredDuringSchedulingIgnoredDuringExecution: [{weight: 100, preference:
    {matchExpressions: [{key: berth.csi.local/node, operator: In, values: ['$1']}]}}]}}" | tr -d '\n'
}

# pair [POD_SPEC]
pair() {
  claim data 600Mi
  claim log 600Mi
  apply <<E
kind: Pod
apiVersion: v1
metadata: {name: pair}
spec:
  containers: [$(container 'volumeMounts: [{name: data, mountPath: /data}, {name: log, mountPath: /log}]')]
  volumes: [{name: data, persistentVolumeClaim: {claimName: data}}, {name: log, persistentVolumeClaim: {claimName: log}}]
  affinity: $(preferring "$first")
  ${1:-}
E
}

excluded() { field pod/pair '{.spec.affinity.nodeAffinity.requiredDuringSchedulingIgnoredDuringExecution..values[*]}'; }
ungate() { app patch pod pair --type merge -p '{"spec": {"schedulingGates": null}}' >/dev/null; }
fill_first() { client volume create filler --size 1000Mi --block --node "$first" >/dev/null; }
# Both controllers hear of it within moments, and the one that was asked has heard.
await_room() { until_prints "$1" volume_count; sleep 1; }

pair_runs_on_the_second() {
  ready pair
  same "the nodes" "$second $second" "$(volume data .node) $(volume log .node)"
  remove pod/pair pvc/data pvc/log
  client volume delete filler >/dev/null
  await_room 0
}

a_pods_new_claims_land_where_all_of_them_fit() {
  fill_first
  await_room 1
  pair
  same "the nodes that it is kept off" "$first" "$(excluded)"
  pair_runs_on_the_second
}

a_lost_race_for_room_heals() {
  pair 'schedulingGates: [{name: test}]'
  same "the nodes that it is kept off" "" "$(excluded)"
  fill_first
  ungate
  pair_runs_on_the_second
  same "the event" "Normal pair" "$(events ClaimsPlaced)"
}

a_claim_that_was_bound_too_early_is_made_again() {
  claim data 600Mi
  app annotate pvc data "volume.kubernetes.io/selected-node=$first" note=mine >/dev/null
  until_prints Bound field pvc/data '{.status.phase}'
  local pv
  pv=$(field pvc/data '{.spec.volumeName}')
  kube patch pv "$pv" -p '{"spec": {"persistentVolumeReclaimPolicy": "Retain"}}' >/dev/null
  fill_first
  pair
  ready pair
  until_prints "Released Retain" kube get pv "$pv" -o 'jsonpath={.status.phase} {.spec.persistentVolumeReclaimPolicy}{.metadata.annotations.berth\.csi\.local/remade-claim}'
  kube patch pv "$pv" -p '{"spec": {"persistentVolumeReclaimPolicy": "Delete"}}' >/dev/null
  same "its annotation" mine "$(field pvc/data '{.metadata.annotations.note}')"
  pair_runs_on_the_second
  rbac_refused_nothing
}
