#!/bin/bash
# What the chart renders for which cluster, and that each of its alerts fires.
set -euo pipefail
cd "$(dirname "$0")/../.."
. tests/e2e/check.sh

render() { helm template berth deploy/chart --namespace berth "$@"; }
count() { grep -c -e "$1" <<<"$rendered" || true; }

a_plain_rendering_has_what_the_values_ask_for() {
  rendered=$(render --kube-version 1.34.0)
  same "the attributes classes" 3 "$(count '^kind: VolumeAttributesClass')"
  same "the snapshotter and its class" "1 1" "$(count 'name: snapshotter') $(count '^kind: VolumeSnapshotClass')"
  same "the note on groups" 1 "$(count '^# Group snapshots are off')"
  rendered=$(render --kube-version 1.34.0 --set snapshots.enabled=false,priorityQuota=false)
  same "what is turned off" 0 "$(count 'snapshotter\|VolumeSnapshotClass\|ResourceQuota')"
}

a_cluster_gets_only_what_works_on_it() {
  rendered=$(render --kube-version 1.33.0 --api-versions v1/Pod,storage.k8s.io/v1beta1/VolumeAttributesClass)
  same "what cannot work" 0 "$(count '^kind: VolumeAttributesClass\|v1beta1\|name: snapshotter')"
  same "the notes on it" 2 "$(count '^# No VolumeAttributesClass is made\|^# Snapshots are off')"
  rendered=$(render --kube-version 1.34.2-gke.100 --api-versions v1/Pod,snapshot.storage.k8s.io/v1/VolumeSnapshotClass)
  same "what can" "3 1" "$(count '^kind: VolumeAttributesClass') $(count 'name: snapshotter')"
}

each_alert_fires() {
  same "the alerts that are tested" "$(sed -n 's/.*- alert: //p' deploy/chart/files/alerts.yaml)" \
    "$(sed -n 's/.*- alertname: //p' tests/chart/alerts.yaml)"
  promtool test rules tests/chart/alerts.yaml
}

scenario a_plain_rendering_has_what_the_values_ask_for
scenario a_cluster_gets_only_what_works_on_it
scenario each_alert_fires
