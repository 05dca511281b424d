# shellcheck shell=bash disable=SC2154
# Claims and pods for the Kubernetes suite. kubernetes.sh sets $busybox and defines `kube`.

app() { kube --namespace berth-e2e-apps "$@"; }
apply() { app apply -f - >/dev/null; }
field() { app get "$1" -o "jsonpath=$2"; }
inside() { app exec "$1" -- sh -ec "$2"; }
ready() { until_prints True field "pod/$1" '{.status.conditions[?(@.type=="Ready")].status}'; }
remove() { app delete --timeout=180s "$@" >/dev/null; }
patch_claim() { app patch "pvc/$1" --type merge -p "{\"spec\": $2}" >/dev/null; }
volume_of() { kube get pv "$(field "pvc/$1" '{.spec.volumeName}')" -o 'jsonpath={.spec.csi.volumeHandle}'; }
class_is() { until_prints "$2" field "pvc/$1" '{.status.currentVolumeAttributesClassName}'; }
set_class() { patch_claim "$1" "{\"volumeAttributesClassName\": $2}"; }
request_size() { patch_claim "$1" "{\"resources\": {\"requests\": {\"storage\": \"$2\"}}}"; }
has_size() { until_prints "$2" field "pvc/$1" '{.status.capacity.storage}'; }
mebibytes_in() { inside "$1" 'df -m /data' | awk 'END { print $(NF - 4) }'; }

# container EXTRA: an idle container, as flow-style YAML with EXTRA among its keys.
container() {
  echo "{name: main, image: '$busybox', command: [sh, -c, 'trap exit TERM; sleep 86400 & wait'], $1}"
}
mounting='volumeMounts: [{name: data, mountPath: /data}]'
on_node() { echo "nodeSelector: {berth.csi.local/node: '$1'}"; }

# claim_spec SIZE [EXTRA] [ACCESS_MODE]
claim_spec() {
  echo "{storageClassName: berth-e2e, accessModes: [${3:-ReadWriteOnce}], resources: {requests: {storage: $1}}, ${2:-}}"
}

# claim NAME SIZE [EXTRA] [ACCESS_MODE]
claim() {
  apply <<E
kind: PersistentVolumeClaim
apiVersion: v1
metadata: {name: $1}
spec: $(claim_spec "${@:2}")
E
}

# pod NAME CLAIM [POD_SPEC] [CONTAINER_SPEC]. CLAIM is a name, or a volume source in YAML.
pod() {
  local source=$2
  [[ $source == *:* ]] || source="persistentVolumeClaim: {claimName: $2}"
  apply <<E
kind: Pod
apiVersion: v1
metadata: {name: $1}
spec: {containers: [$(container "${4:-$mounting}")], volumes: [{name: data, $source}], ${3:-}}
E
}

# snapshot NAME CLAIM
snapshot() {
  apply <<E
kind: VolumeSnapshot
apiVersion: snapshot.storage.k8s.io/v1
metadata: {name: $1}
spec: {volumeSnapshotClassName: berth-e2e, source: {persistentVolumeClaimName: $2}}
E
}

# iops POD COUNT: the direct 4k reads per second that one process gets from /data/io.
iops() {
  inside "$1" "now() { cut -d' ' -f1 /proc/uptime | tr -d .; }; start=\$(now)
    dd if=/data/io of=/dev/null bs=4k count=$2 iflag=direct 2>/dev/null
    echo \$(($2 * 100 / (\$(now) - start + 1)))"
}

# Appends the numbers from 1 up to /data/log, each one flushed, until /data/stop exists.
start_writer() {
  # shellcheck disable=SC2016
  inside "$1" '(n=0; until [ -e /data/stop ]; do n=$((n + 1)); echo $n >>/data/log; sync /data/log; sleep 0.1; done
    echo $n >/data/done) >/data/errors 2>&1 &'
}

# The writer is still running, has met no error, and has lost no line.
check_writer() {
  inside "$1" 'touch /data/stop'
  until_prints "" inside "$1" 'test -s /data/done'
  # shellcheck disable=SC2016
  same "the writer in $1" "" "$(inside "$1" 'cat /data/errors; seq "$(cat /data/done)" | cmp - /data/log 2>&1' || echo broken)"
  same "restarts of $1" 0 "$(field "pod/$1" '{.status.containerStatuses[0].restartCount}')"
}
