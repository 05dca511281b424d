{{- $self := list . "node" }}
{{- $kubelet := clean .Values.node.kubeletDir }}
{{- $state := clean .Values.node.stateDir }}
{{- $socketDir := printf "%s/plugins/%s" $kubelet .Values.driverName }}
{{- /* Otherwise an agent waits for the controllers' ConfigMap: kubelet takes a minute to fill a volume that was empty. */}}
{{- $canStartAlone := and (include "berth.shared" .) (or (ne .Values.tls.source "generate") .Release.IsUpgrade) | empty | not }}
{{- $earlier := list }}
{{- $stores := list }}
{{- range $store := .Values.stores }}
{{- $entry := pick $store "name" "url" "dir" "endpoint" "region" "credentials" }}
{{- if and $store.dir (or $store.endpoint $store.region $store.credentials $store.privateCa) }}
{{- fail (printf "the store %s is a directory, and takes no endpoint, region, credentials or privateCa" $store.name) }}
{{- end }}
{{- $files := dict }}
{{- if dig "encrypted" true $store }}{{ $_ := set $files "passphraseFile" "passphrase" }}{{ end }}
{{- if and $store.url (not $store.credentials) }}{{ $_ := set $files "credentialsFile" "credentials" }}{{ end }}
{{- if $store.privateCa }}{{ $_ := set $files "caFile" "ca.crt" }}{{ end }}
{{- range $option, $key := $files }}
{{- if not $store.secret }}{{ fail (printf "the store %s needs a `secret` with the key %s" $store.name $key) }}{{ end }}
{{- $_ := set $entry $option (printf "/etc/berth/stores/%s/%s" $store.name $key) }}
{{- end }}
{{- $stores = append $stores $entry }}
{{- end }}
{{- /* One DaemonSet for each group, and the last for all other nodes. */}}
{{- range $group := append .Values.nodeGroups (dict "pools" .Values.pools) }}
{{- $suffix := ternary (printf "-%s" $group.name) "" (hasKey $group "name") }}
{{- $terms := $earlier }}
{{- with $group.label }}
{{- $terms = append $terms (dict "key" . "operator" "In" "values" $group.values) }}
{{- $earlier = append $earlier (dict "key" . "operator" "NotIn" "values" $group.values) }}
{{- end }}
{{- $node := deepCopy $.Values.node }}
{{- $_ := set $node "affinity" (include "berth.narrowed" (list $node.affinity $terms) | fromJson) }}
{{- $pools := list }}
{{- $disks := list }}
{{- $lvm := false }}
{{- range $group.pools }}
{{- if .lvm }}{{ $lvm = true }}{{ $pools = append $pools . }}{{ else }}
{{- $pools = append $pools (set (omit . "path") "dir" .path) }}
{{- if not (hasPrefix (printf "%s/" $state) .path) }}{{ $disks = append $disks (clean .path) }}{{ end }}
{{- end }}
{{- end }}
{{- $modules := and (or $lvm ($.Values.encryption | default dict).enabled) (dig "modulesDir" "/lib/modules" $.Values.node) }}
{{- $config := dict "pools" $pools }}
{{- with $stores }}{{ $_ := set $config "stores" . }}{{ end }}
{{- $config = toJson $config }}
{{- $name := printf "%s-node%s" $.Release.Name $suffix }}
{{- with $ }}
---
apiVersion: v1
kind: ConfigMap
metadata: {name: {{ $name }}, namespace: {{ .Release.Namespace | quote }}}
data:
  berth.yaml: {{ $config | quote }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "berth.selector" $self | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "berth.selector" $self | nindent 6 }}
      berth.csi.local/group: node{{ $suffix }}
  updateStrategy:
    # Volumes stay mounted while an agent restarts, so several may go at once.
    rollingUpdate: {maxUnavailable: 25%}
  template:
    metadata:
      labels:
        {{- include "berth.selector" $self | nindent 8 }}
        berth.csi.local/group: node{{ $suffix }}
      annotations:
        berth.csi.local/config: {{ sha256sum $config }}
        # The agent must outlast the pods of a node that is scaled down, to send their data on.
        cluster-autoscaler.kubernetes.io/enable-ds-eviction: "false"
    spec:
      automountServiceAccountToken: false
      serviceAccountName: {{ include "berth.agentAccount" . | quote }}
      enableServiceLinks: false
      terminationGracePeriodSeconds: 120
      {{- include "berth.scheduling" (list . $node) | nindent 6 }}
      containers:
        - name: berth
          image: {{ .Values.images.berth | quote }}
          imagePullPolicy: {{ .Values.images.pullPolicy }}
          args:
            - node
            - --node-id=$(NODE_NAME)
            - --listen=$(POD_IP):{{ .Values.node.port }}
            - {{ printf "--state-dir=%s" $state | quote }}
            - --config=/etc/berth/config/berth.yaml
            - --token-file=/etc/berth/token/token
            - --authority-file=/etc/berth/authority/ca.crt
            - --longest-freeze={{ .Values.node.longestFreeze }}
            {{- if not (dig "linearMapping" true .Values.node) }}
            - --linear-mapping=false
            {{- end }}
            - --abandon-after={{ .Values.node.abandonAfter }}
            - --keep-old-copies-for={{ .Values.node.keepOldCopiesFor }}
            {{- with .Values.node.transferBandwidth }}
            - --transfer-bandwidth={{ include "berth.text" . }}
            {{- end }}
            {{- with .Values.node.workloadCgroup }}
            - {{ printf "--workload-cgroup=%s" . | quote }}
            {{- end }}
            {{- include "berth.serverArgs" . | nindent 12 }}
          env:
            - {name: CSI_ENDPOINT, value: {{ printf "unix://%s/csi.sock" $socketDir | quote }}}
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
          ports:
            - {name: agent, containerPort: {{ .Values.node.port }}}
            - {name: metrics, containerPort: {{ .Values.metrics.port }}}
          {{- include "berth.probes" . | nindent 10 }}
          resources:
            {{- toYaml .Values.node.resources | nindent 12 }}
          securityContext:
            privileged: true
            readOnlyRootFilesystem: true
          volumeMounts:
            - {name: kubelet, mountPath: {{ $kubelet | quote }}, mountPropagation: Bidirectional}
            - {name: state, mountPath: {{ $state | quote }}, mountPropagation: HostToContainer}
            {{- range $index, $path := $disks }}
            - {name: pool-{{ $index }}, mountPath: {{ $path | quote }}, mountPropagation: HostToContainer}
            {{- end }}
            - {name: dev, mountPath: /dev}
            # A pod's own /sys is read-only, and shows no other pod's cgroup.
            - {name: sys, mountPath: /sys}
            - {name: cgroup, mountPath: /sys/fs/cgroup}
            {{- if $lvm }}
            - {name: lvm-locks, mountPath: /run/lock/lvm}
            {{- end }}
            {{- if $modules }}
            - {name: modules, mountPath: /lib/modules, readOnly: true}
            {{- end }}
            {{- range .Values.stores }}
            {{- if .secret }}
            - {name: store-{{ .name }}, mountPath: /etc/berth/stores/{{ .name }}, readOnly: true}
            {{- end }}
            {{- if .dir }}
            - {name: share-{{ .name }}, mountPath: {{ .dir | quote }}, mountPropagation: HostToContainer}
            {{- end }}
            {{- end }}
            - {name: config, mountPath: /etc/berth/config, readOnly: true}
            - {name: tls, mountPath: /etc/berth/tls, readOnly: true}
            - {name: token, mountPath: /etc/berth/token, readOnly: true}
            - {name: authority, mountPath: /etc/berth/authority, readOnly: true}
        - name: registrar
          image: {{ .Values.images.registrar | quote }}
          imagePullPolicy: {{ .Values.images.pullPolicy }}
          args:
            - --csi-address=/csi/csi.sock
            - {{ printf "--kubelet-registration-path=%s/csi.sock" $socketDir | quote }}
            - --timeout=10s
          resources:
            {{- toYaml .Values.sidecars.resources | nindent 12 }}
          securityContext:
            {{- include "berth.unprivileged" . | nindent 12 }}
            # SELinux keeps an ordinary container from a privileged one's socket.
            seLinuxOptions: {type: spc_t}
          volumeMounts:
            - {name: socket, mountPath: /csi}
            - {name: registration, mountPath: /registration}
      volumes:
        - {name: kubelet, hostPath: {path: {{ $kubelet | quote }}, type: Directory}}
        - {name: socket, hostPath: {path: {{ $socketDir | quote }}, type: DirectoryOrCreate}}
        - {name: registration, hostPath: {path: {{ printf "%s/plugins_registry" $kubelet | quote }}, type: Directory}}
        - {name: state, hostPath: {path: {{ $state | quote }}, type: DirectoryOrCreate}}
        {{- range $index, $path := $disks }}
        - {name: pool-{{ $index }}, hostPath: {path: {{ $path | quote }}, type: DirectoryOrCreate}}
        {{- end }}
        - {name: dev, hostPath: {path: /dev, type: Directory}}
        - {name: sys, hostPath: {path: /sys, type: Directory}}
        - {name: cgroup, hostPath: {path: /sys/fs/cgroup, type: Directory}}
        {{- if $lvm }}
        - {name: lvm-locks, hostPath: {path: /run/lock/lvm, type: DirectoryOrCreate}}
        {{- end }}
        {{- if $modules }}
        - {name: modules, hostPath: {path: {{ $modules | quote }}}}
        {{- end }}
        {{- range .Values.stores }}
        {{- if .secret }}
        - {name: store-{{ .name }}, secret: {secretName: {{ .secret | quote }}, defaultMode: 256}}
        {{- end }}
        {{- if .dir }}
        - {name: share-{{ .name }}, hostPath: {path: {{ .dir | quote }}, type: Directory}}
        {{- end }}
        {{- end }}
        - {name: config, configMap: {name: {{ $name }}}}
        - {name: tls, {{ include "berth.sharedVolume" (list . "node" 256) }}}
        - name: token
          projected:
            defaultMode: 256
            sources:
              - serviceAccountToken: {path: token, audience: {{ .Values.driverName }}/agent, expirationSeconds: 600}
        - {name: authority, configMap: {name: {{ .Release.Name }}-authority, optional: {{ $canStartAlone }}}}
{{- end }}
{{- end }}
---
# Only for its EndpointSlices, where the controller finds the agents.
apiVersion: v1
kind: Service
metadata:
  {{- include "berth.metadata" $self | nindent 2 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    {{- include "berth.selector" $self | nindent 4 }}
  ports:
    - {name: agent, port: {{ .Values.node.port }}, targetPort: agent}
