# shellcheck shell=bash disable=SC2154
# Drains the nodes of a cluster of the suite's own, and turns them off and on.
first=node1 second=node2

node_of() { field "pod/$1-0" '{.spec.nodeName}'; }
other() { if [ "$1" = $first ]; then echo $second; else echo $first; fi; }
events() { app get events --field-selector "reason=$1" -o 'jsonpath={range .items[*]}{.type} {.involvedObject.name}{"\n"}{end}' | sort -u; }
drain() { kube drain "$1" --ignore-daemonsets --delete-emptydir-data --timeout=240s "${@:2}" >/dev/null 2>&1 || fail "the drain has not ended"; }
# The controllers' budget would hold a drain up too, and hide a guard that does not.
drain_with_data() {
  rbac_refused_nothing
  kube cordon "$1" >/dev/null
  drain "$1" --pod-selector app.kubernetes.io/component=controller
  driver rollout status --timeout=300s deployment/e2e-controller >/dev/null
  drain "$@"
}
old_copies() { client volume list --deleted | jq --arg node "$1" 'map(select(.node == $node)) | length'; }

# kill_on PATTERN NODE...: a node has a pid namespace of its own, so only its processes are seen.
kill_on() {
  local node pid killed=""
  for node in "${@:2}"; do
    for pid in $(on "$node" pgrep -f "^$1"); do on "$node" kill -KILL "$pid" && killed=yes; done
  done
  [ -n "$killed" ] || fail "there was no $1 to kill"
}

power_off() {
  kill_on "[^ ]*kubelet " "$1"
  # shellcheck disable=SC2016 # The node's shell expands it.
  on "$1" sh -c 'for task in $(ctr -n k8s.io tasks ls -q); do ctr -n k8s.io tasks kill --all -s KILL "$task"; done' 2>/dev/null || true
}

power_on() {
  start_kubelet "${1#node}"
  until_prints True kube get node "$1" -o 'jsonpath={.status.conditions[?(@.type=="Ready")].status}'
  driver_is_up
}
