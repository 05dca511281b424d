#!/bin/bash
# PostgreSQL on raw NVMe disks, in an emulated node of a cluster of its own. Usage: lvm.sh BERTH
set -euo pipefail
berth_binary=$(realpath "$1")
cd "$(dirname "$0")/../.."
unset KUBECONFIG
suite_flags="--values tests/e2e/lvm-values.yaml"
. tests/e2e/install.sh
. tests/e2e/lab/guest.sh
. tests/e2e/postgres.sh
. tests/e2e/manual.sh
databases=(thick thin)

loaded_targets() { in_guest 'cut -d" " -f1 /proc/modules' | { grep -xE 'dm_(snapshot|thin_pool)' || true; } | sort | xargs; }

the_chart_claims_the_blank_disks() {
  install_snapshot_api
  chart upgrade
  make_postgres_image
  join_lvm_node postgres busybox
  same "the node's cgroups" cgroup2fs "$(in_guest 'stat -fc %T /sys/fs/cgroup')"
  same "the disks in the pool" "disk1 disk2" \
    "$(client disk list | jq -r --arg node $guest 'map(select(.node == $node and .pool == "default").serial) | sort | join(" ")')"
  same "the modules' files" "dm-snapshot.ko.zst dm-thin-pool.ko.xz" \
    "$(in_guest 'cd /lib/modules/*/kernel/drivers/md; echo dm-snapshot* dm-thin-pool*')"
  same "the targets that are loaded" "" "$(loaded_targets)"
  # From here on only the image's modprobe can load them.
  in_guest 'echo /bin/false >/proc/sys/kernel/modprobe'
}

# class_claim NAME CLASS [EXTRA] [SIZE]
class_claim() {
  apply <<E
kind: PersistentVolumeClaim
apiVersion: v1
metadata: {name: $1}
spec: $(claim_spec "${4:-384Mi}" "${3:-}" | sed "s/berth-e2e/$2/")
E
}

pgbench_runs_on_a_thick_and_on_a_thin_claim() {
  local name
  local -A filesystems=([thick]=ext4 [thin]=xfs)
  for name in "${databases[@]}"; do
    kube apply -f - >/dev/null <<E
kind: StorageClass
apiVersion: storage.k8s.io/v1
metadata: {name: $name}
provisioner: $driver_name
volumeBindingMode: WaitForFirstConsumer
allowVolumeExpansion: true
parameters: {provisioning: $name, failover: durability, csi.storage.k8s.io/fstype: ${filesystems[$name]}}
E
    class_claim "$name" "$name"
    start_database "$name" $guest
  done
  for name in "${databases[@]}"; do
    await_database "$name"
    set_up_bank "$name"
  done
  for name in "${databases[@]}"; do
    holds "the device of $name" /dev/dm- "$(volume "$name" '.devices[0].path')"
    run_bank "$name" 10 | sed -n "s/^tps/    $name: tps/p"
    check_bank "$name"
  done
  same "the targets that are loaded" dm_thin_pool "$(loaded_targets)"
}

a_class_limits_the_io_of_the_running_pod() {
  local free slow
  inside thick 'dd if=/dev/zero of=/data/io bs=1M count=4 conv=fsync 2>/dev/null'
  free=$(iops thick 1000)
  set_class thick '"e2e-slow"'
  class_is thick e2e-slow
  # A busy host slows the emulated machine, so a reading under the limit is taken again.
  for _ in 1 2 3 4 5; do
    slow=$(iops thick 600)
    ((slow < 60)) || break
  done
  echo "    $free IOPS with no limit, and $slow under 100"
  ((free > 150 && slow >= 60 && slow <= 110)) || fail "the limit is not in force"
  set_class thick '"e2e-fast"'
  class_is thick e2e-fast
}

both_grow_under_load() {
  local name load
  for name in "${databases[@]}"; do
    run_bank "$name" 20 >/dev/null &
    load=$!
    request_size "$name" 512Mi
    has_size "$name" 512Mi
    wait $load
    (($(mebibytes_in "$name") > 420)) || fail "the filesystem of $name has not grown"
    same "the restarts of $name" 0 "$(field "pod/$name" '{.status.containerStatuses[0].restartCount}')"
  done
}

a_snapshot_under_load_is_restored() {
  local name load earlier
  for name in "${databases[@]}"; do
    earlier=$(acknowledged "$name")
    run_bank "$name" 20 >/dev/null &
    load=$!
    snapshot "$name" "$name"
    until_prints true field "volumesnapshot/$name" '{.status.readyToUse}'
    wait $load
    class_claim restored "$name" "dataSource: {apiGroup: snapshot.storage.k8s.io, kind: VolumeSnapshot, name: $name}" 512Mi
    start_database restored $guest
    await_database restored
    check_bank restored "$earlier"
    remove pod/restored pvc/restored "volumesnapshot/$name"
  done
  same "the targets that are loaded" "dm_snapshot dm_thin_pool" "$(loaded_targets)"
}

both_move_to_a_dir_node_and_back() {
  local name node
  for node in node1 $guest; do
    remove pod "${databases[@]}"
    for name in "${databases[@]}"; do start_database "$name" "$node"; done
    for name in "${databases[@]}"; do
      await_database "$name"
      same "the node of $name" "$node" "$(volume "$name" .node)"
      run_bank "$name" 3 >/dev/null
      check_bank "$name"
    done
  done
}

an_encrypted_claim_grows_and_leaves_no_plaintext() {
  local id
  # As the kernel would by itself, had the first scenario not taken its modprobe away.
  in_guest 'modprobe dm-crypt'
  driver create secret generic berth-passphrase --from-literal passphrase=first >/dev/null
  class_claim secret berth-encrypted "" 320Mi
  pod_on_guest() { pod secret secret "$(on_node $guest)"; ready secret; }
  pod_on_guest
  inside secret 'yes the-plain-marker | head -c 65536 >/data/marker; sync'
  id=$(volume_of secret)
  # shellcheck disable=SC2016 # The node's shell expands it.
  markers() { in_guest 'for name in $(grep -l "'"$1"'" /sys/block/dm-*/dm/name); do
    grep -ac the-plain-marker /dev/$(echo $name | cut -d/ -f4) || true; done'; }
  (($(markers "crypt#$id") > 0)) || fail "the search finds nothing at all"
  same "the markers in the logical volume" 0 "$(markers "${id//-/--}")"
  request_size secret 384Mi
  has_size secret 384Mi

  remove pod/secret
  until_prints '[]' volume secret .mounts
  driver patch secret berth-passphrase -p '{"stringData": {"passphrase": "second", "previousPassphrase": "first"}}' >/dev/null
  pod_on_guest
  same "the data" the-plain-marker "$(inside secret 'head -n 1 /data/marker')"
  holds "the agent's log" "changed the passphrase" "$(driver logs -l berth.csi.local/group=node-nvme -c berth --tail=-1)"
  remove pod/secret pvc/secret
}

a_disk_is_removed_under_load() {
  local name id loads=()
  install_plugin
  holds "the doctor" "0% of its rated life is used" "$(manual replace-a-node "Replace a disk")"
  for id in $(client volume list --deleted | jq -r '.[].id'); do client volume purge "$id" >/dev/null; done
  for name in "${databases[@]}"; do
    run_bank "$name" 45 >/dev/null &
    loads+=($!)
  done
  holds "the answer" "can be taken out" "$(manual replace-a-node "Replace a disk" 2 "s/S5GXNX0T1234/disk1/; s/node-1/$guest/")"
  for id in "${loads[@]}"; do wait "$id"; done
  same "the disks in the pool" disk2 "$(client disk list | jq -r 'map(select(.pool == "default").serial) | join(" ")')"
  for name in "${databases[@]}"; do check_bank "$name"; done
}

receipts() { query "$1" 'select count(*) from receipts'; }
has_receipts() { (($(receipts "$1") >= $2)) && echo yes; }
has_rebooted() { [ "$(boot_id)" != "$1" ] && echo yes; }

a_power_cut_under_load_loses_no_commit() {
  local name loads=() load boot
  local -A earlier
  boot=$(boot_id)
  for name in "${databases[@]}"; do
    earlier[$name]=$(acknowledged "$name" | wc -l)
    run_bank "$name" 600 >/dev/null 2>&1 &
    loads+=($!)
  done
  for name in "${databases[@]}"; do until_prints yes has_receipts "$name" $((${earlier[$name]} + 300)); done
  # Two writes to the spare disk, of which the cut must keep one and drop the other.
  # shellcheck disable=SC2016 # The node's shell expands it.
  in_guest 'put() { echo $1 | dd of=/dev/disk3 bs=1M seek=$2 oflag=direct conv=$3 status=none; }
    put flushed 0 sync,fsync; put unflushed 1 sync'
  marks() { in_guest 'dd if=/dev/disk3 bs=1M count=2 iflag=direct status=none' | tr -d '\0' | xargs; }
  same "the spare disk" "flushed unflushed" "$(marks)"
  cut_guest_power
  for load in "${loads[@]}"; do
    if wait "$load"; then fail "pgbench ended before the cut"; fi
  done
  power_guest_on
  same "the spare disk after the cut" flushed "$(marks)"
  until_prints yes has_rebooted "$boot"
  for name in "${databases[@]}"; do
    await_database "$name"
    (($(acknowledged "$name" | wc -l) > ${earlier[$name]} + 200)) || fail "pgbench's log of $name is incomplete"
    holds "the log of $name" "automatic recovery in progress" "$(app logs "$name")"
    check_bank "$name"
  done
}

deleting_everything_leaves_an_empty_group() {
  local id
  remove pod,pvc --all
  until_prints 0 volume_count
  for id in $(client volume list --deleted | jq -r '.[].id'); do client volume purge "$id" >/dev/null; done
  until_prints "" in_guest 'cat /sys/block/dm-*/dm/name 2>/dev/null || true'
  same "the doctor's failures" "[]" "$(client doctor | jq -c 'map(select(.level == "failure"))')"
}

scenario the_chart_claims_the_blank_disks
scenario an_encrypted_claim_grows_and_leaves_no_plaintext
scenario pgbench_runs_on_a_thick_and_on_a_thin_claim
scenario a_class_limits_the_io_of_the_running_pod
scenario both_grow_under_load
scenario a_snapshot_under_load_is_restored
scenario both_move_to_a_dir_node_and_back
scenario a_disk_is_removed_under_load
scenario a_power_cut_under_load_loses_no_commit
scenario deleting_everything_leaves_an_empty_group
