#!/bin/bash
# Uses what `make dist` has put in DIR as its users would, outside the checkout. Usage: run.sh DIR
set -euo pipefail
dist=$(realpath "$1")
cd "$(dirname "$0")/../.."
checkout=$PWD
. tests/e2e/check.sh
version=$(sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)
work=$(mktemp -d)
trap 'rm -rf --one-file-system "$work"' EXIT
cd "$work"

# installs_and_runs NAME CARGO_FLAG...: the two installs share their dependencies' build.
installs_and_runs() {
  local build=(--quiet --locked --target-dir "$dist/../dist-test")
  # Cargo would take the other install's program for this one's.
  cargo clean "${build[@]}" --manifest-path "$checkout/Cargo.toml" --package berth-csi
  cargo install "${build[@]}" --debug --root "$work/$1" "${@:2}"
  "$checkout/scripts/as-root.sh" "$checkout/tests/dist/readme.sh" "$work/$1/bin" "$work/berth-csi-$version/README.md"
}

the_crate_installs_and_runs_the_readme() {
  tar -xf "$dist/berth-csi-$version.crate"
  installs_and_runs crate --path "berth-csi-$version"
}

a_git_url_installs_and_runs_the_readme() { installs_and_runs git --git "file://$checkout" berth-csi; }

the_chart_renders_as_its_source_does() {
  render() { helm template --kube-version 1.34.0 --set metrics.alerts=true,metrics.dashboard=true berth "$1"; }
  local packaged
  packaged=$(render "$dist/berth-$version.tgz")
  same "the objects" "$(render "$checkout/deploy/chart")" "$packaged"
  holds "the objects" "berth:$version" "$packaged"
}

the_plugin_has_no_symbols() {
  tar -xzf "$dist/kubectl-berth-$version"-linux-*.tar.gz
  holds "what nm says" "no symbols" "$(nm kubectl-berth 2>&1 | head -n 1)"
}

krew_installs_the_plugin() {
  command -v krew >/dev/null || fail "this needs krew on PATH"
  KREW_ROOT=$work/krew krew install --manifest "$dist/berth.yaml" --archive "$dist/kubectl-berth-$version"-linux-*.tar.gz 2>krew.log ||
    fail "$(cat krew.log)"
  holds "the help" --berth-namespace "$(krew/bin/kubectl-berth --help)"
}

the_image_has_the_driver_and_its_tools() {
  same "the tag" "berth:$version" "$(tar -xOf "$dist/berth-image-$version.tar" manifest.json | jq -r '.[0].RepoTags[0]')"
  mkdir image
  tar -xOf "$dist/berth-image-$version.tar" layer.tar | tar -x -C image
  inside() { "$checkout/scripts/as-root.sh" chroot image "$@"; }
  same "the version" "berth $version" "$(inside berth --version)"
  holds "mkfs" "mkfs.xfs version" "$(inside mkfs.xfs -V)"
  [ -s image/usr/share/doc/xfsprogs/copyright ] || fail "the tools' licences are missing"
}

scenario the_chart_renders_as_its_source_does
scenario the_image_has_the_driver_and_its_tools
scenario the_crate_installs_and_runs_the_readme
scenario a_git_url_installs_and_runs_the_readme
scenario the_plugin_has_no_symbols
scenario krew_installs_the_plugin
