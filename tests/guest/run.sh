#!/bin/bash
# Runs what needs device-mapper, cgroup v2 or NVMe in two emulated machines, side by side.
# Usage: run.sh BERTH CSI_SANITY DRIVER_TESTS GUEST_TESTS
# With SHORT=1 it leaves out what long-tests.txt lists.
set -euo pipefail
cd "$(dirname "$0")/../.."

# machine "STAGE..." PROGRAM...: boots one set of disks once for each stage.
machine() {
  local stage
  DISK_DIR=$(mktemp -d -p "$work")
  export DISK_DIR
  for stage in $1; do
    REVERSE=$([ "$stage" != rebooted ] || echo 1) KERNEL_RELEASE=$([ "$stage" != old-kernel ] || echo bullseye) tests/guest/boot.sh \
      "$(printf '%q ' env ${BERTH_SOAK:+BERTH_SOAK=1} ${SHORT:+SHORT=1} "BERTH_SEED=${BERTH_SEED:-1}" "$PWD/tests/guest/run.sh" --inside "$stage" "${@:2}")" 2>&1 |
      sed -u "s/^/$stage: /"
  done
}

if [ "${1:-}" != --inside ]; then
  work=$(mktemp -d -t berth-guest.XXXXXX)
  trap 'wait; rm -rf "$work"' EXIT
  export DISKS="64G 512M 512M 512M 512M 512M 128M:discards 128M:ignores 512M 512M" MEM=3072 TIMEOUT=$((${BERTH_SOAK:+5400} + 1800))
  tests/guest/boot.sh >/dev/null
  scripts/make-rootfs.sh "$work/rootfs" "$1"
  machines=("disks rebooted old-kernel failed-pools encryption" "shared sanity containers")
  [ -n "${SHORT:-}" ] || machines[1]+=" encrypted-sanity"
  [ -z "${BERTH_SOAK:-}" ] || machines=("faults encryption" "sanity encrypted-sanity")
  [ -z "${STAGES:-}" ] || machines=("$STAGES")
  runs=()
  for stages in "${machines[@]}"; do
    machine "$stages" "$@" "$work/rootfs" &
    runs+=($!)
  done
  for run in "${runs[@]}"; do wait "$run"; done
  exit
fi

stage=$2 berth=$3 sanity=$4 driver=$5 guest=$6 rootfs=$7
export TMPDIR=/run/scratch RUST_TEST_THREADS=2 BERTH_EMULATED=1
[[ $stage = rebooted || $stage = old-kernel ]] || mkfs.ext4 -q -O ^orphan_file -E nodiscard,assume_storage_prezeroed=1 /dev/disk0
mkdir $TMPDIR
mount /dev/disk0 $TMPDIR
busybox ip link set lo up

# left_out KIND: the tests that the short form leaves out.
left_out() { [ -z "${SHORT:-}" ] || awk -v kind="$1" '$1 == kind { print $2 }' tests/guest/long-tests.txt; }
mapfile -t skips < <(left_out guest | sed 's/^/--skip=/')

# driver_tests POOL_KIND: the tests that shared-tests.txt lists for that kind.
driver_tests() {
  local names
  mapfile -t names < <(awk -v kind="$1" '$1 == kind || $1 == "both" { print $2 }' tests/guest/shared-tests.txt |
    grep -vxFf <(left_out "$1"))
  if [ "$("$driver" --list --exact "${names[@]}" | grep -c ': test$')" != ${#names[@]} ]; then
    echo "shared-tests.txt names a test that does not exist" >&2
    return 1
  fi
  BERTH_TEST_POOL=$1 "$driver" --exact "${names[@]}"
}

case $stage in
  disks)
    "$guest" --skip after_the_reboot --skip on_the_old_kernel --skip failed_pools:: --skip encryption:: "${skips[@]}"
    ;;
  failed-pools)
    "$guest" failed_pools:: "${skips[@]}"
    ;;
  rebooted)
    "$guest" after_the_reboot
    ;;
  old-kernel)
    "$guest" on_the_old_kernel
    ;;
  faults)
    "$guest" --nocapture faults:: linear::
    ;;
  shared)
    driver_tests dir
    driver_tests lvm
    ;;
  sanity)
    [ -n "${BERTH_SOAK:-}" ] || export MODES=mount
    for kind in thick thin; do
      truncate -s 2G $TMPDIR/$kind-{a,b}
      vgcreate -q "sanity-$kind" "$(losetup -f --show $TMPDIR/$kind-a)" "$(losetup -f --show $TMPDIR/$kind-b)"
      sanity/run.sh "$berth" "$sanity" "sanity-$kind" $kind
    done
    ;;
  encryption)
    "$guest" encryption:: "${skips[@]}"
    ;;
  encrypted-sanity)
    [ -n "${BERTH_SOAK:-}" ] || export MODES=mount
    truncate -s 2G $TMPDIR/encrypted
    vgcreate -q sanity-encrypted "$(losetup -f --show $TMPDIR/encrypted)"
    sanity/run.sh "$berth" "$sanity" sanity-encrypted thick luks2
    ;;
  containers)
    vgcreate -q contained /dev/disk5
    tests/guest/container.sh "$rootfs" contained
    echo "Once more, with udev on the host"
    /lib/systemd/systemd-udevd --daemon
    udevadm control --ping
    tests/guest/container.sh "$rootfs" contained
    ;;
esac
