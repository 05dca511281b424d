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
