#!/bin/bash
# From the first release's chart and program to today's, under a writer. Usage: upgrade.sh BERTH RELEASED_TREE
set -euo pipefail
todays_binary=$(realpath "$1") chart_dir=$(realpath "$2")/deploy/chart berth_binary=$(realpath "$2")/target/debug/berth
cd "$(dirname "$0")/../.."
unset KUBECONFIG
. tests/e2e/install.sh
. tests/e2e/scenarios.sh

shared_secrets() { driver get secret e2e-{controller,node,sweeper}-tls --ignore-not-found -o 'jsonpath={.items[*].data}'; }
certificates() { client doctor | jq -r 'map(select(.subject == "certificate").level) | join(" ")'; }

# Makes a volume, and a clone of it on the other node. copy_between_nodes NAME
copy_between_nodes() {
  local source
  source=$(client volume create "$1" --size 16Mi --node "$first" | jq -r .id)
  same "the clone's node" "$second" "$(client volume create "$1-clone" --from-volume "$source" --node "$second" | jq -r .node)"
  client volume delete "$1-clone" >/dev/null
  client volume delete "$1" >/dev/null
}

the_upgrade_keeps_the_secrets_and_disturbs_no_writer() {
  local before
  before=$(shared_secrets)
  [ -n "$before" ] || fail "the first release has made no Secrets"
  start_writer db-0
  scripts/image-rootfs.sh "$STATE/rootfs/today" "$todays_binary"
  image today "$STATE/rootfs/today" '"Entrypoint":["berth"]'
  load today
  chart_dir=deploy/chart
  chart_flags+=(--set images.berth=localhost/today:dev)
  chart upgrade
  disturb upgrade 640Mi driver_is_up
  same "the shared Secrets" "$before" "$(shared_secrets)"
  until_prints "ok warning warning" certificates
  copy_between_nodes mixed
  rbac_refused_nothing
}

one_value_turns_the_shared_certificate_off() {
  chart_flags+=(--set tls.sharedCertificate=false)
  chart upgrade
  disturb unshared 680Mi driver_is_up
  same "the shared Secrets" "" "$(shared_secrets)"
  until_prints "ok ok ok" certificates
  copy_between_nodes own
  check_writer db-0
  same "what the agents may do" no "$(kube auth can-i get nodes --as system:serviceaccount:berth-e2e:e2e-node 2>/dev/null || true)"
  rbac_refused_nothing
}

scenario a_stateful_set_gets_volumes_on_both_nodes
scenario the_upgrade_keeps_the_secrets_and_disturbs_no_writer
scenario one_value_turns_the_shared_certificate_off
