# shellcheck shell=bash disable=SC2154
# The Kubernetes suite's scenarios with snapshots. Until they run, the suite's own cluster has no snapshot CRDs.

enable_snapshots() {
  if ! kube get crd volumesnapshots.snapshot.storage.k8s.io >/dev/null 2>&1; then
    [ -z "${KUBECONFIG:-}" ] || fail "the cluster needs the snapshot CRDs and the snapshot controller"
    same "the sidecars without CRDs" "berth provisioner resizer" \
      "$(driver get deploy/e2e-controller -o 'jsonpath={.spec.template.spec.containers[*].name}')"
    install_snapshot_api
  fi
  chart upgrade
  driver_is_up
}

# Puts this machine's sqlite3 into a pod, as `sqlite`.
add_sqlite() {
  local program files
  program=$(command -v sqlite3)
  mapfile -t files < <(ldd "$program" | grep -o '/[^ ]*')
  tar -ch --transform 's|.*/||' "$program" "${files[@]}" 2>/dev/null | app exec -i "$1" -- tar -x -C /tmp
  inside "$1" "echo 'exec /tmp/ld-* --library-path /tmp /tmp/sqlite3 \"\$@\"' >/bin/sqlite; chmod +x /bin/sqlite"
}

sql() { inside "$1" "sqlite -cmd '.timeout 60000' /data/bank.db '$2'"; }
has_entries() { (($(sql "$1" 'select count(*) from entries') >= $2)) && echo yes; }

a_busy_database_is_restored_and_cloned_on_the_other_node() {
  enable_snapshots
  claim bank 300Mi
  pod bank bank "$(on_node "$first")"
  ready bank
  add_sqlite bank
  sql bank 'pragma journal_mode=wal; create table entries(amount, note); create index notes on entries(note);
    create table total(amount); insert into total values(0)' >/dev/null
  inside bank "(yes 'begin; insert into entries values(7, randomblob(200)); update total set amount = amount + 7; commit;' |
    sqlite -cmd '.timeout 60000' /data/bank.db) >/data/errors 2>&1 &"
  until_prints yes has_entries bank 500

  snapshot nightly bank
  until_prints true field volumesnapshot/nightly '{.status.readyToUse}'
  claim restored 400Mi 'dataSource: {apiGroup: snapshot.storage.k8s.io, kind: VolumeSnapshot, name: nightly}'
  claim cloned 300Mi 'dataSource: {kind: PersistentVolumeClaim, name: bank}'
  local copy entries
  for copy in restored cloned; do pod $copy $copy "$(on_node "$second")"; done
  for copy in restored cloned; do
    ready $copy
    add_sqlite $copy
    same "the node" "$second" "$(volume $copy .node)"
    same "the integrity check" ok "$(sql $copy 'pragma integrity_check')"
    same "the books" 1 "$(sql $copy 'select sum(amount) = (select amount from total) and count(*) >= 500 from entries')"
    entries=$(sql $copy 'select count(*) from entries')
    echo "    $copy: $entries transactions"
    until_prints yes has_entries bank $((entries + 1))
  done
  (($(mebibytes_in restored) > $(mebibytes_in cloned) + 80)) || fail "the filesystem has not grown"
  same "the writer's errors" "" "$(inside bank 'cat /data/errors')"
  remove pod/restored pod/cloned pvc/restored pvc/cloned
}

a_snapshot_that_does_not_fit_can_be_deleted() {
  snapshot hourly bank
  until_prints true field volumesnapshot/hourly '{.status.readyToUse}'
  snapshot surplus data-db-0
  # shellcheck disable=SC2317 # It is called by name.
  says_no_room() { field volumesnapshot/surplus '{.status.error.message}' | grep -o 'no room for a snapshot'; }
  until_prints "no room for a snapshot" says_no_room
  # First, while there is still no room for it.
  remove volumesnapshot/surplus
  remove volumesnapshot/{hourly,nightly} pod/bank pvc/bank
  until_prints "[]" client snapshot list
  until_prints 2 volume_count
}

a_claim_whose_size_was_rounded_up_is_restored_at_that_size() {
  claim rounded 50M
  pod rounded rounded
  ready rounded
  same "the files in a new volume" "" "$(inside rounded 'ls -A /data')"
  inside rounded 'echo kept >/data/file'
  snapshot rounded rounded
  until_prints true field volumesnapshot/rounded '{.status.readyToUse}'
  claim alike 50M 'dataSource: {apiGroup: snapshot.storage.k8s.io, kind: VolumeSnapshot, name: rounded}'
  pod alike alike
  ready alike
  same "the restored file" kept "$(inside alike 'cat /data/file')"
  remove pod/rounded pod/alike pvc/rounded pvc/alike volumesnapshot/rounded
}

member_of() {
  app get volumesnapshots -o json | jq -er --arg claim "$1" '.items[] | select(.spec.source.persistentVolumeClaimName == $claim) | .metadata.name'
}

# two_claim_pod NAME DATA_CLAIM LOG_CLAIM
two_claim_pod() {
  apply <<E
kind: Pod
apiVersion: v1
metadata: {name: $1}
spec:
  containers: [$(container 'volumeMounts: [{name: data, mountPath: /data}, {name: log, mountPath: /log}]')]
  volumes: [{name: data, persistentVolumeClaim: {claimName: $2}}, {name: log, persistentVolumeClaim: {claimName: $3}}]
  $(on_node "$second")
E
  ready "$1"
}

a_group_snapshot_keeps_the_order_of_two_claims() {
  local name logged stored
  for name in table journal; do claim $name 50M; done
  app label pvc/table pvc/journal app=ledger >/dev/null
  two_claim_pod ledger table journal
  # shellcheck disable=SC2016
  inside ledger '(n=0; while :; do n=$((n + 1)); for file in /log/n /data/n; do echo $n >>$file; sync $file; done; done) >/dev/null 2>&1 &'
  until_prints "" inside ledger 'test -s /data/n'
  apply <<E
kind: VolumeGroupSnapshot
apiVersion: groupsnapshot.storage.k8s.io/v1
metadata: {name: ledger}
spec: {volumeGroupSnapshotClassName: berth-e2e, source: {selector: {matchLabels: {app: ledger}}}}
E
  until_prints true field volumegroupsnapshot/ledger '{.status.readyToUse}'
  remove pod/ledger
  for name in table journal; do
    claim $name-again 50M "dataSource: {apiGroup: snapshot.storage.k8s.io, kind: VolumeSnapshot, name: $(member_of $name)}"
  done
  remove pvc/table pvc/journal
  two_claim_pod again table-again journal-again
  logged=$(inside again 'wc -l </log/n') stored=$(inside again 'wc -l </data/n')
  ((stored > 0 && (logged == stored || logged == stored + 1))) || fail "the log has $logged entries, and the table $stored"
  remove pod/again pvc/{table,journal}-again volumegroupsnapshot/ledger
  until_prints "[]" client snapshot list
}

# The lister runs beside the control plane, which has no cluster DNS, so it gets a hosts file of its own.
a_backup_tool_lists_changed_blocks_through_the_sidecar() {
  local name
  need snapshot-metadata-lister "Build it from kubernetes-csi/external-snapshot-metadata."
  kube apply -f - >/dev/null <<E
kind: CustomResourceDefinition
apiVersion: apiextensions.k8s.io/v1
metadata: {name: snapshotmetadataservices.cbt.storage.k8s.io, annotations: {api-approved.kubernetes.io: "unapproved, for a test"}}
spec:
  group: cbt.storage.k8s.io
  scope: Cluster
  names: {kind: SnapshotMetadataService, plural: snapshotmetadataservices}
  versions:
    - {name: v1beta1, served: true, storage: true, schema: &any {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}}
    # The lister may be built on an older client than the sidecar.
    - {name: v1alpha1, served: true, storage: false, schema: *any}
E
  kube wait --for condition=Established crd/snapshotmetadataservices.cbt.storage.k8s.io >/dev/null
  rbac_refused_nothing
  chart upgrade --set snapshots.metadata.enabled=true
  driver_is_up
  claim raw 16Mi 'volumeMode: Block'
  pod raw raw "$(on_node "$second")" 'volumeDevices: [{name: data, devicePath: /dev/raw}]'
  ready raw
  for name in 1 5; do
    inside raw "dd if=/dev/urandom of=/dev/raw bs=1M seek=$name count=1 conv=fsync 2>/dev/null"
    snapshot at-$name raw
    until_prints true field volumesnapshot/at-$name '{.status.readyToUse}'
  done
  app create role backup --verb get,list --resource volumesnapshots >/dev/null
  app create rolebinding backup --role backup --serviceaccount berth-e2e-apps:default >/dev/null
  echo "$(driver get service e2e-snapshot-metadata -o 'jsonpath={.spec.clusterIP}') e2e-snapshot-metadata.berth-e2e.svc" >"$STATE/hosts"
  # shellcheck disable=SC2016,SC2317 # The inner shell expands them, and it is called by name.
  changed() {
    on "$first" unshare -m sh -c 'mount --bind "$0" /etc/hosts; exec "$@"' "$STATE/hosts" snapshot-metadata-lister -kubeconfig "$STATE/admin.conf" \
      -service-account default -service-account-namespace berth-e2e-apps -n berth-e2e-apps -p at-1 -s at-5 -o json |
      jq -r '.[].block_metadata[] | "\(.byte_offset) \(.size_bytes)"'
  }
  until_prints "$((5 << 20)) $((1 << 20))" changed
  remove pod/raw pvc/raw volumesnapshot/at-{1,5}
  rbac_refused_nothing
}
