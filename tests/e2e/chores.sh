#!/bin/bash
# An operator's chores, by the manual's own commands, on a cluster of the suite's own. Usage: chores.sh BERTH
set -euo pipefail
berth_binary=$(realpath "$1")
cd "$(dirname "$0")/../.."
unset KUBECONFIG
suite_flags="--set failover.lostAfter=5s"
. tests/e2e/install.sh
. tests/e2e/nodes.sh
. tests/e2e/manual.sh
. tests/e2e/postgres.sh
. tests/e2e/two-claims.sh
. tests/e2e/import.sh

orders() { query db-0 'select count(*) || md5(string_agg(note, note order by id)) from orders'; }
# What a claim's author has written, and its volume's policy.
objects_of() {
  app get pvc "$1" -o json | jq -c '[.metadata.labels, .metadata.annotations.note, (.spec | del(.volumeName))]'
  kube get pv "$(field "pvc/$1" '{.spec.volumeName}')" -o json | jq -c '.spec | [.persistentVolumeReclaimPolicy, .csi.fsType]'
}
has_event() { events "$1" | grep -q " $2$" && echo yes; }
failures() { { plugin doctor 2>/dev/null || true; } | jq -r 'map(select(.level == "failure").node) | join(" ")'; }

postgres_runs_as_the_manual_says() {
  install_plugin
  install_snapshot_api
  chart upgrade
  make_postgres_image
  driver_is_up
  manual postgresql "Start it" 1 's/100Gi/300Mi/; s/500Gi/450Mi/; s|postgres:17|localhost/postgres:dev|' >/dev/null
  await_database db-0
  query db-0 'create table orders as select id, md5(id::text) as note from generate_series(1, 20000) id' >/dev/null
  expected=$(orders) home=$(volume data-db-0 .node)
  app annotate pvc data-db-0 note=precious >/dev/null
}

the_plugin_shows_claims_and_what_fills_a_node() {
  snapshot nightly data-db-0
  until_prints true field volumesnapshot/nightly '{.status.readyToUse}'
  [[ $(manual kubectl "See your volumes") =~ apps/data-db-0\ +db-0\ +$home\ +300Mi\ +[0-9.]+Mi\ +iops=10000\  ]] ||
    fail "the list is $(manual kubectl "See your volumes")"
  [[ $(manual kubectl "See what fills a node" 1 "s/node-1/$home/") =~ apps/data-db-0\ +300Mi\ +300Mi\ +0\ +0\ +600Mi ]] ||
    fail "the usage is $(plugin usage)"
  holds "the answer for another name" 'no claim "berth-e2e-apps/nothing"' "$(plugin volume get nothing 2>&1 || true)"
}

# fill MEBIBYTES: leaves that much free.
fill() { inside db-0 "fallocate -l \$((\$(df -m /data | awk 'END { print \$(NF - 2) }') - $1))M /data/filler.$1"; }

a_claim_grows_by_itself_up_to_its_cap() {
  fill 35
  until_prints yes has_event VolumeGrowing data-db-0
  has_size data-db-0 375Mi
  fill 30
  has_size data-db-0 450Mi
  fill 25
  until_prints yes has_event GrowthStopped data-db-0
  holds "the events" "it has reached growTo=450Mi" "$(manual postgresql "Let it grow")"
  same "the doctor" warning "$(plugin doctor | jq -r '.[] | select(.subject == "growth").level')"
  inside db-0 'rm /data/filler.*'
  same "the data" "$expected" "$(orders)"
}

a_claim_is_undeleted_under_its_stateful_set() {
  local before pv empty answer
  before=$(objects_of data-db-0) pv=$(field pvc/data-db-0 '{.spec.volumeName}')
  app delete pvc/data-db-0 --wait=false >/dev/null
  remove pod/db-0
  until_prints 0 query db-0 "select count(*) from pg_tables where tablename = 'orders'"
  empty=$(field pvc/data-db-0 '{.spec.volumeName}')
  answer=$(manual trash "Undelete a claim")
  holds "the answer" "$empty is retained" "$answer"
  until_prints "$expected" orders
  same "the objects" "$pv $before" "$(field pvc/data-db-0 '{.spec.volumeName}') $(objects_of data-db-0)"
  # The StatefulSet may have been quick enough to make a second empty claim.
  grep -oP '\S+(?= is retained)' <<<"$answer" | while read -r empty; do manual import "Import a claim" 2 "s/OLD/$empty/" >/dev/null </dev/null; done
  until_prints 1 volume_count
  plugin volume list --deleted | jq -r '.[].id' | while read -r empty; do plugin volume purge "$empty" >/dev/null </dev/null; done
}

a_dead_node_is_given_up_with_one_command() {
  local dead pv pod
  dead=$(other "$home")
  claim doomed 300Mi
  pod doomed doomed "$(on_node "$dead")"
  ready doomed
  pv=$(field pvc/doomed '{.spec.volumeName}')
  kube patch pv "$pv" -p '{"spec": {"persistentVolumeReclaimPolicy": "Retain"}}' >/dev/null
  remove pod/doomed pvc/doomed
  holds "the answer while it runs" "its agent answers" "$(plugin forget "$dead" 2>&1 || true)"
  # Both controllers must outlive the node, to have something to forget.
  kube cordon "$dead" >/dev/null
  drain "$dead" --pod-selector app.kubernetes.io/component=controller
  driver rollout status --timeout=300s deployment/e2e-controller >/dev/null
  power_off "$dead"
  until_prints "$dead" failures
  holds "the answer while it has a Node" "delete its Node first" "$(plugin forget "$dead" 2>&1 || true)"
  holds "what is given up" "$pv" "$(manual replace-a-node "Give up a dead node" 1 "s/node-1/$dead/")"
  # shellcheck disable=SC2317 # It is called by name.
  is_well() { driver exec "$1" -c berth -- berth doctor >/dev/null && echo yes; }
  for pod in $(driver get pods -l app.kubernetes.io/component=controller -o name); do until_prints yes is_well "$pod"; done

  power_on "$dead"
  kube patch pv "$pv" -p '{"spec": {"persistentVolumeReclaimPolicy": "Delete"}}' >/dev/null
  until_prints 1 volume_count
}

# Starts a cache whose volume follows it, on the database's node.
start_cache() {
  kube apply -f - >/dev/null <<E
kind: StorageClass
apiVersion: storage.k8s.io/v1
metadata: {name: berth-e2e-moving}
provisioner: $driver_name
volumeBindingMode: WaitForFirstConsumer
parameters: {failover: durability}
E
  apply <<E
kind: StatefulSet
apiVersion: apps/v1
metadata: {name: cache}
spec:
  selector: {matchLabels: {app: cache}}
  template:
    metadata: {labels: {app: cache}}
    spec:
      containers: [$(container "$mounting")]
      affinity: $(preferring "$home")
  volumeClaimTemplates: [{metadata: {name: data}, spec: $(claim_spec 32Mi | sed s/berth-e2e/\&-moving/)}]
E
  ready cache-0
  inside cache-0 'echo warm >/data/note'
  same "the cache's node" "$home" "$(node_of cache)"
}

a_node_is_evacuated_and_its_snapshots_outlive_it() {
  local before run
  start_cache
  before=$(objects_of data-db-0)
  [[ $(manual replace-a-node "Empty a node" 1 "s/node-1/$home/") =~ data-db-0\ +450Mi\ +copy\ +$(other "$home")\ +berth-e2e-apps/db-0 ]] ||
    fail "the plan is $(plugin evacuate "$home" --dry-run)"
  same "the cordon after a dry run" "" "$(kube get node "$home" -o 'jsonpath={.spec.unschedulable}')"

  # The first run is killed just as it deletes the claim, and the StatefulSet gets time to make an empty one.
  as_user alice sh -c "echo \$\$ >$STATE/evacuate.pid; exec kubectl-berth evacuate $home" >/dev/null 2>&1 &
  run=$!
  app wait --for delete pvc/data-db-0 --timeout 240s >/dev/null
  kill -KILL "$(cat "$STATE/evacuate.pid")"
  wait $run 2>/dev/null || true
  sleep 5
  same "the volumes of the claim" 0 "$(client volume list | jq 'map(select(.claim == "berth-e2e-apps/data-db-0" and .sizeBytes < 4e8)) | length')"

  holds "the answer" "The machine can go" "$(manual replace-a-node "Empty a node" 2 "s/node-1/$home/")"
  rbac_refused_nothing
  power_off "$home"
  kube delete node "$home" >/dev/null
  until_prints "$expected" orders
  same "the objects" "$before" "$(objects_of data-db-0)"
  ready cache-0
  same "the cache" warm "$(inside cache-0 'cat /data/note')"
  until_prints "Bound Bound" kube get pv -o 'jsonpath={.items[*].status.phase}'
  until_prints "" failures

  claim restored 300Mi 'dataSource: {apiGroup: snapshot.storage.k8s.io, kind: VolumeSnapshot, name: nightly}'
  start_database restored "$(other "$home")"
  until_prints 20000 query restored 'select count(*) from orders'
  remove volumesnapshot/nightly
  same "the snapshots" "[]" "$(plugin snapshot list)"
}

scenario a_pods_new_claims_land_where_all_of_them_fit
scenario a_lost_race_for_room_heals
scenario a_claim_that_was_bound_too_early_is_made_again
scenario postgres_runs_as_the_manual_says
scenario the_plugin_shows_claims_and_what_fills_a_node
scenario a_claim_of_another_driver_is_imported
scenario a_claim_is_undeleted_under_its_stateful_set
scenario a_claim_grows_by_itself_up_to_its_cap
scenario a_dead_node_is_given_up_with_one_command
scenario a_node_is_evacuated_and_its_snapshots_outlive_it
