# shellcheck shell=bash disable=SC2016,SC2154
# A claim as local-path makes it: a directory on one node.
scripts/install-packages.sh setfattr:attr setfacl:acl

# listing DIR: all that an import must keep, on the second node.
listing() {
  on "$second" sh -ec "cd $1; find . -printf '%p %y %m %U:%G %n %T@ %l\n' | grep -v ' d ' | sort
    find . -type d -printf '%p %m %U:%G\n' | sort; find . -type f | sort | xargs -d '\n' sha256sum
    find . | sort | xargs -d '\n' getfattr -h -d -m '^(user|system.posix|security.capability)'"
}

make_local_claim() {
  on "$second" sh -ec 'mkdir -p /var/lib/local-path/pages; cd /var/lib/local-path
    head -c 3000000 /dev/urandom >pages/big; echo text >"pages/a b'"'"'\$(c)"; ln pages/big linked; ln -s pages/big pointer; mkfifo pipe
    truncate -s 2G sparse; echo end >>sparse; chown -hR 1234:5678 .; chmod 2750 pages .; chmod 4711 pages/big
    setfattr -n user.colour -v green pages/big; setfacl -m u:42:r sparse'
  kube apply -f - >/dev/null <<E
kind: PersistentVolume
apiVersion: v1
metadata: {name: local}
spec:
  storageClassName: local-path
  persistentVolumeReclaimPolicy: Delete
  accessModes: [ReadWriteOnce]
  capacity: {storage: 300Mi}
  hostPath: {path: /var/lib/local-path}
  nodeAffinity: {required: {nodeSelectorTerms: [{matchExpressions: [{key: kubernetes.io/hostname, operator: In, values: [$second]}]}]}}
E
  apply <<E
kind: PersistentVolumeClaim
apiVersion: v1
metadata: {name: wiki, labels: {app: wiki}}
spec: $(claim_spec 300Mi | sed s/berth-e2e/local-path/)
---
kind: Deployment
apiVersion: apps/v1
metadata: {name: wiki}
spec:
  selector: {matchLabels: {app: wiki}}
  template:
    metadata: {labels: {app: wiki}}
    spec: {containers: [$(container "$mounting")], volumes: [{name: data, persistentVolumeClaim: {claimName: wiki}}]}
E
  app rollout status --timeout 240s deployment/wiki >/dev/null
}

a_claim_of_another_driver_is_imported() {
  local before
  make_local_claim
  before=$(listing /var/lib/local-path)
  holds "the listing" user.colour "$before"
  kube label namespace berth-e2e-apps pod-security.kubernetes.io/enforce=baseline >/dev/null 2>&1
  holds "the answer while it is used" "stop its workload first" "$(plugin import wiki --storage-class berth-e2e 2>&1 || true)"
  holds "the answer" "local is retained" "$(manual import "Import a claim")"
  app rollout status --timeout 240s deployment/wiki >/dev/null
  same "the files" "$before" "$(listing "$(volume wiki '.mounts[0].path')")"
  same "the old files" "$before" "$(listing /var/lib/local-path)"
  same "the claim" "berth-e2e wiki berth-e2e-apps/wiki" "$(field pvc/wiki '{.spec.storageClassName} {.metadata.labels.app}') $(volume wiki .claim)"
  same "the old volume" "Retain Released" "$(kube get pv local -o 'jsonpath={.spec.persistentVolumeReclaimPolicy} {.status.phase}')"
  same "the claims" "data-db-0 wiki" "$(field pvc '{.items[*].metadata.name}')"

  # Into a volume that is too small, which must change nothing.
  inside deployment/wiki 'dd if=/dev/urandom of=/data/more bs=1M count=20 2>/dev/null'
  before=$(listing "$(volume wiki '.mounts[0].path')")
  kube get storageclass berth-e2e -o json | jq '.metadata = {name: "berth-e2e-ext4"} | del(.parameters)' | kube apply -f - >/dev/null
  holds "the refusal" "give a larger --size" "$(manual import "Import a claim" 1 's/class berth-e2e/&-ext4 --size 16Mi/' 2>&1 || true)"
  app scale deployment/wiki --replicas 1 >/dev/null
  app rollout status --timeout 240s deployment/wiki >/dev/null
  same "the files after a failed import" "$before" "$(listing "$(volume wiki '.mounts[0].path')")"
  remove deployment/wiki pvc/wiki pv/local
  until_prints 1 volume_count
}
