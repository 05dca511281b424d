# shellcheck shell=bash disable=SC2154
# What makes a machine a node: its link, certificates, configuration and programs. Node N is called nodeN.

key_options=(-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 30)
# cert NAME SUBJECT [ALTERNATIVE_NAMES]
cert() { openssl req -x509 "${key_options[@]}" -CA "$P/ca.crt" -CAkey "$P/ca.key" -subj "$2" -keyout "$P/$1.key" -out "$P/$1.crt" \
  -addext basicConstraints=CA:FALSE ${3:+-addext "subjectAltName=$3"} 2>/dev/null; }
kubeconfig() { cert "$@"; cat >"$STATE/$1.conf" <<E
apiVersion: v1
kind: Config
clusters: [{name: c, cluster: {server: "https://$API:6443", certificate-authority: $P/ca.crt}}]
users: [{name: u, user: {client-certificate: $P/$1.crt, client-key: $P/$1.key}}]
contexts: [{name: x, context: {cluster: c, user: u}}]
current-context: x
E
}

# connect_node N: gives the machine an eth0 on the control plane's bridge, and the others a route to its pods.
connect_node() {
  local other
  nsenter -t "$(pid_of cp)" -n ip link add "v$1" type veth peer name eth0 netns "$(pid_of "node$1")"
  on cp ip link set "v$1" master br0 up
  for other in cp $(seq -f 'node%g' $(($1 - 1))); do on "$other" ip route add "10.244.$1.0/24" via "10.77.0.1$1"; done
}

# address_script N: what the node runs to take its address, and to reach the pods of earlier nodes.
address_script() {
  echo "ip addr add 10.77.0.1$1/24 dev eth0; ip link set eth0 up; ip route add 10.96.0.0/16 via $API"
  seq $(($1 - 1)) | sed 's|.*|ip route add 10.244.&.0/24 via 10.77.0.1&|'
}

configure_node() {
  local n=node$1
  mkdir -p "$STATE/$n/cni"
  kubeconfig "$n" "/O=system:nodes/CN=system:node:$n" "IP:10.77.0.1$1,DNS:$n"
  cat >"$STATE/$n/cni/10-pods.conflist" <<E
{"cniVersion":"1.0.0","name":"pods","plugins":[{"type":"bridge","bridge":"cni0","isDefaultGateway":true,"hairpinMode":true,
 "ipam":{"type":"host-local","dataDir":"/run/cni","ranges":[[{"subnet":"10.244.$1.0/24"}]]}}]}
E
  cat >"$STATE/$n/containerd.toml" <<E
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt", "io.containerd.snapshotter.v1.aufs"]
[plugins."io.containerd.grpc.v1.cri"]
  sandbox_image = "localhost/pause:dev"
  restrict_oom_score_adj = true    # needed where root lacks CAP_SYS_RESOURCE
  disable_apparmor = true
  [plugins."io.containerd.grpc.v1.cri".cni]
    bin_dir = "/usr/lib/cni"
    conf_dir = "$STATE/$n/cni"
E
  cat >"$STATE/$n/kubelet.yaml" <<E
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
authentication: {x509: {clientCAFile: $P/ca.crt}}
tlsCertFile: $P/$n.crt
tlsPrivateKeyFile: $P/$n.key
cgroupDriver: cgroupfs
failCgroupV1: false
failSwapOn: false
oomScoreAdj: 0
resolvConf: ""
volumePluginDir: /var/lib/flex
evictionHard: {memory.available: "0%", nodefs.available: "0%", nodefs.inodesFree: "0%", imagefs.available: "0%", imagefs.inodesFree: "0%"}
imageGCHighThresholdPercent: 100
imageGCLowThresholdPercent: 99
syncFrequency: 10s
volumeStatsAggPeriod: 10s
makeIPTablesUtilChains: false
E
  cat >"$STATE/$n/kubelet.sh" <<E
exec $(command -v kubelet) --config $STATE/$n/kubelet.yaml --kubeconfig $STATE/$n.conf --root-dir $KUBELET_DIR --node-ip 10.77.0.1$1 -v 2 "\$@"
E
}

start_kubelet() { daemon "node$1" kubelet sh "$STATE/node$1/kubelet.sh"; }

# The key that sshd.sh accepts: $STATE/ssh/key for dbclient, and key.openssh for others.
make_ssh_key() {
  [ ! -e "$STATE/ssh/key" ] || return 0
  "$HERE/../../../scripts/install-packages.sh" dropbear:dropbear-bin
  mkdir -p "$STATE/ssh"
  dropbearkey -t ed25519 -f "$STATE/ssh/key" 2>/dev/null | grep '^ssh-' >"$STATE/ssh/key.pub"
  # dropbear offers RSA even when it has no such key, and Go's client takes it.
  dropbearkey -t rsa -f "$STATE/ssh/host-key" >/dev/null 2>&1
  dropbearconvert dropbear openssh "$STATE/ssh/key" "$STATE/ssh/key.openssh" >/dev/null 2>&1
}
