#!/bin/bash
# The client's code may name no crate that only Linux gets. `make lint-macos` is the full check, and takes minutes.
set -euo pipefail
cd "$(dirname "$0")/.."
crates=$(sed -n '/^\[target.*"linux".*\.dependencies\]/,/^$/ s/^\([a-z0-9_-]*\) = .*/\1/p' Cargo.toml | tr - _ | paste -sd '|')
mapfile -t servers < <(sed -n '/^#\[cfg(target_os = "linux")\]$/ { n; s|^mod \(.*\);|:!src/\1*|p }' src/main.rs)
# git grep exits with 1 if it finds nothing, and with more if it could not look.
uses=$(git grep -nE "(^|[^:_[:alnum:]])($crates)::" -- src "${servers[@]}" :!src/cli/machine :!src/main.rs) || [ $? = 1 ]
if [ -n "$uses" ]; then
  printf '%s\n' "$uses" "the client does not build on macOS: move these crates to [dependencies] in Cargo.toml" >&2
  exit 1
fi
