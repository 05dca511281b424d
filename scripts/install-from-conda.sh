#!/bin/bash
# Puts the conda-forge package of each PROGRAM:PACKAGE in DIR, unless all the programs are on PATH already.
# Usage: install-from-conda.sh DIR PROGRAM:PACKAGE...
set -euo pipefail
dir=$1
shift
missing=()
for pair in "$@"; do
  command -v "${pair%%:*}" >/dev/null || missing+=("${pair%%:*}")
done
[ ${#missing[@]} -gt 0 ] || exit 0
if ! command -v micromamba >/dev/null; then
  echo "This needs ${missing[*]}. Put them on PATH, or install micromamba, which fetches them." >&2
  exit 1
fi
micromamba create -q -y -p "$dir" -c conda-forge "${@#*:}"
