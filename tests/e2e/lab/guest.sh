# shellcheck shell=bash disable=SC2154,SC2034
# One more node: an emulated machine with its own kernel, cgroup v2 and NVMe disks that have a volatile write cache.
guest_number=$((NODES + 1))
guest=node$guest_number
# The system disk, two blank ones, and one that is too small for a pool.
guest_disks="8G:volatile 2G:volatile 2G:volatile 64M:volatile"

# in_guest COMMAND
in_guest() { on cp dbclient -y -y -i "$STATE/ssh/key" "root@10.77.0.1$guest_number" "$1" </dev/null 2> >(grep -vE '^$|hostkey' >&2); }
guest_is() { [ "$(k get node $guest -o 'jsonpath={.status.conditions[?(@.type=="Ready")].status}')" = "$1" ]; }
boot_id() { k get node $guest -o 'jsonpath={.status.nodeInfo.bootID}'; }

# join_guest IMAGE...
join_guest() {
  "$HERE/../../../scripts/install-packages.sh" nbdkit:nbdkit zstd:zstd
  make_ssh_key
  guest_modules=$("$HERE/../../guest/compressed-modules.sh")
  guest_settings=(KERNEL_PACKAGE="$("$HERE/../../guest/boot.sh")" XDG_CACHE_HOME="${XDG_CACHE_HOME:-$HOME/.cache}"
    DISKS="$guest_disks" DISK_DIR="$STATE/$guest" OUT="$STATE/$guest/out" NO_MAPPER=1 TAP=tap0 MEM=3072 TIMEOUT=7200)
  # QEMU runs in a machine of namespaces, whose link it takes over.
  boot $guest
  connect_node $guest_number
  on $guest sh -ec 'ip tuntap add tap0 mode tap; ip link add br0 up type bridge
    ip link set tap0 master br0 up; ip link set eth0 master br0 up'
  configure_node $guest_number
  address_script $guest_number >"$STATE/$guest/address.sh"
  printf '%s\n' pause "$@" >"$STATE/$guest/images"
  power_guest_on
  await 300 guest_is True
}

power_guest_on() {
  daemon $guest console env "${guest_settings[@]}" "$HERE/../../guest/boot.sh" "$HERE/guest-init.sh $STATE $guest_number $guest_modules"
  await 300 in_guest 'ctr version' || { cat "$STATE/$guest/console.log" >&2; return 1; }
}

# The disks' caches end with QEMU, and with them all that was not flushed.
cut_guest_power() {
  on $guest kill -KILL "$(cat "$STATE/$guest/qemu.pid")"
  await 60 on $guest sh -c '! pgrep -x nbdkit'
}

# With lvm-values.yaml, the chart's agent comes to the new node.
join_lvm_node() {
  join_guest berth registrar "$@"
  # shellcheck disable=SC2317 # It is called by name.
  unclean() { client pool list | jq 'map(select(.kind == "lvm" and .problem == null))[0].uncleanBytes'; }
  until_prints 0 unclean
}
