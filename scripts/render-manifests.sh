#!/bin/bash
# Prints deploy/kubernetes/berth.yaml.
set -euo pipefail
cd "$(dirname "$0")/.."
echo "# Rendered from deploy/chart by \`make manifests\`. Change the chart, not this file."
helm template berth deploy/chart --namespace berth --is-upgrade \
  --kube-version 1.34.0 --set snapshots.enabled=false | grep -vE '^(# Source: .*|\s*)$'
