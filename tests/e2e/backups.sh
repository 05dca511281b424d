#!/bin/bash
# PostgreSQL is backed up under load, its cluster is destroyed, and another restores it. Usage: backups.sh BERTH
# It runs itself once for each cluster. They share only the bucket, and the list of acknowledged commits.
set -euo pipefail
berth_binary=$(realpath "$1")
cd "$(dirname "$0")/../.."
unset KUBECONFIG
if [ $# = 1 ]; then
  kept=$(mktemp -d -t berth-e2e-store.XXXXXX)
  trap 'rm -rf --one-file-system "$kept"' EXIT
  tests/e2e/backups.sh "$berth_binary" lost "$kept"
  tests/e2e/backups.sh "$berth_binary" new "$kept"
  exit
fi
kept=$3
. tests/e2e/install.sh
. tests/e2e/lab/s3.sh
. tests/e2e/postgres.sh

the_chart_takes_a_store() {
  start_s3 cp $API "$kept"
  install_snapshot_api
  make_postgres_image
  driver create secret generic offsite --from-file "$kept/passphrase" --from-file "$kept/credentials" >/dev/null
  chart_flags+=(--set-json "stores=[{\"name\": \"offsite\", \"url\": \"s3://bucket/prod\", \"endpoint\": \"http://$API:9000\", \"secret\": \"offsite\"}]"
    --set-json 'volumeAttributesClasses.e2e-daily={"backupStore": "offsite", "backupEvery": "24h"}')
  chart upgrade
  driver_is_up
  same "the checks of the store" '["ok","ok","ok","ok"]' \
    "$({ client doctor || true; } | jq -c 'map(select(.subject | startswith("store")).level)')"
}

back_up() {
  apply <<E
kind: VolumeSnapshot
apiVersion: snapshot.storage.k8s.io/v1
metadata: {name: $1}
spec: {volumeSnapshotClassName: berth-e2e-offsite, source: {persistentVolumeClaimName: db}}
E
  until_prints true field "volumesnapshot/$1" '{.status.readyToUse}'
}
has_commits() { (($(acknowledged db | wc -l) >= $1)) && echo yes; }
backups() { client snapshot list --store offsite | jq -c "map(select(.ready) | $1) | sort"; }
has_event() { [ -n "$(app get events --field-selector "reason=$1,involvedObject.name=db" -o name)" ] && echo yes; }

a_busy_database_is_backed_up() {
  local bench
  claim db 512Mi
  start_database db node1
  await_database db
  set_up_bank db
  run_bank db 3600 >"$STATE/pgbench.log" 2>&1 &
  bench=$!
  until_prints yes has_commits 1000
  back_up first
  until_prints yes has_commits $(($(acknowledged db | wc -l) + 1000))
  # A running log's last line may be cut short.
  acknowledged db | grep -E '^[0-9]+\|[0-9]+\|[0-9]+$' >"$kept/receipts"
  back_up second
  kill -0 $bench || fail "pgbench has ended: $(cat "$STATE/pgbench.log")"
  until_prints yes has_event BackupStored
  remove volumesnapshot/first
  until_prints '["berth-e2e-apps/db"]' backups .claim
}

a_new_cluster_restores_it_as_the_manual_says() {
  local steps
  same "the volumes of the new cluster" 0 "$(volume_count)"
  steps=$(awk '/^## Recover a lost cluster/ { found = 1 } found && /^```/ { if (inside++) exit; next } inside' docs/backups.md |
    sed 's/--namespace berth /--namespace berth-e2e /; s/berth-controller/e2e-controller/; s/shop/berth-e2e-apps/; s/class berth/&-e2e/')
  remove namespace berth-e2e-apps
  "${reach[@]}" bash -eo pipefail -c "$steps"
  await 60 app get serviceaccount default
  start_database db node2
  await_database db
  check_bank db "$(cat "$kept/receipts")"
}

a_class_gives_it_a_schedule() {
  set_class db '"e2e-daily"'
  until_prints '[false,true]' backups .scheduled
  client store check offsite >/dev/null
  rbac_refused_nothing
  same "the secrets in the agents' logs" "" \
    "$(driver logs -l app.kubernetes.io/component=node -c berth --tail=-1 | grep -F -e the-secret-key -f "$kept/passphrase" || true)"
}

scenario the_chart_takes_a_store
if [ "$2" = lost ]; then
  scenario a_busy_database_is_backed_up
else
  scenario a_new_cluster_restores_it_as_the_manual_says
  scenario a_class_gives_it_a_schedule
fi
