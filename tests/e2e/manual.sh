# shellcheck shell=bash disable=SC2154
# Runs the manual's examples, and `kubectl berth` as a user who has only the chart's two roles.

# as_user NAME COMMAND...
as_user() { "${reach[@]}" env KUBECONFIG="$STATE/$1.conf" BERTH_NAMESPACE=berth-e2e PATH="$STATE/plugin:$PATH" "${@:2}"; }
plugin() { as_user alice kubectl berth -n berth-e2e-apps "$@" -o json; }

# manual PAGE HEADING [INDEX] [SED_SCRIPT]: runs an example under that heading, with the suite's names and sizes.
manual() {
  local steps
  steps=$(awk -v heading="$2" -v wanted="${3:-1}" '/^#/ && !inside { found = substr($0, index($0, " ") + 1) == heading }
    /^```/ { inside = !inside && $0 == "```sh"; count += found && inside; next } found && inside && count == wanted' "docs/$1.md")
  [ -n "$steps" ] || fail "docs/$1.md has no such example under \"$2\""
  steps=$(sed -E "s/shop/berth-e2e-apps/; s/(storageClassName:|--storage-class) berth/&-e2e/; s/: berth.csi.local/: $driver_name/
    s/-n berth /-n berth-e2e /; s/berth-operator/e2e-operator/g; s/^kubectl berth/KUBECONFIG=\$ALICE &/; ${4:-}" <<<"$steps")
  as_user admin env ALICE="$STATE/alice.conf" bash -eo pipefail -c "$steps"
}

install_plugin() {
  mkdir -p "$STATE/plugin"
  ln -sf "$berth_binary" "$STATE/plugin/kubectl-berth"
  kubeconfig alice /CN=alice
  holds "the answer with no rights" 'User "alice" cannot list resource "pods"' "$(plugin pool list 2>&1 || true)"
  manual kubectl Rights >/dev/null
}
