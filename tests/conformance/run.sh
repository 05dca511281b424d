#!/bin/bash
# Kubernetes' external storage suite against the chart, on a cluster of its own. docs/development.md has the parts.
# Usage: run.sh BERTH DIR, where DIR holds the programs that `make conformance` builds, and gets the reports.
set -euo pipefail
berth_binary=$(realpath "$1") tools=$(realpath "$2")
cd "$(dirname "$0")/../.."
unset KUBECONFIG
suite_flags="--values tests/e2e/lvm-values.yaml --values tests/conformance/values.yaml"
. tests/e2e/install.sh
. tests/e2e/lab/guest.sh
exclusive='\[(Serial|Disruptive)\]'
# These start no pod, so their claims bind only in a class that does not wait for one.
podless='volume-modify-stress'
failures=0

# The suite's images cannot be pulled here, so one set of files stands in for each, under its name.
make_images() {
  local root=$STATE/rootfs/suite name tag
  local -A commands=([busybox]='"Cmd":["sh"]' [jessie-dnsutils]='"Cmd":["sh"]' [nginx:1.14]='"Cmd":["sh"]'
    [agnhost]='"Entrypoint":["/agnhost"],"Cmd":["pause"]' [pause]='"Entrypoint":["/agnhost","pause"]')
  add_busybox "$root"
  cp --remove-destination /bin/bash "$root/bin/sh"
  cp --remove-destination /bin/{bash,dd} "$root/bin/"
  cp "$tools/agnhost" "$root"
  add_libraries "$root" /bin/{bash,dd}
  for name in "${!commands[@]}"; do
    tag=$("$tools/storage.test" -list-images | grep "/${name}[:-]" | sort -V | tail -n 1)
    suite_images+=("suite-${name%:*}")
    image "${suite_images[-1]}" "$root" "${commands[$name]}" "$tag"
    load "${suite_images[-1]}"
  done
  install -D "$tools/hello-populator" "$STATE/rootfs/populator/populator"
  image populator "$STATE/rootfs/populator" '"Entrypoint":["/populator"]' registry.k8s.io/sig-storage/hello-populator:v1.0.1
  load populator
}

# run_part NAME PARAMETERS PROCESSES FOCUS SKIP: with a class that has these parameters, and the definition on stdin.
run_part() {
  local definition=$STATE/$1.yaml count
  { cat; echo "StorageClass: {FromExistingClassName: $1}"; } >"$definition"
  kube apply -f - >/dev/null <<E
kind: StorageClass
apiVersion: storage.k8s.io/v1
metadata: {name: $1}
provisioner: $driver_name
volumeBindingMode: ${binding:-WaitForFirstConsumer}
allowVolumeExpansion: true
parameters: {$2}
E
  echo "--- $1"
  on cp env KUBE_SSH_USER=root KUBE_SSH_KEY_PATH="$STATE/ssh/key.openssh" "$tools/ginkgo" --no-color --silence-skips \
    --procs "$3" --timeout 2h --focus "External.Storage.*(${FOCUS:-$4})" --skip "$5" --output-dir "$tools" --json-report "$1.json" \
    "$tools/storage.test" -- -kubeconfig "$STATE/admin.conf" -provider local -storage.testdriver "$definition" \
    >"$tools/$1.log" 2>&1 </dev/null || failures=$((failures + 1))
  jq -rf tests/conformance/summary.jq "$tools/$1.json" || fail "the suite did not run; see $tools/$1.log"
  count=$(jq '[.[].SpecReports[] | select(.LeafNodeType == "It" and .State == "passed")] | length' "$tools/$1.json")
  ((count > 0)) || [ -n "${FOCUS:-}" ] || fail "no spec of this part has passed"
  passed=$((passed + count))
}

definition() { cat tests/conformance/driver.yaml; }
# A mounted ext4 grows only with CAP_SYS_RESOURCE, which the lab's own nodes may lack.
xfs='csi.storage.k8s.io/fstype: xfs'

part_parallel() { run_part parallel "$xfs" 6 . "$exclusive|$podless" < <(definition); }

part_immediate() { binding=Immediate run_part immediate "$xfs" 2 "$podless" '^$' < <(definition); }

part_serial() {
  local number
  make_ssh_key
  for number in $(seq "$NODES"); do daemon "node$number" sshd "$HERE/sshd.sh" "$STATE" "$number"; done
  run_part serial "$xfs" 1 "$exclusive" '^$' < <(definition)
}

# A volume that is not pinned has no topology, and can be used on another node.
part_moves() {
  run_part moves "$xfs, failover: durability" 6 'pod recreation on different node' '^$' < <(definition | grep -vE 'singleNodeVolume|[Tt]opology')
}

# One spec for each kind of call, since emulation is slow.
part_lvm() {
  local provisioning specs=(
    '\((default fs|block volmode)\)\] volumes should store data'
    'Dynamic PV \((default fs|block volmode)\)\] provisioning should provision storage with (snapshot|pvc) data source( \[.*)?$'
    'volume-expand should resize volume when PVC is edited while pod is using it'
    '\(default fs\).*volume-modify.*should modify volume with no VAC'
  )
  join_lvm_node "${suite_images[@]}"
  # Some specs choose a node by themselves, from those that take pods.
  kube cordon node1 node2 >/dev/null
  for provisioning in thick thin; do
    run_part "lvm-$provisioning" "provisioning: $provisioning" 2 "$(IFS='|' && echo "${specs[*]}")" "$exclusive" < <(definition)
  done
  kube uncordon node1 node2 >/dev/null
}

install_snapshot_api
chart upgrade
driver_is_up
suite_images=()
make_images
rm -f "$tools"/*.{json,log}
echo "The dir pools lie on $(findmnt -no FSTYPE -T "$STATE")."
for part in ${PARTS:-parallel immediate serial moves lvm}; do "part_$part"; done
((failures == 0 && passed > 0)) || fail "see the logs in $tools"
