# shellcheck shell=bash disable=SC2154
# Installs the chart on a real cluster, and removes it at the end. docs/development.md has the settings.
driver_name=e2e.berth.csi.local
export STATE=${TMPDIR:-/tmp}/berth-e2e.$$
. tests/e2e/lab/lib.sh
. tests/e2e/check.sh
. tests/e2e/workloads.sh

declare -A sidecars=([provisioner]=csi-provisioner [resizer]=csi-resizer [snapshotter]=csi-snapshotter [registrar]=csi-node-driver-registrar
  [snapshotMetadata]=csi-snapshot-metadata)
read -ra chart_flags <<<"${suite_flags:-} ${E2E_HELM_FLAGS:-}"
reach=()
kube() { "${reach[@]}" kubectl "$@"; }
driver() { kube --namespace berth-e2e "$@"; }
client() { driver exec deploy/e2e-controller -c berth -- berth "$@" -o json; }
volume() { client volume get "$(volume_of "$1")" | jq -cr "$2"; }
volume_count() { client volume list | jq length; }

controller_logs() { driver logs -l app.kubernetes.io/component=controller --all-containers --tail=-1 --ignore-errors; }

# Call it before anything replaces the controllers, whose logs go with them.
rbac_refused_nothing() {
  local logs
  logs=$(controller_logs)
  [ -n "$logs" ] || fail "the controllers' logs are empty"
  same "the refusals by RBAC" "" "$(grep forbidden <<<"$logs" || true)"
}

chart() {
  "${reach[@]}" helm "$@" e2e "${chart_dir:-deploy/chart}" --namespace berth-e2e --values tests/e2e/values.yaml "${chart_flags[@]}" >/dev/null
}

uninstall() {
  "${reach[@]}" helm uninstall e2e --namespace berth-e2e --ignore-not-found >/dev/null
  until_prints "" driver get pods -l app.kubernetes.io/name=berth -o name
}

pools_up() { client pool list | jq 'map(select(.problem == null)) | length'; }
driver_is_up() {
  driver rollout status --timeout=300s daemonset/e2e-node deployment/e2e-controller >/dev/null
  until_prints 2 pools_up
}

# The CRDs come from the Go module of external-snapshotter's client.
install_snapshot_api() {
  local module crds
  module=$(go mod download -json github.com/kubernetes-csi/external-snapshotter/client/v8@v8.6.0 | jq -er .Dir)
  crds=$(printf '%s,' "$module"/config/crd/{group,}snapshot.*.yaml)
  kube apply -f "${crds%,}" >/dev/null
  kube wait --for condition=Established -f "${crds%,}" >/dev/null
  daemon cp snapshots snapshot-controller --kubeconfig "$STATE/admin.conf" --kube-api-qps 100 --kube-api-burst 200 \
    --feature-gates=CSIVolumeGroupSnapshot=true
}

# on_hosts SCRIPT: runs it on each node, among the node's processes, with the pool at /pool.
# /tmp/ids lists the start of each id that the suite's nodes can have issued.
on_hosts() {
  local pod node prefixes=""
  for node in "$first" "$second"; do prefixes+=" v-$(printf %s "$node" | sha256sum | cut -c-16)-"; done
  for pod in $(driver get pods -l app=inspector -o name); do
    driver exec "$pod" -- sh -ec "printf '%s\n' $prefixes >/tmp/ids; $1"
  done
}

# signal_berth SIGNAL COMPONENT: for the two processes that serve this suite's driver name.
signal_berth() {
  local pids
  pids=$(on_hosts "for pid in \$(pidof berth); do
    if xargs -0 </proc/\$pid/cmdline | grep -q '^berth $2 .*--driver-name=$driver_name '; then kill -$1 \$pid; echo \$pid; fi
  done")
  same "the $2 processes" 2 "$(wc -w <<<"$pids")"
}

start_lab() {
  local program role
  for program in "${sidecars[@]}" snapshot-controller; do need "$program" "Build it from its kubernetes-csi repository."; done
  for program in kubelet kube-apiserver kube-controller-manager kube-scheduler kube-proxy etcd; do
    need $program "conda-forge has it in kubernetes-server, kubernetes-node or etcd."
  done
  scripts/install-packages.sh containerd:containerd runc:runc /usr/lib/cni/bridge:containernetworking-plugins \
    ip:iproute2 iptables:iptables busybox:busybox-static openssl:openssl pgrep:procps
  trap 'finish; [ -n "${E2E_KEEP:-}" ] || tests/e2e/lab/down.sh >/dev/null' EXIT
  tests/e2e/lab/up.sh
  reach=(nsenter -t "$(pid_of cp)" -n env KUBECONFIG="$STATE/admin.conf")
  busybox=localhost/busybox:dev

  if [ -n "${E2E_IMAGE_ARCHIVE:-}" ]; then
    cp "$E2E_IMAGE_ARCHIVE" "$STATE/images/berth.tar"
  else
    scripts/image-rootfs.sh "$STATE/rootfs/berth" "$berth_binary"
    image berth "$STATE/rootfs/berth" '"Entrypoint":["berth"]'
  fi
  for role in "${!sidecars[@]}"; do
    program=${sidecars[$role]}
    "$program" --version
    install -D "$(command -v "$program")" "$STATE/rootfs/$role/usr/bin/$program"
    add_libraries "$STATE/rootfs/$role" "$(command -v "$program")"
    image "${role,,}" "$STATE/rootfs/$role" "\"Entrypoint\":[\"$program\"]"
  done
  for role in berth "${!sidecars[@]}"; do
    load "${role,,}"
    # An earlier release's chart refuses the images that it does not know.
    if grep -q "^  $role:" "${chart_dir:-deploy/chart}/values.yaml"; then chart_flags+=(--set "images.$role=localhost/${role,,}:dev"); fi
  done
}

no_volumes() { [ "$(volume_count || echo 0)" = 0 ]; }

finish() {
  local status=$?
  set +e
  [ -n "${installed:-}" ] || return
  if [ $status != 0 ]; then
    app get pods,pvc -o wide
    app get events --sort-by .lastTimestamp | tail -n 20
    driver get pods -o wide
    driver logs -l 'app.kubernetes.io/component in (node, controller)' -c berth --prefix --tail=20 --ignore-errors
  fi
  if [ -n "${KUBECONFIG:-}" ]; then
    kube delete namespace berth-e2e-apps --timeout=120s >/dev/null
    await 60 no_volumes
    (uninstall)
    kube delete namespace berth-e2e --wait=false >/dev/null
  fi
  echo "e2e: $passed passed, $((status != 0)) failed"
}

for program in kubectl helm jq; do need $program "Install it first."; done
if [ -n "${KUBECONFIG:-}" ]; then
  chart_flags+=(--set "images.berth=${E2E_IMAGE:?name a berth image that the cluster in KUBECONFIG can pull}")
  busybox=${E2E_BUSYBOX:-busybox:stable}
  trap finish EXIT
else
  start_lab
fi

kube version
kube create namespace berth-e2e >/dev/null
kube create namespace berth-e2e-apps >/dev/null
installed=yes
kube label namespace berth-e2e pod-security.kubernetes.io/enforce=privileged >/dev/null
# The scenarios count on exactly two nodes.
mapfile -t hosts < <(kube get nodes -o json | jq -r '.items[] | select((.spec.taints // []) == []) | .metadata.name')
[ ${#hosts[@]} -ge 2 ] || fail "the cluster needs two nodes without taints"
affinity=$(jq -cn '{nodeAffinity: {requiredDuringSchedulingIgnoredDuringExecution: {nodeSelectorTerms:
  [$ARGS.positional[] | {matchFields: [{key: "metadata.name", operator: "In", values: [.]}]}]}}}' --args "${hosts[@]:0:2}")
chart_flags+=(--set-json "controller.affinity=$affinity")
[ -z "${KUBECONFIG:-}" ] || chart_flags+=(--set-json "node.affinity=$affinity")
if [ -n "${is_rendered:-}" ]; then
  install_snapshot_api
  helm template e2e deploy/chart --namespace berth-e2e --values tests/e2e/values.yaml "${chart_flags[@]}" \
    --kube-version "$(kube version -o json | jq -r .serverVersion.gitVersion)" | kube apply -f - >/dev/null
else
  chart install
fi
driver apply -f - >/dev/null <<E
kind: DaemonSet
apiVersion: apps/v1
metadata: {name: inspector}
spec:
  selector: {matchLabels: {app: inspector}}
  template:
    metadata: {labels: {app: inspector}}
    spec:
      hostPID: true
      affinity: $affinity
      containers: [$(container 'securityContext: {privileged: true}, volumeMounts: [{name: pool, mountPath: /pool}]')]
      volumes: [{name: pool, hostPath: {path: /var/lib/berth-e2e-pool, type: DirectoryOrCreate}}]
E
driver_is_up
driver rollout status --timeout=300s daemonset/inspector >/dev/null
